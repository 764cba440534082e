"""A Trainer that only rehearses: its loggers and checkpoints write nothing, and its first epoch never ends."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn, Protocol

from torch import Tensor

from . import types as pl
from .callbacks import Callbacks
from .flavor import Flavor
from .overrides import Overrides

WRITING = ("log_hyperparams", "log_metrics", "log_graph", "save", "finalize", "after_save_checkpoint")
# Of a `validate` or `test`, as in Lightning's sanity check.
EVALUATED_BATCHES = 2


class Driver(Protocol):
    def batch(self, advance: Callable[[], None]) -> None: ...
    def batch_computed(self) -> None: ...
    def repeats_epoch(self) -> bool: ...


def nothing(*_: object, **__: object) -> None:
    pass


class Void:
    """A logger's `experiment`, with which a script may do anything."""

    def __getattr__(self, name: str) -> "Void":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> "Void":
        return self

    def __iter__(self) -> Iterator[object]:
        return iter(())

    __getitem__ = __enter__ = __call__
    __setitem__ = __exit__ = nothing


def descendants(kind: type[object]) -> Iterator[type[object]]:
    for each in kind.__subclasses__():
        yield each
        yield from descendants(each)


def mute_loggers(flavor: Flavor, scratch: Callable[[], str]) -> None:
    """For good, and by class: scripts log before `fit` too. What a hook writes beside the logs goes to `scratch`."""
    folder = property(lambda _: scratch(), nothing)
    members = dict.fromkeys(WRITING, nothing) | {"experiment": property(lambda _: Void(), nothing)}
    for kind in descendants(flavor.get("loggers:Logger")):
        for name, member in (members | {"log_dir": folder, "save_dir": folder}).items():
            setattr(kind, name, member)


def mute_checkpoints(strategy: type) -> None:
    for name in ("save_checkpoint", "remove_checkpoint"):
        setattr(strategy, name, nothing)


def mute_callbacks(callbacks: Callbacks, overrides: Overrides) -> None:
    """They stay in the Trainer, where the script may look for them, and their steps still end windows."""
    for callback in callbacks.of("Checkpoint", "LearningRateFinder", "ModelSummary"):
        hooks = (name for name in vars(callbacks.flavor.get(":Callback")) if name.startswith("on_"))
        overrides.mix_in(callback, type("Muted", (), dict.fromkeys(hooks, nothing)))
    for bar in callbacks.of("ProgressBar"):
        bar.disable()  # type: ignore[attr-defined]


def shorten(trainer: pl.Trainer, flavor: Flavor, overrides: Overrides) -> None:
    """A `fit` runs no validation, whose hooks are where scripts save."""
    trainer.profiler = flavor.get("profilers:PassThroughProfiler")()
    if trainer.state.fn == "fit":
        trainer.num_sanity_val_steps = 0
        overrides.patch(trainer.fit_loop.epoch_loop.val_loop, "run", list)
        return
    for name in ("limit_val_batches", "limit_test_batches"):
        overrides.patch(trainer, name, EVALUATED_BATCHES if getattr(trainer, name) else 0)


def hand_to(driver: Driver, trainer: pl.Trainer, flavor: Flavor, overrides: Overrides) -> None:
    """The loop ends as for the Tuner, so that no hook takes the fit for finished."""

    def end() -> NoReturn:
        raise flavor.tuner_exit

    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    overrides.mix_in(trainer.fit_loop, EndsUnseen, end=end)
    overrides.mix_in(trainer.fit_loop.epoch_loop, RepeatsEpoch, rehearsal=driver, end=end)


class EndsUnseen(pl.FitLoop):
    end: Callable[[], NoReturn]

    def run(self) -> None:
        super().run()
        self.end()


class RepeatsEpoch(pl.EpochLoop):
    rehearsal: Driver
    end: Callable[[], NoReturn]

    def run(self, data_fetcher: pl.Fetcher) -> None:
        super().run(data_fetcher)
        while self.rehearsal.repeats_epoch():
            super().run(data_fetcher)
        self.end()

    def advance(self, data_fetcher: pl.Fetcher) -> None:
        self.rehearsal.batch(partial(super().advance, data_fetcher))

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        self.rehearsal.batch_computed()
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _get_monitor_value(self, key: str) -> Tensor | float | None:
        """A scheduler may wait for a figure of the validation."""
        value = super()._get_monitor_value(key)
        return 0.0 if value is None else value
