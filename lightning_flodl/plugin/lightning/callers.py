"""Says on whose behalf the strategy's collectives are called: Lightning's own code, `self.log`, or the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from ...core.training.phase import Caller
from ...engine.overrides import Overrides
from .types import Results, Strategy, Trainer

CALLER = ContextVar("caller", default=Caller.USER)


@contextmanager
def calling_as(caller: Caller) -> Iterator[None]:
    token = CALLER.set(caller)
    try:
        yield
    finally:
        CALLER.reset(token)


def called_as(caller: Caller, *names: str) -> type:
    """A mixin under which the named methods make their collective calls as `caller`."""

    def scoped(name: str) -> Callable[..., object]:
        def method(self: object, *args: object, **kwargs: object) -> object:
            with calling_as(caller):
                return getattr(super(mixin, self), name)(*args, **kwargs)

        return method

    mixin: type = type(caller.name, (), {name: scoped(name) for name in names})
    return mixin


class LogSync:
    """The function with which `self.log` reduces a value over the ranks.

    Lightning compares it between calls, also of different fits, so two are equal if they have the same strategy.
    """

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LogSync) and other.strategy is self.strategy

    def __call__(self, tensor: Tensor, group: object, reduce_op: str) -> Tensor:
        with calling_as(Caller.LOG):
            return self.strategy.reduce(tensor, group=group, reduce_op=reduce_op)


class SyncsAsLog(Results):
    """A mixin for a loop's logged results that has `self.log` reduce with a `LogSync`."""

    log_sync: LogSync

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, *args: object, **kwargs: object) -> None:
        super().log(*args, **kwargs | {"sync_dist_fn": self.log_sync})


def mark_callers(trainer: Trainer, overrides: Overrides) -> None:
    epochs = trainer.fit_loop.epoch_loop
    evaluating = (epochs.val_loop, trainer.validate_loop, trainer.test_loop)
    for results in (epochs._results, *(loop._results for loop in evaluating)):
        overrides.mix_in(results, SyncsAsLog, log_sync=LogSync(trainer.strategy))
    for loop in (trainer.fit_loop, trainer.predict_loop, *evaluating):
        overrides.mix_in(loop, called_as(Caller.STOCK, "setup_data"))
        overrides.mix_in(loop._data_source, called_as(Caller.USER, "dataloader"))


def running_hook(trainer: Trainer) -> str:
    return getattr(trainer.lightning_module, "_current_fx_name", None) or ""
