"""Runs the probed `fit` on a rank, in real windows, until every rank has been timed with batches that fit."""

import math
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low

from ...core.probe.findings import Work
from ...core.probe.trial import Trial
from ...core.report import WindowReport
from ...core.training.phase import Phase
from ...engine.lifecycle.faults import is_out_of_memory
from ...engine.probe.measuring import FAILURE
from ...engine.progress import FitState
from ...rank.cohort import CohortHandle
from ..clock.clock import TrainerClock
from ..fit.fitting import Fitting
from ..loaders.data import TrainingData
from .cutting import Cutting
from .reading import Reading
from .shrinking import Shrinking

_LOADS_KEPT = 100


class Timing:
    """Drives the dry run of a probed `fit`: it times the windows, shrinks batches that do not fit, and ends the run.

    It is the `Driver` of `dry_run`. `clock` is set once the `trial` has a window.
    """

    def __init__(
        self,
        fitting: Fitting,
        data: TrainingData,
        cohort: CohortHandle,
        state: FitState,
        cutting: Cutting,
        shrinking: Shrinking,
    ) -> None:
        loop = data.loop
        self.reading = Reading(data)
        self.cutting = cutting
        self._fitting = fitting
        self._data = data
        self._loading: deque[float] = deque(maxlen=_LOADS_KEPT)
        self._state = state
        self.trial = Trial(cohort.member)
        self.shrinking = shrinking
        self.clock: TrainerClock | None = None
        self._loop = loop
        self._trainer = loop.trainer
        self._cohort = cohort
        self._max_steps = loop.trainer.max_steps
        self._max_epochs = loop.trainer.max_epochs or -1
        self._waited = 0.0
        self._waited_before = 0.0
        self._computed = False
        self._stepped = False
        self._steps_before = 0
        # Not by `on_window_end`, which would make each window dearer than it is in the script.
        fitting.reporting.listener = self._window_ended

    def _window_ended(self, report: WindowReport) -> None:
        self.trial.add(report, time.monotonic(), self._waited)
        self._waited = 0.0
        self.clock = self._fitting.epoch.clock if self._fitting.epoch else self.clock

    def batch(self, advance: Callable[[], None]) -> None:
        """Run a batch. One that runs out of memory passes for done, so that the window can end as any other."""
        if self._state.progress is not None:
            self.cutting.look_at_loaders(self._state.progress)
        self._waited_before = self._cohort.link.waited
        self._computed = False
        if not self._fits(advance):
            self.shrinking.forget_step()
            self._trainer.should_stop = True
            self._loop.skipped = False
            if not self._computed:
                self._loop.epochs.update_lr_schedulers("step", update_plateau_schedulers=False)
        self._stepped = True
        self._trainer.should_stop |= self.trial.is_over(time.monotonic(), self._loop.steps_taken - self._steps_before)

    def _fits(self, advance: Callable[[], None]) -> bool:
        """Runs the batch, and says whether it fitted. The error holds the step's tensors, so must not outlive this."""
        try:
            advance()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if failure := self.shrinking.halve():
                self._cohort.link.store("set", f"{FAILURE}{self._cohort.member}", failure.encode())
                raise
            return False
        return True

    def batch_computed(self) -> None:
        """Note how long the batch has waited, for its data and for other ranks.

        So far the rank has waited only in the script's collective calls. The average comes later.
        """
        if self._loop.stepping and not self._computed and self._cohort.phase is Phase.LOCKSTEP:
            self._waited += self._cohort.link.waited - self._waited_before
        if (source := self._data.source) is not None and not source.accumulating():
            self._loading.append(source.fetch_seconds)
        self._computed = True

    @property
    def loading_seconds(self) -> float:
        """How long a step usually waits for its batches."""
        return median_low(self._loading or [0.0])

    def repeats_epoch(self) -> bool:
        trainer = self._trainer
        loop = self._loop
        if self._state.progress is not None:
            self.reading.note_epoch(self._state.progress)
        if trainer.lightning_module.automatic_optimization:  # A scheduler may refuse to go beyond the fit's end.
            loop.epochs.max_steps = int(min(trainer.estimated_stepping_batches, 2**62))
        lacks_memory = self._cohort.exchange("the lack of memory", self.shrinking.wanted is not None, regroup=True)
        # A stream may have nothing to give a second time.
        has_stepped = self._cohort.exchange("the ranks that had a batch", self._stepped, regroup=True)
        self._stepped = False
        if any(lacks_memory.values()):
            self.shrinking.apply()
            loop.drop_data()
            trainer.fit_loop.setup_data()
            self.trial = Trial(self._cohort.member)
            self.clock = None
            self._steps_before = loop.steps_taken
            trainer.should_stop = False
        self.trial.stopped()
        is_over = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return not is_over and any(has_stepped.values())

    def work(self, clock: TrainerClock, align_every: int | None) -> Work:
        """How much work the fit is as the script has set it up, and not as the probe has cut it."""
        trainer = self._trainer
        extent = clock.extent
        rate = clock.steps_per_tick() or 1.0
        interval = getattr(trainer, "val_check_interval", 1.0) if trainer.enable_validation else 1.0
        durations = [left + each.time_elapsed() for each in clock.callbacks.timers if (left := each.time_remaining())]
        periods = filter(None, [*clock.callbacks.step_periods(), align_every])
        return Work(
            epoch_steps=extent.steps,
            epochs=self._max_epochs if self._max_epochs >= 0 else math.inf,
            ticks=math.ceil(self._max_steps / rate) if self._max_steps >= 0 else math.inf,
            seconds=min(durations, default=math.inf),
            validation=max(1, interval // clock.progress.accumulate) if isinstance(interval, int) else float(interval),
            periods=tuple(math.ceil(each / rate) for each in periods),
        )
