"""Turns a Trainer call into a dry run: its loggers and checkpoints write nothing, and its first epoch never ends."""

import math
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn, Protocol

from torch import Tensor

from ....engine.overrides import Overrides
from ...lightning import types as pl
from ...lightning.callbacks import Callbacks
from ...lightning.flavor import Flavor
from ..script.step_calls import synchronized_layers
from .subclasses import give

WRITING = ("log_hyperparams", "log_metrics", "log_graph", "save", "finalize", "after_save_checkpoint")
# How many batches a `validate` or `test` runs, as in Lightning's sanity check.
EVALUATED_BATCHES = 2


class Driver(Protocol):
    """The object that runs each batch of a dry run, and says whether the epoch starts over."""

    def batch(self, advance: Callable[[], None]) -> None: ...
    def batch_computed(self) -> None: ...
    def repeats_epoch(self) -> bool: ...


def nothing(*_: object, **__: object) -> None:
    pass


class Void:
    """Stands in for a logger's `experiment`: it accepts whatever a script does with it, and does nothing."""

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
    """Make every logger write nothing, for good. The classes are changed, since scripts log before `fit` too.

    What a hook writes beside the logs goes to `scratch`.
    """
    folder = property(lambda _: scratch(), nothing)
    members = dict.fromkeys(WRITING, nothing) | {"experiment": property(lambda _: Void(), nothing)}
    for kind in descendants(flavor.get("loggers:Logger")):
        for name, member in (members | {"log_dir": folder, "save_dir": folder}).items():
            setattr(kind, name, member)


def runs_alone(strategy: object) -> bool:
    return getattr(strategy, "runs_alone", getattr(strategy, "launcher", None) is None)


def mute_checkpoints(strategy: type, flavor: Flavor) -> None:
    """For good: a Trainer of the cohort saves nothing, and one that runs alone does as any single-device Trainer."""

    def muted(name: str) -> Callable[..., None]:
        def method(self: object, *args: object, **kwargs: object) -> None:
            if runs_alone(self):
                getattr(flavor.get("strategies:Strategy"), name)(self, *args, **kwargs)

        return method

    for name in ("save_checkpoint", "remove_checkpoint"):
        setattr(strategy, name, muted(name))


def move_checkpoints(flavor: Flavor, scratch: Callable[[], str]) -> None:
    """Keep a single-device Trainer's checkpoints in `scratch`, for good, since it may load them again.

    A save or a removal anywhere else is skipped.
    """
    saver = flavor.get("callbacks:ModelCheckpoint")
    strategy = flavor.get("strategies:Strategy")
    stock_setup = saver.setup
    stock_save = strategy.save_checkpoint
    stock_remove = strategy.remove_checkpoint

    def is_in_scratch(path: object) -> bool:
        return os.path.abspath(str(path)).startswith(scratch() + os.sep)

    def setup(self: pl.ModelCheckpoint, trainer: pl.Trainer, pl_module: object, stage: str) -> None:
        if stage == "fit" and runs_alone(trainer.strategy):
            self.dirpath = tempfile.mkdtemp(dir=scratch())
        stock_setup(self, trainer, pl_module, stage)

    def save_checkpoint(self: object, checkpoint: object, filepath: object, storage_options: object = None) -> None:
        if is_in_scratch(filepath):
            stock_save(self, checkpoint, filepath, storage_options)

    def remove_checkpoint(self: object, filepath: object) -> None:
        if is_in_scratch(filepath):
            stock_remove(self, filepath)

    saver.setup = setup
    strategy.save_checkpoint = save_checkpoint
    strategy.remove_checkpoint = remove_checkpoint


def mute_trainer(trainer: pl.Trainer, flavor: Flavor, scratch: Callable[[], str], *, fits: bool) -> None:
    """Silence the loggers and the profiler of any Trainer, as one of its calls begins."""
    mute_loggers(flavor, scratch)  # The script may have imported more by now.
    trainer.profiler = flavor.get("profilers:PassThroughProfiler")()
    if fits and runs_alone(trainer.strategy):  # The Tuner keeps the model there while it searches.
        trainer._default_root_dir = scratch()  # type: ignore[attr-defined]


