"""Answers the engine's questions from the state of a Trainer, its callbacks and its module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from ...core.protocol import messages
from ...core.report import WindowReport
from ...engine.fit.driver import Backup, Driver
from ...engine.model.model import CohortModel
from ...engine.model.optimizers import is_foreign
from . import slicing
from .metric_backups import MetricBackups
from .reporting import Reporting
from .restarts import Restarts
from .stepper import Stepper


class TrainerDriver(Driver):
    """The engine's `Driver` for one epoch of a Trainer."""

    def __init__(self, model: CohortModel, stepper: Stepper, reporting: Reporting, restarts: Restarts) -> None:
        self.backups = MetricBackups.of_fit(stepper.loop, model.reducer.cohort)
        self._model = model
        self._stepper = stepper
        self._reporting = reporting
        self._restarts = restarts
        self._loop = stepper.loop
        self._callbacks = stepper.loop.callbacks
        self._trainer = stepper.loop.trainer

    def needs_last_step(self, *, ends_epoch: bool, has_stepped: bool) -> bool:
        dial = self._restarts.clock.dial
        awaits_last = ends_epoch and (has_stepped or dial.awaits_last or self._loop.is_last_batch_read)
        awaits_first = not has_stepped and self._callbacks.expect_steps
        return awaits_last or awaits_first or bool(self._callbacks.subclassed)

    def projects_after_average(self) -> bool:
        module = self._trainer.lightning_module
        return module.automatic_optimization and not self._callbacks.has_own(module, "optimizer_step")

    def weighs_by_loss(self) -> bool:
        return slicing.weighs_by_loss(self._trainer.lightning_module, self._model.settings)

    def seconds_left(self) -> float | None:
        left = [timer.time_remaining() for timer in self._callbacks.timers]
        return min((each for each in left if each is not None), default=None)

    def for_recovery(self) -> messages.Progress:
        return self._restarts.for_segment()

    def due_at(self) -> float:
        return min(self._callbacks.due_at(), self._loop.validation_due_at)

    def looks_at_averages(self) -> bool:
        return self._reporting.has_hooks()

    @contextmanager
    def stepping(self, stepped: Callable[[], None]) -> Iterator[None]:
        self.backups.begin_segment()
        if any(map(is_foreign, self._trainer.optimizers)):
            self._loop.optimizer_check = self._model.optimizer_check
        try:
            with self._stepper.stepping(stepped):
                yield
        finally:
            self._loop.optimizer_check = None

    def is_stopping(self) -> bool:
        return self._loop.stopping

    def skips_epoch(self) -> bool:
        return self._stepper.skip

    def step_outlasted_window(self) -> None:
        self.backups.note_late_updates()

    def loss(self) -> Tensor | None:
        return self._stepper.loss()

    def take_backup(self, window: int, *, stepped: bool) -> Backup | None:
        return self.backups.take(window, stepped=stepped)

    def window_ended(self, report: WindowReport) -> None:
        self._reporting.window_ended(report, self._stepper.logs_due)
        self._stepper.logs_due = False
