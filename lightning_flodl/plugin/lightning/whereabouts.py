"""Tells where a Trainer call is: in which hook, and whether in its loop."""

from collections.abc import Callable
from typing import Any

from ...engine.overrides import Overrides
from ...rank.cohort import NO_HOOK
from .callers import running_hook
from .types import Trainer


def around_loop(trainer: Trainer, overrides: Overrides, wrapper: Callable[[Callable[[], object]], object]) -> None:
    """Have `wrapper` run the call's loop, which comes between its set-up and its teardown."""

    class WrapsItsLoop(Trainer):
        """A mixin for the Trainer that runs the call's loop through `wrapper`."""

        def _run_stage(self) -> Any:
            return wrapper(super()._run_stage)

    overrides.mix_in(trainer, WrapsItsLoop)


class HookNames:
    """Names the hook that a Trainer is running.

    It tells the hooks that make loaders apart, because a joining rank runs them in another order than the cohort.
    """

    def __init__(self, trainer: Trainer, overrides: Overrides) -> None:
        self.loader_hook = ""
        self._trainer = trainer
        fit = trainer.fit_loop
        for loop in (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            overrides.mix_in(loop._data_source, TellsItsHook, hook_names=self)

    def running(self) -> str:
        return self.loader_hook or running_hook(self._trainer) or NO_HOOK


class TellsItsHook:
    """A mixin for the source of a loop's loaders, which tells `HookNames` the hook that it is calling."""

    hook_names: HookNames
    name: str

    def dataloader(self) -> object:
        self.hook_names.loader_hook = self.name
        try:
            return super().dataloader()  # type: ignore[misc]
        finally:
            self.hook_names.loader_hook = ""
