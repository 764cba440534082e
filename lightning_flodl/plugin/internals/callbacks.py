"""Lightning's own callbacks and loggers, where they assume that ranks move in step or that rank 0 stays."""

from __future__ import annotations

import csv
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .flavor import Flavor, is_lightning
from .patches import Patches

_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


class Callbacks:
    def __init__(self, trainer: Any, flavor: Flavor) -> None:
        self._trainer = trainer
        self._flavor = flavor
        self._kinds = flavor.get("callbacks")
        self._tried = 0.0

    def of(self, *names: str) -> list[Any]:
        kinds = tuple(getattr(self._kinds, name) for name in names)
        return [callback for callback in self._trainer.callbacks if isinstance(callback, kinds)]

    @property
    def need_lockstep(self) -> bool:
        """The learning rate finder reads every step's loss on every rank."""
        return any(type(callback).__name__ == "_LRCallback" for callback in self._trainer.callbacks)

    @contextmanager
    def held_back(self, cohort_batch: Callable[[], int]) -> Iterator[None]:
        """For a segment: keep the callbacks that we call ourselves out of the batch loop, and bars on cohort time."""
        patches = Patches()

        def on_cohort_time(stock: Callable[..., None]) -> Callable[..., None]:
            return lambda trainer, module, outputs, batch, _: stock(trainer, module, outputs, batch, cohort_batch() - 1)

        for callback in self.of("ModelCheckpoint", "Timer", "WeightAveraging"):
            patches.set(callback, "on_train_batch_end", None)
        for bar in self.of("ProgressBar"):
            patches.set(bar, "on_train_batch_end", on_cohort_time(bar.on_train_batch_end))
        try:
            yield
        finally:
            patches.undo()

    def end_batch(self, callbacks: list[Any], outputs: Any, batch_idx: int) -> None:
        trainer = self._trainer
        for callback in callbacks:
            type(callback).on_train_batch_end(callback, trainer, trainer.lightning_module, outputs, None, batch_idx)

    def end_segment(self, outputs: Any, batch_idx: int) -> None:
        now = time.monotonic()
        if now >= self.due_at():
            self._tried = now
        # A bar of the user's own may look at the batch, and here there is none.
        bars = [bar for bar in self.of("ProgressBar") if is_lightning(type(bar).on_train_batch_end.__module__)]
        self.end_batch([*bars, *self.of("Timer", "ModelCheckpoint")], outputs, batch_idx)

    def step_periods(self) -> list[int]:
        return [
            callback._every_n_train_steps for callback in self.of("ModelCheckpoint") if callback._every_n_train_steps
        ]

    def due_at(self) -> float:
        """When, on the monotonic clock, a callback wants the ranks to meet."""
        times = [math.inf]
        for callback in self.of("ModelCheckpoint"):
            if callback._train_time_interval is not None and callback._last_time_checked is not None:
                times.append(
                    max(callback._last_time_checked, self._tried) + callback._train_time_interval.total_seconds()
                )
        for timer in self.of("Timer"):
            if timer._duration is not None and timer._interval == "step" and not self._trainer.should_stop:
                times.append(time.monotonic() + timer.time_remaining())
        return min(times)

    def averaged_models(self) -> list[Any]:
        return [each._average_model for each in self.of("WeightAveraging") if each._average_model is not None]

    def swap_averages_back(self) -> None:
        for callback in self.of("WeightAveraging"):
            if callback._average_model is not None:
                callback._swap_models(self._trainer.lightning_module)

    def catch_up_on_epoch(self) -> None:
        """Lightning skips `on_train_epoch_start` when it resumes within an epoch, and these two depend on it."""
        for callback in self.of("GradientAccumulationScheduler", "ProgressBar"):
            callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def unsaved_state(self) -> tuple[list[dict[str, Any]], bool]:
        """What ModelCheckpoint decides by and leaves out of a checkpoint."""
        states = [
            {name: vars(each)[name] for name in _UNSAVED if name in vars(each)} for each in self.of("ModelCheckpoint")
        ]
        return states, self._trainer.fit_loop.epoch_loop.val_loop._has_run

    def load_unsaved_state(self, state: tuple[list[dict[str, Any]], bool]) -> None:
        states, self._trainer.fit_loop.epoch_loop.val_loop._has_run = state
        for callback, values in zip(self.of("ModelCheckpoint"), states, strict=False):
            vars(callback).update(values)

    def restore_param_groups(self) -> None:
        for callback in self.of("BaseFinetuning"):
            callback.on_fit_start(self._trainer, self._trainer.lightning_module)

    def _versioned_loggers(self) -> list[Any]:
        kinds = (self._flavor.get("loggers:CSVLogger"), self._flavor.get("loggers:TensorBoardLogger"))
        return [logger for logger in self._trainer.loggers if isinstance(logger, kinds)]

    def logger_versions(self) -> list[Any]:
        return [logger.version for logger in self._versioned_loggers()]

    def set_logger_versions(self, versions: list[Any]) -> None:
        for logger, version in zip(self._versioned_loggers(), versions, strict=False):
            logger._version = version

    def take_over(self, *, in_epoch: bool) -> None:
        """This rank has become rank 0: go on with the logs and the progress bar."""
        trainer = self._trainer
        for logger in trainer.loggers:
            if isinstance(logger, self._flavor.get("loggers:CSVLogger")) and logger._experiment is None:
                self._continue_csv(logger)
        for bar in self.of("ProgressBar") if in_epoch else ():
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def _continue_csv(self, logger: Any) -> None:
        patches = Patches()
        # A new writer would delete the file that the old rank 0 wrote.
        patches.set(self._flavor.get("loggers.csv_logs:ExperimentWriter"), "_check_log_dir_exists", lambda _: None)
        try:
            writer = logger.experiment
        finally:
            patches.undo()
        if trainer_module := self._trainer.lightning_module:
            writer.log_hparams(dict(trainer_module.hparams_initial))
        if writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
