"""Decides which state a stopped fit saves: the last average, with all else as it was at that average.

The hooks that have run since then, in a boundary and at the next epoch's start, are undone. A resume runs them again.
Only where all ranks stand still between two boundaries is the state saved as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

from ...core.protocol import messages as m
from ...engine.checkpoint.types import FROZEN
from ...engine.model.model import CohortModel
from ...engine.progress import ANCHORS, FitState, encode
from ..checkpoint import restart as records, resuming, schedule
from ..checkpoint.restart import Boundary, Restart
from ..clock.clock import TrainerClock
from ..lightning.train_loop import TrainLoop
from .epoch_so_far import EpochSoFar, Part
from .rollback import Rollback


class Restarts:
    """Follows one fit through its boundaries, and keeps what a stop needs in order to save a state that resumes.

    `boundary` is the one that the running segment leads to, or that is being passed. `epoch_so_far` has what each rank
    had gathered in the epoch as of the last boundary, and `own` gives this rank's part as it is now.
    """

    clock: TrainerClock

    def __init__(self, state: FitState, model: CohortModel, loop: TrainLoop) -> None:
        self.own = EpochSoFar(loop, model.reducer.cohort)
        self.boundary: Boundary | None = None
        self.epoch_so_far: list[Part] = []
        self.is_replaying = False
        self._state = state
        self._model = model
        self._callbacks = loop.callbacks
        self._cohort = model.reducer.cohort
        self._kept: Rollback | None = None
        self._seeds = 0
        self._is_standing = False
        self._is_closed = False
        self._saves_before = 0
        self._segment_record = ""

    @property
    def _rollback(self) -> Rollback | None:
        """The copy with which a stop undoes the hooks since the last average, if it still applies.

        It lapses once a rank's model is made the average, since that average holds what the hooks did to the weights.
        """
        return self._kept if self._seeds == self._model.seeds else None

    def begin_epoch(self, clock: TrainerClock) -> None:
        self.clock = clock
        self._is_closed = False
        self._segment_record = ""
        self.epoch_so_far = [self.own.take()]

    def share_epoch_so_far(self) -> None:
        """Collect all ranks' parts after a resume, which gives each rank some of what the epoch had gathered."""
        self.epoch_so_far = list(self._cohort.exchange("what the epoch had gathered", self.own.take()).values())

    def for_segment(self) -> m.Progress:
        """Returns what a recovery file needs beside the averages of this segment."""
        if self._model.settings.nccl:  # The coordinator holds no average there.
            return {}
        # A boundary that had no hooks to run leaves the record as it was, but for the schedulers in it.
        if self._callbacks.kept_schedulers:
            self._segment_record = ""
        self._segment_record = self._segment_record or replace(self._record(), boundary=None).as_text()
        return self._for_recovery(self._segment_record)

    def averaged(self) -> None:
        """A window with steps in it has been committed."""
        self._kept = None

    def enter_boundary(self, boundary: Boundary) -> None:
        """Record the state from before a boundary. Call this before the boundary's first hook."""
        self.boundary = boundary
        self._segment_record = ""
        self._saves_before = self._callbacks.saves
        self._state.at_boundary = True
        record = self._record()
        is_at_average = self._rollback is None
        if is_at_average:
            self._kept = Rollback(self.clock, record)
            self._seeds = self._model.seeds
        self._tell(record, recoverable=is_at_average)

    def leave_boundary(self, *, closes_epoch: bool = False) -> None:
        """Note that a boundary is complete. Call this after its last hook.

        A resume from a checkpoint that the boundary has written then need not run the boundary again.
        """
        callbacks = self._callbacks
        self.boundary = None
        self._is_closed = closes_epoch
        if self._state.at_boundary and callbacks.saves > self._saves_before:
            self._tell(self._record(), complete=True)
        if self.is_replaying and callbacks.leftovers is not None and self._cohort.leads:
            callbacks.leftovers.remove_replaced()
        self.is_replaying = False
        self._state.at_boundary = False

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """Mark a block in which no hook is half done, so that a stop saves the state as it is.

        The block may make a rank's model the average, with what the hooks did to that model.
        """
        seeds = self._model.seeds
        self._is_standing = True
        yield  # If a stop ends the block, the fit is still standing.
        self._is_standing = False
        if self._model.seeds != seeds:
            self._tell(self._record(), recoverable=True)

    def roll_back(self) -> bool:
        """Undo the hooks that have run since the last average. Returns whether there were any to undo."""
        if self._rollback is None or self._is_standing:
            return False
        self._rollback.carry_out(self._state, self._model)
        return True

    def keep_as_it_is(self) -> None:
        """Make the present state the restart record, for a stop that has no hooks to undo."""
        record = self._record()
        own = self.own.take()
        record.epoch_so_far = [own, *(part for part in record.epoch_so_far if part["member"] != own["member"])]
        self._state.restart = record.for_checkpoint()

    def _record(self) -> Restart:
        record = Restart.of(self._callbacks, self.boundary, self.epoch_so_far)
        record.closed = self._is_closed
        return record

    def _tell(self, record: Restart, *, recoverable: bool = False, complete: bool = False) -> None:
        if not self._cohort.leads:
            return
        step = self.clock.global_step
        place = replace(self.clock.progress).to_dict()
        del place["drawn"]  # The checkpoint has the epoch's list.
        text = replace(record, progress=place).as_text()
        progress = {}
        if recoverable and not self._model.settings.nccl:
            progress = self._for_recovery(text) | {"global_step": step}
        self._cohort.link.send(m.Restart(step=step, record=text, progress=progress, complete=complete))

    def _for_recovery(self, record: str) -> m.Progress:
        progress = self.clock.progress
        anchors = encode(progress.anchors) if progress.anchors else ()
        return replace(progress, anchors=()).to_dict() | {
            ANCHORS: anchors,
            schedule.KEY: schedule.encode(self._callbacks.trainer),
            FROZEN: self._model.frozen.prints,
            resuming.BOUNDARY: self.boundary and asdict(replace(self.boundary, stop=min(self.boundary.stop, 2**62))),
            records.KEY: record,
        }
