"""Takes a rank through one epoch, segment by segment.

A segment is the windows up to a stop, at which all ranks stand still with one model. For each, a driver calls
`plan_segment`, takes the `steps` and then calls `meet` and `close_segment`.
"""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import TypeVar, cast

from ...core.pacing.ledger import LedgerState
from ...core.protocol.messages import Begin, Needs, Pace, Stretch
from ...core.training.window import Step
from ...rank.cohort import Record
from ...rank.matrices import is_mostly_tables
from ..loaders.leased import LeasedSources
from ..loaders.sources import Source
from ..model.model import CohortModel
from ..progress import Progress
from .clock import Clock
from .driver import Driver
from .manner import Manner, Manners
from .windows import Windows

_T = TypeVar("_T")


class SegmentEnd(Record):
    """Tells the other ranks whether this one's model may differ from the average, with a `note` from its driver."""

    model_changed: bool
    note: object


class Epoch:
    """Plans and runs the segments of one epoch on this rank.

    The planned segment ends at the tick `stop`. It `has_windows` unless the list is shorter than DDP's padded one.
    """

    def __init__(self, model: CohortModel, source: Source, clock: Clock, driver: Driver) -> None:
        self.windows = Windows(model, source, clock, driver)
        self.manners = Manners(clock, source, model.reducer.cohort)
        self.stop = math.inf
        self._model = model
        self._source = source
        self._clock = clock
        self._driver = driver
        self._cohort = model.reducer.cohort
        self._progress = clock.progress
        self._manner = Manner(math.inf, is_exact=False)
        self._limit = math.inf
        self._is_lockstep = False
        self.has_windows = False
        self._is_model_changed = False

    def plan_segment(self, stop: float, *, lockstep: bool = False) -> None:
        """Plan a segment that ends at the tick `stop`, or sooner. In `lockstep`, every step is averaged."""
        extent = self._clock.extent
        self._is_lockstep = lockstep or self._model.settings.sync
        stop = min(stop, max(extent.ticks, self._progress.tick + 1))
        manner = self._manner = self.manners.choose(stop, lockstep=self._is_lockstep)
        self.stop = manner.stop
        # A step for each rank is kept for the epoch's last segment, so that each can tell its last batch.
        keeps_steps = extent.dealt and not self._is_lockstep and manner.own_tick is None
        most = extent.steps - (self._cohort.size if keeps_steps else 0)
        self._limit = extent.steps if self.stop >= extent.ticks else min(self.stop * self._progress.nominal, most)
        self.has_windows = self._progress.ledger.done < self._limit

    def steps(self) -> Generator[Step, None, None]:
        """Run the planned segment. For each step, the caller trains on the source's batches for it."""
        if not self.has_windows:
            self._clock.advance(int(self.stop))
            return
        yield from self.windows.run(self._begin())
        self._clock.end_segment()

    def meet(self, note: _T) -> dict[int, _T]:
        """Meet the other ranks after a segment, and return each living member's note."""
        model = self._model
        is_changed = self.windows.averaged_early or model.is_outgrown_after(self.windows.steps)
        is_changed |= model.starts.outer is not None  # Ranks may round its steps differently.
        ranks = self._cohort.exchange("the notes after a segment", SegmentEnd(is_changed, note), regroup=True)
        self._is_model_changed = any(each.model_changed for each in ranks.values())
        return {member: cast(_T, each.note) for member, each in ranks.items()}

    def close_segment(self, *, skipped: bool = False) -> None:
        """Give all ranks one model, and finish the epoch if its data are used up or the rest is `skipped`."""
        if self._is_model_changed:
            self._model.unify_trained()
        self.finish_if_complete(drained=self.has_windows and self.windows.outcome.drained, skipped=skipped)

    def finish_if_complete(self, *, drained: bool = False, skipped: bool = False) -> None:
        progress = self._progress
        clock = self._clock
        if drained and progress.ledger.done < clock.extent.steps:
            clock.advance(int(min(-(-progress.ledger.done // progress.nominal), self.stop)))
        elif drained and progress.tick < clock.extent.ticks:
            drained = False  # The streams had their stated length, so the clock runs on to DDP's.
        if not progress.finished and (drained or skipped or progress.tick >= clock.extent.ticks):
            clock.finish_epoch()

    def own_progress(self) -> Progress:
        """Where this rank's own model stands inside a window, with the steps that are not yet committed."""
        progress = self._progress
        ledger = self._source.with_steps(progress.ledger, self.windows.uncommitted)
        return replace(progress, ledger=ledger, tick=self._tick_for(ledger))

    def fall_back(self) -> None:
        """Return the model and the clock to the last average, in order to save them."""
        progress = self._progress
        clock = self._clock
        is_in_window = self.windows.window is not None
        if is_in_window:
            self._model.reducer.load()
            if clock.is_exact:
                clock.go_back(self.windows.committed)
            if progress.ledger.done < self._limit:
                progress.tick = self._tick_for(progress.ledger)
            self.windows.window = None
        clock.advance(progress.tick)
        if is_in_window:
            clock.fit_counts_to_tick()
        clock.end_segment()

    def _tick_for(self, ledger: LedgerState) -> int:
        """The clock stands before its stop until the ledger has got there."""
        return int(min(self._progress.tick, self.stop - (ledger.done < self._limit)))

    def _begin(self) -> Begin:
        progress = self._progress
        clock = self._clock
        source = self._source
        span = (clock.share_of_fit(progress.tick), clock.share_of_fit(self.stop))
        clock.begin_segment(self.stop, is_exact=self._manner.is_exact)
        stretch = Stretch(
            epoch=progress.epoch,
            total=int(clock.extent.steps) if clock.extent.dealt else None,
            ledger=progress.ledger,
            limit=self._limit,
            sources=source.sources if isinstance(source, LeasedSources) else 0,
            readers=progress.readers,
            global_batches=self._manner.global_batches,
        )
        return Begin(
            stretch=stretch,
            ticks=clock.ticks(self.stop),
            needs=self._needs(),
            pace=Pace(window=progress.window, costs=progress.costs, span=span, seconds=self._driver.seconds_left()),
            progress=self._driver.for_recovery(),
        )

    def _needs(self) -> Needs:
        clock = self._clock
        driver = self._driver
        model = self._model
        manner = self._manner
        aligned = model.settings.pacing.align_every is not None
        ends_epoch = self.stop >= clock.extent.ticks
        is_projection_late = self._is_lockstep and driver.projects_after_average()
        return Needs(
            prefetch=self._source.depth,
            lockstep=self._is_lockstep,
            aligned=aligned,
            last_step=aligned or driver.needs_last_step(ends_epoch=ends_epoch, has_stepped=self.windows.steps > 0),
            ends_epoch=ends_epoch,
            extrapolates=model.starts.choose_rule(is_projection_late=is_projection_late),
            mostly_tables=is_mostly_tables(model.module),
            even=clock.has_own_batches and clock.extent.steps < math.inf,
            exhausted=self._source.exhausted,
            wants=self._source.wants,
            counting=clock.counting(),
            exact=manner.is_exact and not model.settings.slices,
            own_tick=manner.own_tick,
            mixed=driver.weighs_by_loss(),
            quota=manner.quota,
        )
