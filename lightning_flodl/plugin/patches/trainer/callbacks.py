"""Our subclasses of Lightning's callbacks, which assume that all ranks move in step.

They are chosen by the callback's class, so nothing is guessed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, cast

from wrapt import ObjectProxy

from ....core.training.phase import Caller
from ....engine.overrides import Overrides
from ...lightning import types as pl
from ...lightning.callbacks import Callbacks
from ...lightning.callers import calling_as
from ...lightning.flavor import Flavor
from ...lightning.other_trainers import another_is_running
from .subclasses import give

# For each of Lightning's callbacks, the methods in which it makes collective calls.
STOCK = {
    "ModelCheckpoint": ("setup", "file_exists", "check_monitor_top_k", "_link_checkpoint"),
    "EarlyStopping": ("_run_early_stopping_check",),
    "Timer": ("_check_time_remaining",),
    "SpikeDetection": ("on_train_batch_end",),
}


def adapt(callback: pl.Callback, callbacks: Callbacks) -> None:
    """Give a callback the subclasses that its class needs, until the Trainer call ends."""
    subclasses: list[type] = []
    if callbacks.is_a(callback, "ProgressBar"):
        subclasses.append(OnCohortTime)
    if callbacks.is_a(callback, "WeightAveraging"):
        subclasses.append(HeldBack)
    if callbacks.is_a(callback, "ModelCheckpoint"):
        subclasses.append(Saving)
    if callbacks.is_a(callback, "ModelCheckpoint", "Timer"):
        subclasses.append(HeldAtStops if callback in callbacks.subclassed else HeldBack)
    subclasses += [calling_as_lightning(names) for kind, names in STOCK.items() if callbacks.is_a(callback, kind)]
    give(((callback, subclass) for subclass in subclasses), callbacks.overrides, cohort=callbacks)


def calling_as_lightning(names: tuple[str, ...]) -> type:
    """A mixin under which the named methods make their collective calls as Lightning's own."""

    def scoped(name: str) -> Callable[..., object]:
        def method(self: object, *args: object, **kwargs: object) -> object:
            with calling_as(Caller.STOCK):
                return getattr(super(mixin, self), name)(*args, **kwargs)

        return method

    mixin: type = type("CallsAsLightning", (), {name: scoped(name) for name in names})
    return mixin


@contextmanager
def without_stock_batch_end(callback: pl.Callback, callbacks: Callbacks) -> Iterator[None]:
    """Switch off Lightning's own `on_train_batch_end` for this one callback, for one call of its subclass's hook.

    A subclass may reach Lightning's hook by `super()` or by naming the class, so Lightning's class is patched.
    """
    kind = callbacks.flavor.get("callbacks:Timer" if callbacks.is_a(callback, "Timer") else "callbacks:ModelCheckpoint")
    stock = kind.on_train_batch_end

    @wraps(stock)
    def on_train_batch_end(this: pl.Callback, *args: object, **kwargs: object) -> None:
        if this is not callback:
            stock(this, *args, **kwargs)

    with Overrides() as overrides:
        overrides.patch(kind, "on_train_batch_end", on_train_batch_end)
        yield


class HeldBack(pl.Callback):
    """A mixin that holds back a callback's `on_train_batch_end` until `Callbacks.end_batch` calls it.

    So the hook runs where DDP's clock has a batch's end, and not after each of this rank's batches.
    """

    cohort: Callbacks

    def on_train_batch_end(self, *args: Any) -> None:
        if self.cohort.ending or another_is_running():
            super().on_train_batch_end(*args)


class HeldAtStops(pl.Callback):
    """A mixin for the user's subclass of ModelCheckpoint or Timer that has its own `on_train_batch_end`.

    The subclass's hook runs after every batch, with Lightning's part of it switched off. After the last batch before a
    stop, the whole hook waits for the average.
    """

    cohort: Callbacks

    def on_train_batch_end(self, *args: Any) -> None:
        if self.cohort.ending or another_is_running():
            super().on_train_batch_end(*args)
        elif not self.cohort.at_stop():
            with without_stock_batch_end(self, self.cohort):
                super().on_train_batch_end(*args)


class NeverResumed(ObjectProxy):  # type: ignore[type-arg]
    """Stands for a Trainer in all things, but names no checkpoint that it has resumed from."""

    ckpt_path = None


class Saving(pl.ModelCheckpoint):
    """A mixin for ModelCheckpoint that notes each save, and lets a resumed run replace its own earlier files."""

    cohort: Callbacks

    def _save_checkpoint(self, trainer: pl.StockTrainer, filepath: str) -> None:
        self.cohort.saving = True
        try:
            super()._save_checkpoint(trainer, filepath)
        finally:
            self.cohort.saving = False
        self.cohort.saved.add(filepath)
        self.cohort.saves += 1

    def file_exists(self, filepath: str | Path, trainer: pl.StockTrainer) -> bool:
        is_leftover = trainer.is_global_zero and os.fspath(filepath) in (self.cohort.leftovers or ())
        # The other ranks wait for rank 0's answer, so it asks about a name that no file has.
        return super().file_exists(f"{filepath}.leftover" if is_leftover else filepath, trainer)

    def _should_remove_checkpoint(self, trainer: pl.StockTrainer, previous: str, current: str) -> bool:
        """Lightning spares the file that the user resumed from. One that `--resume` chose goes like any other."""
        shown = trainer if self.cohort.keeps_resumed_file else cast(pl.StockTrainer, NeverResumed(trainer))
        return super()._should_remove_checkpoint(shown, previous, current)


class OnCohortTime(pl.Callback):
    """A mixin that gives a progress bar the cohort's batch index in place of this rank's."""

    cohort: Callbacks

    def on_train_batch_end(self, *args: Any) -> None:
        super().on_train_batch_end(*args[:4], self.cohort.batches() - 1)  # type: ignore[call-arg]


class KeepsItsTuning(pl.BaseFinetuning):
    """A mixin that keeps a BaseFinetuning callback from tuning, and from changing its stored state."""

    def finetune_function(self, *args: object) -> None: ...
    def _store(self, *args: object) -> None: ...


def start_epoch(trainer: pl.Trainer, flavor: Flavor) -> None:
    """Run the `on_train_epoch_start` hooks. BaseFinetuning tunes nothing, since its state has all that it has done."""
    kind = flavor.get("callbacks:BaseFinetuning")
    with Overrides() as overrides:
        give(((each, KeepsItsTuning) for each in trainer.callbacks if isinstance(each, kind)), overrides)
        flavor.get("trainer.call:_call_callback_hooks")(trainer, "on_train_epoch_start")
    flavor.get("trainer.call:_call_lightning_module_hook")(trainer, "on_train_epoch_start")
