"""Chooses how the ranks step in the next segment: in step, by speed, or catching up in order to get in step."""

from dataclasses import dataclass
from typing import NamedTuple

from ...core.pacing.slices import GlobalBatches
from ...rank.cohort import CohortHandle
from ..loaders.sliced import Sliced
from ..loaders.sources import Source
from .clock import Clock


class CatchUp(NamedTuple):
    """After a sign, the ranks can be in step at `tick`. This rank takes `quota` steps until then, if that is fixed."""

    tick: int
    quota: int | None


@dataclass(frozen=True)
class Manner:
    """Says how the ranks step in one segment, which ends at the tick `stop`.

    The clock `is_exact` if this rank takes every tick. With an `own_tick` or a `quota`, the rank's steps are fixed: see
    `Needs`.
    """

    stop: float
    is_exact: bool
    own_tick: int | None = None
    quota: int | None = None
    global_batches: GlobalBatches | None = None


class Manners:
    """Chooses the `Manner` of each segment in one epoch, and follows a `catch_up` if there is one."""

    def __init__(self, clock: Clock, source: Source, cohort: CohortHandle) -> None:
        self._clock = clock
        self._source = source
        self._cohort = cohort
        self.catch_up: CatchUp | None = None

    def choose(self, stop: float, *, lockstep: bool) -> Manner:
        clock = self._clock
        progress = self._clock.progress
        source = self._source
        catch_up = self.catch_up
        self.catch_up = None
        if isinstance(source, Sliced):
            batches = source.order(progress).batches
            return Manner(stop, True, batches.ticks_begun(progress.ledger), global_batches=batches)
        was_in_step = progress.in_step
        progress.in_step = False
        if self._cohort.size != progress.nominal:
            return Manner(stop, False)
        if lockstep or progress.nominal == 1 or not clock.dealing.is_equal:
            return Manner(stop, lockstep or progress.nominal == 1)
        if catch_up is not None:
            tick, quota = catch_up
            return Manner(min(stop, tick), False, quota=quota if tick <= min(stop, clock.extent.ticks - 1) else None)
        is_level = not clock.extent.dealt or progress.ledger.done == progress.tick * progress.nominal
        if not (is_level or was_in_step):
            return Manner(min(stop, progress.tick + 1), False)
        progress.in_step = True
        own_tick = progress.tick if is_level else progress.ledger.steps_in_column(self._cohort.rank, progress.nominal)
        return Manner(stop, True, own_tick)
