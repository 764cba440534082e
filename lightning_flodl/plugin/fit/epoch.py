"""Runs one training epoch of a Trainer on the engine.

The engine runs the epoch's segments. Between two of them lies a boundary, where the ranks do together what Lightning
does in step under DDP, such as saving and validating.
"""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from ...core.training.phase import Phase
from ...core.training.window import State
from ...engine.checkpoint import copies
from ...engine.checkpoint.types import FilePath
from ...engine.fit.epoch import Epoch
from ...engine.loaders.sources import Source
from ...engine.model.model import CohortModel
from ...engine.progress import Anchor, FitState
from ...rank.cohort import CohortHandle, Record
from ..checkpoint.restart import Boundary
from ..clock.clockwork import ClockReading
from ..clock.stops import Stops
from ..lightning import connectors, metrics
from ..lightning.types import Trainer
from ..loaders.rank_streams import keep_anchors
from ..loaders.streams import Stream
from ..patches.trainer.trainer import save_as_lightning
from . import callback_states
from .driver import TrainerDriver
from .epoch_so_far import Part
from .reporting import Reporting
from .restarts import Restarts
from .stepper import Stepper


class Wishes(Record):
    """Tells the other ranks what this one wants done at a segment's end, when all stand still.

    `anchor` has the state of its stream's loaders. `so_far` has what it has gathered in the epoch, and is given only if
    the rank expects hooks to run now.
    """

    skip_epoch: bool
    should_stop: bool
    validation_due: bool
    callback_due: bool
    clock: ClockReading
    keeps_state: bool
    step_values: dict[str, float]
    anchor: Anchor | None
    so_far: Part | None


def agree_on_stopping(trainer: Trainer, cohort: CohortHandle) -> None:
    votes = cohort.exchange("the wishes to stop", trainer.should_stop, regroup=True)
    trainer.should_stop = any(votes.values())


