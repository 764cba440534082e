"""Runs the hooks of Lightning's own callbacks at the cohort's steps, and reads and sets their private state."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ...core.training.phase import Caller
from ...engine.overrides import Overrides
from . import types as pl
from .callers import calling_as
from .flavor import Flavor

# What the Trainer, its loops and ModelCheckpoint decide by, and leave out of a checkpoint.
UNSAVED: tuple[str, ...] = ("should_stop", "val_check_batch", "_last_train_dl_reload_epoch", "_batches_that_stepped")
UNSAVED += ("_has_run", "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
# Of those, the ones that a fit's boundaries have decided, and so a resume needs.
# Lightning saves `current_score`, but does not load it again.
VERDICTS = (
    *("should_stop", "_has_run", "_last_global_step_saved", "_last_checkpoint_saved"),
    *("_defer_save_until_validation", "current_score"),
)


class Leftovers(Protocol):
    """Knows the checkpoint files that an earlier process wrote after the state from which the fit has resumed."""

    def __contains__(self, path: str) -> bool: ...
    def remove_replaced(self) -> None: ...


class Callbacks:
    """Calls a Trainer's callbacks at the cohort's steps, and reads and sets the state that they keep private.

    `batches` gives the cohort's count of this epoch's batches. `at_stop` says if a batch ends its segment.

    `saving` is true while a ModelCheckpoint writes, and the path is then added to `saved`. The `leftovers` are files
    that were written after the state that the fit has resumed from, and may be written over.
    """

    def __init__(self, trainer: pl.Trainer, flavor: Flavor, overrides: Overrides) -> None:
        self.trainer = trainer
        self.flavor = flavor
        self.overrides = overrides
        self.batches: Callable[[], int] = int
        self.at_stop: Callable[[], bool] = bool
        self.ending = False
        self.saving = False
        self.batch: object = None
        self.subclassed: list[pl.Callback] = []
        self.adapt: Callable[[pl.Callback], None] = lambda _: None
        self.adopted: dict[int, pl.Callback] = {}
        self.stock_bars: list[pl.Callback] = []
        self.tried = 0.0
        self.saved: set[str] = set()
        self.saves = 0
        self.shares_averages = True
        self.leftovers: Leftovers | None = None
        self.keeps_resumed_file = True
        # Schedulers that the script steps by hand and does not give to the Trainer, so that no checkpoint has them.
        self.kept_schedulers: dict[str, LRScheduler] = {}

    def keep(self, batch: object) -> None:
        """Keep the batch for a later `end_batch`, but only if the user's code may read it: it takes device memory."""
        self.batch = batch if self.subclassed else None

    def adopt(self) -> None:
        """Take in the callbacks that have come since the last time, and pass each to `adapt`."""
        for callback in (each for each in self.trainer.callbacks if id(each) not in self.adopted):
            self.adopted[id(callback)] = callback
            own = not callback.on_train_batch_end.__module__.startswith(self.flavor.package)
            # A bar of the user's own may look at the batch, and at a segment's end there is none.
            if not own and self.is_a(callback, "ProgressBar"):
                self.stock_bars.append(callback)
            if own and self.is_a(callback, "ModelCheckpoint", "Timer", "WeightAveraging"):
                self.subclassed.append(callback)
            self.adapt(callback)

    def is_a(self, callback: object, *names: str) -> bool:
        return isinstance(callback, tuple(self.flavor.get(f"callbacks:{name}") for name in names))

    def of(self, *names: str) -> list[pl.Callback]:
        return [callback for callback in self.trainer.callbacks if self.is_a(callback, *names)]

    @property
    def savers(self) -> list[pl.ModelCheckpoint]:
        return cast("list[pl.ModelCheckpoint]", self.of("ModelCheckpoint"))

    @property
    def timers(self) -> list[pl.Timer]:
        return cast("list[pl.Timer]", self.of("Timer"))

    @property
    def averagers(self) -> list[pl.WeightAveraging]:
        return cast("list[pl.WeightAveraging]", self.of("WeightAveraging"))

    @property
    def need_lockstep(self) -> bool:
        """The learning rate finder reads every step's loss on every rank."""
        kind = self.flavor.get("tuner.lr_finder:_LRCallback")
        return any(isinstance(callback, kind) for callback in self.trainer.callbacks)

    def has_own(self, owner: object, hook: str) -> bool:
        """Whether this hook is the user's code, and not Lightning's."""
        home = getattr(getattr(owner, hook), "__module__", None) or ""
        return not home.startswith((f"{self.flavor.package}.", "lightning_flodl.plugin."))

    @property
    def expect_steps(self) -> bool:
        """Whether the user's code runs at an epoch's end, where it may rely on what the rank's steps have kept."""
        owners = (self.trainer.lightning_module, *self.trainer.callbacks)
        return any(self.has_own(owner, "on_train_epoch_end") for owner in owners)

    def users_objects(self) -> tuple[list[object], set[str]]:
        """The module, the datamodule and the user's own callbacks, with the attributes that Lightning sets on them."""
        trainer = self.trainer
        stock = ("ProgressBar", "ThroughputMonitor")
        owners = [trainer.lightning_module, vars(trainer).get("datamodule")]
        return [*owners, *(each for each in trainer.callbacks if not self.is_a(each, *stock))], {"_metric_attributes"}

    def end_batch(self, callbacks: Sequence[pl.Callback], outputs: pl.Outputs) -> None:
        self.ending = True
        module = self.trainer.lightning_module
        try:
            with calling_as(Caller.STOCK):
                for callback in callbacks:
                    callback.on_train_batch_end(self.trainer, module, outputs, self.batch, self.batches() - 1)
        finally:
            self.ending = False

    def end_segment(self, outputs: pl.Outputs, *, due: bool) -> None:
        """Run the `on_train_batch_end` of Lightning's progress bars, the Timers and the ModelCheckpoints.

        The user's subclasses are left out unless a stop is `due`, since they have ended the last batch already.
        """
        if (now := time.monotonic()) >= self.due_at():
            self.tried = now
        bars = [bar for bar in self.stock_bars if bar in self.trainer.callbacks]
        held = [each for each in self.of("Timer", "ModelCheckpoint") if due or each not in self.subclassed]
        self.end_batch([*bars, *held], outputs)

    def kept_checkpoints(self) -> dict[str, str]:
        """Maps each file that a ModelCheckpoint names to the file that it links to, or to "" if it is no link."""
        kept = {path: "" for saver in self.savers for path in (*saver.best_k_models, saver.best_model_path)}
        kept |= {s.last_model_path: s._last_checkpoint_saved * (s.save_last == "link") for s in self.savers}
        return {path: linked for path, linked in kept.items() if path}

    def best_and_last(self) -> list[str]:
        return [path for saver in self.savers for path in (saver.best_model_path, saver.last_model_path) if path]

    def find_checkpoints_at(self, moved: Mapping[str, str]) -> None:
        for saver in self.savers:
            saver.best_model_path = moved.get(saver.best_model_path, saver.best_model_path)
            saver.last_model_path = moved.get(saver.last_model_path, saver.last_model_path)

    def step_periods(self) -> list[int]:
        return [saver._every_n_train_steps for saver in self.savers if saver._every_n_train_steps]

    def due_at(self) -> float:
        """When, on the monotonic clock, a callback wants the ranks to meet."""
        times = [math.inf]
        for saver in self.savers:
            if saver._train_time_interval is not None and saver._last_time_checked is not None:
                times.append(max(saver._last_time_checked, self.tried) + saver._train_time_interval.total_seconds())
        for timer in self.timers:
            left = timer.time_remaining()
            if left is not None and timer._interval == "step" and not self.trainer.should_stop:
                times.append(time.monotonic() + left)
        return min(times)

    def averaged_models(self) -> list[nn.Module]:
        return [each._average_model for each in self.averagers if each._average_model is not None]

    def swap_averages_back(self) -> None:
        for callback in (each for each in self.averagers if each._average_model is not None):
            callback._swap_models(self.trainer.lightning_module)

    def call(self, hook: str, *kinds: str) -> None:
        for callback in self.of(*kinds):
            getattr(callback, hook)(self.trainer, self.trainer.lightning_module)

    def catch_up_on_epoch(self) -> None:
        """Lightning skips `on_train_epoch_start` when it resumes within an epoch, and these two depend on it."""
        self.call("on_train_epoch_start", "GradientAccumulationScheduler", "ProgressBar")

    def deciders(self) -> list[object]:
        fit = self.trainer.fit_loop
        return [self.trainer, fit, fit.epoch_loop, fit.epoch_loop.val_loop, *self.savers]

    def unsaved_state(self) -> list[dict[str, object]]:
        return [{name: vars(each)[name] for name in UNSAVED if name in vars(each)} for each in self.deciders()]

    def load_unsaved_state(self, state: list[dict[str, object]]) -> None:
        for owner, values in zip(self.deciders(), state, strict=False):
            vars(owner).update(values)

    def verdicts(self) -> list[dict[str, object]]:
        """What the Trainer and its ModelCheckpoints have decided so far, and leave out of a checkpoint."""
        owners = self.deciders()
        verdicts = [{name: vars(each)[name] for name in VERDICTS if name in vars(each)} for each in owners]
        times_left = (timer.time_remaining() for timer in self.timers)
        if any(left is not None and left <= 0 for left in times_left):  # A Timer decides anew, and may have more time.
            verdicts[0]["should_stop"] = False
        return verdicts

    def shown_metrics(self) -> dict[str, Tensor]:
        """`callback_metrics` as they stand. Reading that property would compute some."""
        return self.trainer._logger_connector._callback_metrics

    def spare_saved_config(self) -> None:
        """LightningCLI refuses a log folder that holds a config already, as that of a resumed run does."""
        for callback in self.trainer.callbacks:
            if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
                vars(callback)["already_saved"] = True

    def start_bars(self) -> None:
        """This rank has become rank 0 within an epoch, so its progress bars have missed their start."""
        trainer = self.trainer
        for bar in cast("list[pl.ProgressBar]", self.of("ProgressBar")):
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)
