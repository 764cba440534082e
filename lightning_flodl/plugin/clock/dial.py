"""Chooses the `global_step` and `batch_idx` that hooks see when batches are dealt by speed.

`core.training.marks` has the rule.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from ...core.training import marks
from ...core.training.round_steps import GRAINS, Scale
from ...core.training.window import Step
from ...engine.progress import Extent, Progress
from ..patches.script import plain_ints
from .watched import BatchIndex, Notes, Watched

# With several optimizers some steps never come, under DDP either.
_MOST_MISSES = 8
# Round steps are worked out this many ticks beyond those that are needed.
_ROUND_AHEAD = 2 * GRAINS[-1]


class Dial:
    """Chooses the tick that this rank's hooks see at each step, so that each tick that they wait for comes once.

    One dial lasts for a whole fit. It has `shown` this tick of the epoch, and keeps the round steps of its `grain`.

    The code's use of `global_step` is noted in `steps`, of `batch_idx` in `batches`, and of `total_batch_idx` in
    `totals`. Their marks are the ticks that the code is known to wait for.
    """

    _progress: Progress
    _extent: Extent

    def __init__(self) -> None:
        self.shown = 0
        self.scale = Scale()
        self.grain = GRAINS[0]
        self.steps = Notes()
        self.batches = Notes()
        self.totals = Notes()
        self._index = 0
        self._marks: list[int] = []
        self._with_round: list[int] = []
        self._round_until = -1
        self._stop = math.inf
        self._begun = False
        self._from_start = False
        self._has_run_eagerly = False

    def begin_epoch(self, progress: Progress, extent: Extent, global_step: int) -> None:
        self._progress = progress
        self._extent = extent
        self.shown = progress.tick
        self._from_start = not progress.tick
        self._index = 0
        self.steps.points = {point for point in self.steps.points if point >= global_step}
        if not self._begun:  # No hook has run yet to say what it waits for.
            self._begun = True
            self.steps.points = {global_step, global_step + 1}

    def begin_segment(self, stop: float) -> None:
        self._stop = stop
        self.steps.changed = True
        self.catch_up(self._progress.tick)

    def set_scale(self, scale: Scale) -> None:
        self.steps.changed |= scale != self.scale
        self.scale = scale

    def set_grain(self, grain: int) -> None:
        self.steps.changed |= grain != self.grain
        self.grain = grain

    def marks_ahead(self) -> tuple[int, ...]:
        return tuple(mark for mark in self._current_marks() if mark > self.shown)

    @property
    def is_at_mark(self) -> bool:
        return self._current_marks()[:1] == [self.shown]

    @property
    def is_at_stop(self) -> bool:
        return self.shown >= self._stop

    @property
    def is_at_round_step(self) -> bool:
        return self.grain > 0 and any(self.scale.step_at(self.shown + after) % self.grain == 0 for after in (0, 1))

    @property
    def awaits_last(self) -> bool:
        """Whether a hook has tested for the epoch's last batch."""
        return self._extent.batches - 1 in self.batches.points

    def takes_eager_step(self) -> bool:
        """Whether the next step is to run uncompiled. That is true once, after compiled code has taken a counter.

        Only an uncompiled step shows which values that code waits for.
        """
        is_due = not self._has_run_eagerly and any(each.is_compiled for each in (self.steps, self.batches, self.totals))
        self._has_run_eagerly |= is_due
        return is_due

    def stepped(self, step: Step) -> None:
        self.shown = marks.after_step(self.shown, self._ticks_to_show(max(step.tick, step.end)), step, self._stop)

    def catch_up(self, tick: int) -> None:
        self.shown = marks.after_average(self.shown, self._ticks_to_show(tick), tick)

    def global_step(self, value: int) -> int:
        plain_ints.register(Watched, BatchIndex)
        return Watched.showing(value, self.steps)

    def batch_idx(self, steps: int, within: int, *, last: bool) -> int:
        """The `batch_idx` for batch number `within` of a step, after this rank has taken so many `steps`.

        Only the rank's first and last steps show the epoch's first and last indices.
        """
        tick = (max(1, self.shown) if steps else 0) if self._from_start else self.shown
        final = self._extent.batches - 1
        index = tick * self._progress.accumulate + within
        self._index = int(final if last else max(self._index, min(index, final - 1)))
        return self._index

    def watched_batch_idx(self, value: int, own: int, *, accumulates: bool) -> int:
        number = BatchIndex.showing(value, self.batches)
        number.accumulates = accumulates
        number.own = own
        number.length = self._extent.batches
        return number

    def total_batch_idx(self, value: int) -> int:
        return Watched.showing(value, self.totals)

    def _ticks_to_show(self, until: int) -> list[int]:
        noted = self._current_marks()
        if max(until, self.shown) + 2 > self._round_until:
            self._round_until = max(until, self.shown) + _ROUND_AHEAD
            span = (self.shown, self._round_until, self._stop)
            self._with_round = marks.with_round_steps(noted, self.scale, self.grain, *span)
        del self._with_round[: bisect_left(self._with_round, self.shown)]
        return self._with_round

    def _current_marks(self) -> list[int]:
        has_news = self.steps.changed or self.batches.changed or self.totals.changed
        if has_news or (self._marks and self._marks[0] < self.shown):
            self.steps.changed = False
            self.batches.changed = False
            self.totals.changed = False
            of_totals = self._of_batches(self.totals, self._progress.first_batch)
            sources = (self._of_steps(), self._of_batches(self.batches, 0), of_totals)
            found = {tick for ticks in sources for tick in islice(ticks, marks.MOST + 3)}
            self._marks = marks.upcoming(found, self.shown, self._stop)
            self._round_until = -1
        return self._marks

    def _of_steps(self) -> Iterator[int]:
        scale = self.scale
        tick = self.shown
        misses = 0
        while scale.rate and tick <= self._stop and misses < _MOST_MISSES:
            if (value := self.steps.first_from(scale.step_at(tick), scale.rate)) == math.inf:
                return
            tick = max(tick, math.ceil((value - scale.origin) / scale.rate))
            misses = 0 if scale.step_at(tick) == value else misses + 1
            if not misses:
                yield tick
                tick += 1

    def _of_batches(self, notes: Notes, first: int) -> Iterator[int]:
        """The marks for a counter of batches, which stands at `first` when the epoch starts.

        An index shows before its step, so the tick after it is a mark too.
        """
        accumulate = self._progress.accumulate
        last = self._extent.batches - 1
        tick = max(0, self.shown - 1)
        while tick <= self._stop and (index := notes.first_from(first + tick * accumulate, 1) - first) < last:
            tick = int(index) // accumulate + 1
            yield from (tick - 1, tick)