class TrainerEpoch:
    """Runs the segments of one epoch, and the checkpoints, validations and schedulers that fall between them."""

    _own_reading: ClockReading

    def __init__(
        self, state: FitState, source: Source, model: CohortModel, reporting: Reporting, restarts: Restarts
    ) -> None:
        clock = restarts.clock
        self._restarts = restarts
        self.clock = clock
        self.progress = clock.progress
        self._source = source
        self._model = model
        self._loop = clock.loop
        self._callbacks = clock.callbacks
        self._trainer = clock.loop.trainer
        self._cohort = model.reducer.cohort
        self._state = state
        self._stepper = Stepper(clock.loop, source, clock)
        self._driver = TrainerDriver(model, self._stepper, reporting, restarts)
        self._engine = Epoch(model, source, clock, self._driver)
        self._stops = Stops(clock, model.settings.pacing.align_every)
        self._was_skipped = False
        self._written: set[FilePath] = set()

    def run(self, admit: Callable[[], None], *, admitted: bool) -> None:
        """Run the epoch to its end, and call `admit` before each segment to let new ranks in.

        A rank that has just been `admitted` enters the loop at the point where the others let it in.
        """
        self.clock.present()
        if not admitted:
            self._engine.finish_if_complete()
            self.clock.present()
            self._pass_owed_boundary()
        while admitted or not self._over():
            if not admitted:
                self._restarts.leave_boundary()
                with self._restarts.standing_still():
                    admit()
            admitted = False
            self._run_segment()
            self._after_segment()
        if not self._state.at_boundary:
            self._restarts.enter_boundary(Boundary())
        self._close()

    def _pass_owed_boundary(self) -> None:
        """After a resume, pass the boundary that the stopped fit had yet to finish, if there is one.

        With no restart record, all that can be told is whether a validation is due.
        """
        owed = self._restarts.boundary
        if owed is not None and (owed.reached or self.progress.tick >= owed.stop):
            self._engine.stop = owed.stop
            self._restarts.is_replaying = True
            with self._loop.as_batch_end():
                agreed = metrics.step_values(self._trainer)
            self._pass(owed if owed.reached else replace(owed, reached=True, due=True), agreed, has_hooks=True)
        elif self._stops.validation_due(stopping=self._at_max_steps()) is not None:
            self._restarts.enter_boundary(Boundary())
            self._validate(forced=False)

    def takes(self, request: connectors.SaveRequest) -> bool:
        """Save a checkpoint that is asked for inside a window. Outside a window, do nothing and return False.

        The rank saves its own model, unless every rank asks for the checkpoint while it holds the average.
        """
        if (window := self._engine.windows.window) is None:
            return False
        if self._model.reducer.owes_merge:
            self._model.reducer.finish_merge()
        together = window.state is State.AVERAGED and self._cohort.phase is Phase.LOCKSTEP
        self._state.progress = self.clock.progress = self._engine.own_progress()
        self.clock.fit_counts_to_tick()
        counters = self._loop.counters()
        try:
            self.clock.present(in_batch_end=True)
            if together:
                save_as_lightning(self._trainer, request)
            else:
                with self._cohort.during(Phase.WINDOW):
                    self._loop.save_alone(*request)
                self._written.add(request.filepath)
        finally:
            self._state.progress = self.clock.progress = self.progress
            counters.close()
        return True

    def fall_back(self) -> None:
        """Return the model and the clock to the last average, for a stop that has no hooks to undo."""
        self._engine.fall_back()
        self.clock.present()

    def _at_max_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self.clock.global_step

    def _over(self) -> bool:
        agree_on_stopping(self._trainer, self._cohort)
        return self.progress.finished or self._at_max_steps() or self._loop.stopping

    def _run_segment(self) -> None:
        engine = self._engine
        engine.plan_segment(self._stops.next_tick(), lockstep=self._callbacks.need_lockstep)
        self._restarts.boundary = Boundary(engine.stop)
        self._callbacks.adopt()
        with closing(engine.steps()) as steps:
            for step in steps:
                self._stepper.step(step, engine.stop, engine.windows.steps)

    def _meet(self) -> list[Wishes]:
        is_early = self.progress.tick < self._engine.stop or self._trainer.should_stop
        expects_hooks = is_early or self._engine.stop >= self._stops.first_with_hooks
        self._own_reading = self.clock.reading()
        with self._loop.as_batch_end():
            own = Wishes(
                skip_epoch=self._stepper.skip,
                should_stop=self._trainer.should_stop,
                validation_due=self._cohort.leads and time.monotonic() >= self._loop.validation_due_at,
                callback_due=time.monotonic() >= self._callbacks.due_at(),
                clock=self._own_reading,
                keeps_state=bool(callback_states.keeping_state(self._callbacks)),
                step_values=metrics.step_values(self._trainer),
                anchor=self._source.anchor() if isinstance(self._source, Stream) else None,
                so_far=self._restarts.own.take() if expects_hooks else None,
            )
        self._stepper.skip = False
        ranks = self._engine.meet(own)
        keep_anchors(self.progress, {member: each.anchor for member, each in ranks.items()})
        return list(ranks.values())

    def _after_segment(self) -> None:
        trainer = self._trainer
        clock = self.clock
        ranks = self._meet()
        trainer.should_stop = any(each.should_stop for each in ranks)
        skipped = any(each.skip_epoch for each in ranks)
        self._settle_clock(ranks)
        self._engine.close_segment(skipped=skipped)
        if self._callbacks.shares_averages:
            self._model.share_moving_averages(self._callbacks.averaged_models())
        agreed = {name: value for each in reversed(ranks) for name, value in each.step_values.items()}
        is_at_step_early = clock.global_step >= clock.step_ceiling and self.progress.tick < self._engine.stop
        is_called_for = is_at_step_early or any(each.callback_due for each in ranks)
        boundary = Boundary(
            stop=self._engine.stop,
            reached=True,
            due=self._engine.has_windows and (self.progress.tick >= self._engine.stop or is_called_for),
            skipped=skipped,
            forced=any(each.validation_due for each in ranks),
        )
        parts = [each.so_far for each in ranks if each.so_far is not None]
        if len(parts) == len(ranks):
            self._restarts.epoch_so_far = parts
        has_hooks = bool(parts) or is_called_for or boundary.forced or trainer.should_stop or self.progress.finished
        if has_hooks and not self._model.settings.sync and sum(each.keeps_state for each in ranks) > 1:
            callback_states.share(self._callbacks, self._model)
        self._pass(boundary, agreed, has_hooks=has_hooks)

    def _settle_clock(self, ranks: list[Wishes]) -> None:
        clock = self.clock
        readings = [each.clock for each in ranks]
        clock.settle(readings)
        has_new_wish = clock.dealing.agree_on_wish(each.wishes_equal for each in readings)
        if clock.dealing.agree(each.sign for each in readings) or has_new_wish:
            self.progress.sign = clock.dealing.sign
            self._engine.manners.catch_up = clock.catch_up_after_sign(self._own_reading, readings)

    def _pass(self, boundary: Boundary, agreed: dict[str, float], *, has_hooks: bool) -> None:
        """Pass a boundary: run the callbacks that are due, any validation, and the plateau schedulers.

        `agreed` has the step's logged values, as all ranks are to see them.
        """
        loop = self._loop
        clock = self.clock
        self._was_skipped = boundary.skipped
        clock.present(in_batch_end=True)
        with loop.as_batch_end(), loop.showing_agreed(agreed):
            if has_hooks:
                self._restarts.enter_boundary(boundary)
            self._callbacks.end_segment(loop.outputs, due=boundary.due)
        clock.present()
        while self._written:  # Inside a window the link carries the average.
            if (path := self._written.pop()) and self._cohort.leads and self._model.is_remote:
                copies.send(self._cohort.link, path)
        if not boundary.skipped:
            self._validate(forced=boundary.forced or (loop.stopping and loop.validates_this_epoch))
        if self.progress.tick >= self._engine.stop:
            with loop.as_batch_end():
                loop.step_schedulers("step", clock.batches(), plateau=True)
        self._restarts.boundary = None

    def _validate(self, *, forced: bool) -> None:
        while (batch := self._stops.validation_due(stopping=self._at_max_steps())) is not None or forced:
            forced = False
            self._state.validating = batch or 0
            self._loop.validate()
            self.progress.validated = max(self.progress.validated, batch or 0)
            self._state.validating = None
            if self._loop.stopping:
                break

    def _close(self) -> None:
        loop = self._loop
        self._source.end_epoch()
        loop.epoch_complete = self.progress.finished
        self.clock.present(closing=True)
        if self._was_skipped:  # Lightning counts the batch that a hook has refused.
            loop.count_refused_batch()
        loop.global_step = None
        self._callbacks.batch = None
        cohort = self._cohort
        size = cohort.size
        own = self._restarts.own
        logged = [metrics.epoch_values(loop.results), *own.earlier]
        own.earlier = []
        ranks = cohort.exchange("the epoch's logged values", (logged, len(cohort.link.backups)), regroup=True)
        values = [part for parts, _ in ranks.values() for part in parts]
        is_resumed = len(values) > len(ranks)
        if len(ranks) < size or any(backups for _, backups in ranks.values()):
            inherited = self._driver.backups.inherit(self.progress.epoch)  # Rank 0 is the oldest, and has them all.
            values += cohort.share("the lost ranks' logged values", lambda: inherited)
        metrics.settle(loop.flavor, self._trainer, loop.results, values, pool_means=is_resumed)