def before_exception_hooks(flavor: Flavor, handle: Callable[[BaseException], None]) -> None:
    """For good: `handle` sees the error of a Trainer call before any `on_exception` does."""
    calls = flavor.get("trainer.call")
    stock = calls._interrupt

    def interrupt(trainer: pl.Trainer, exception: BaseException) -> None:
        handle(exception)
        stock(trainer, exception)

    calls._interrupt = interrupt


def mute_callbacks(callbacks: Callbacks, overrides: Overrides) -> None:
    """Silence the callbacks that save, search for a learning rate or print.

    They stay in the Trainer, where the script may look for them, and their steps still end windows.
    """
    for callback in callbacks.of("Checkpoint", "LearningRateFinder", "ModelSummary"):
        hooks = (name for name in vars(callbacks.flavor.get(":Callback")) if name.startswith("on_"))
        overrides.mix_in(callback, type("Muted", (), dict.fromkeys(hooks, nothing)))
    for bar in callbacks.of("ProgressBar"):
        bar.disable()  # type: ignore[attr-defined]


def shorten(trainer: pl.Trainer, overrides: Overrides) -> None:
    """Cut a `validate` or `test` to a few batches, and leave out the sanity check of a `fit`."""
    if trainer.state.fn == "fit":
        trainer.num_sanity_val_steps = 0
        return
    for name in ("limit_val_batches", "limit_test_batches"):
        overrides.patch(trainer, name, EVALUATED_BATCHES if getattr(trainer, name) else 0)


def steady(module: pl.LightningModule, overrides: Overrides) -> None:
    """Let the module's step run outside the loop and without the other ranks: it logs nothing, and syncs no norm."""
    overrides.patch(module, "log", nothing)
    for layer in synchronized_layers(module):
        overrides.patch(layer, "training", False)


def step_on(batch: object, trainer: pl.Trainer, flavor: Flavor) -> Tensor | float:
    """Runs a batch's transfer, `training_step` and backward pass, outside the loop. Returns the loss, or NaN.

    Only under manual optimization does an optimizer step. The batch is not an epoch's first, for which a script may
    reset a state that it carries from batch to batch.
    """
    module = trainer.lightning_module
    epochs = trainer.fit_loop.epoch_loop
    batch = trainer.precision_plugin.convert_input(batch)
    batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
    batch = flavor.get("trainer.call:_call_strategy_hook")(trainer, "batch_to_device", batch, dataloader_idx=0)
    arguments = epochs._build_kwargs(OrderedDict(), batch, 1)
    if not module.automatic_optimization:
        epochs.manual_optimization.run(arguments)
        return math.nan
    loss = epochs.automatic_optimization._training_step(arguments).closure_loss
    if loss is None:
        return math.nan
    (trainer.scaler.scale(loss) if trainer.scaler else loss).backward()
    return loss.detach() * trainer.accumulate_grad_batches


def hand_to(driver: Driver, trainer: pl.Trainer, flavor: Flavor, overrides: Overrides) -> None:
    """Let `driver` run the fit's batches. The loop ends as for the Tuner, so no hook takes the fit for finished."""

    def end() -> NoReturn:
        raise flavor.tuner_exit

    trainer.fit_loop.min_epochs = None
    trainer.fit_loop.epoch_loop.min_steps = None
    subclasses = [(trainer.fit_loop, EndsUnseen), (trainer.fit_loop.epoch_loop, RepeatsEpoch)]
    give(subclasses, overrides, dry_run=driver, end=end)


class EndsUnseen(pl.FitLoop):
    """A mixin that ends the fit by the Tuner's exception, also where the fit loop would simply return."""

    end: Callable[[], NoReturn]

    def run(self) -> None:
        super().run()
        self.end()


class RepeatsEpoch(pl.EpochLoop):
    """A mixin that runs the first epoch again for as long as the driver asks, and then ends the fit."""

    dry_run: Driver
    end: Callable[[], NoReturn]

    def run(self, data_fetcher: pl.Fetcher) -> None:
        super().run(data_fetcher)
        while self.dry_run.repeats_epoch():
            super().run(data_fetcher)
        self.end()

    def advance(self, data_fetcher: pl.Fetcher) -> None:
        self.dry_run.batch(partial(super().advance, data_fetcher))

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        self.dry_run.batch_computed()
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _get_monitor_value(self, key: str) -> Tensor | float | None:
        """A scheduler may monitor a figure of the validation, which a dry run skips. It then gets 0."""
        value = super()._get_monitor_value(key)
        return 0.0 if value is None else value
