"""What `global_step` and `batch_idx` show to the hooks inside a window. `core.training.marks` has the rule."""

import math
from collections.abc import Iterator
from itertools import islice

from ...core.training import marks
from ...core.training.window import Step
from ...rank import plain_ints
from .progress import Extent, Progress
from .watched import BatchIndex, Waits, Watched

# With several optimizers some steps never come, under DDP either.
_MOST_MISSES = 8


class Dial:
    """One `fit`'s. It has `shown` this tick of the epoch, and `global_step` moves by `rate` in a tick."""

    _progress: Progress
    _extent: Extent

    def __init__(self) -> None:
        self.shown, self.rate, self._index = 0, 1.0, 0
        self._steps, self._batches = Waits(), Waits()
        self._marks: list[int] = []
        self._stop = math.inf
        self._begun = self._from_start = False

    def begin_epoch(self, progress: Progress, extent: Extent) -> None:
        self._progress, self._extent, self.shown, self._from_start = progress, extent, progress.tick, not progress.tick
        self._index = 0
        first = progress.first_step + int(progress.tick * self.rate)
        self._steps.points = {point for point in self._steps.points if point >= first}
        if not self._begun:  # No hook has run yet to say what it waits for.
            self._begun, self._steps.points = True, {first, first + 1}

    def begin_segment(self, stop: float) -> None:
        self._stop, self._steps.changed = stop, True
        self.catch_up(self._progress.tick)

    def set_rate(self, rate: float) -> None:
        self._steps.changed |= rate != self.rate
        self.rate = rate

    def marks_ahead(self) -> tuple[int, ...]:
        return tuple(mark for mark in self._current() if mark > self.shown)

    @property
    def awaits_last(self) -> bool:
        """Whether a hook has tested for the epoch's last batch."""
        return self._extent.batches - 1 in self._batches.points

    def stepped(self, step: Step) -> None:
        self.shown = marks.after_step(self.shown, self._current(), step, self._stop)

    def catch_up(self, tick: int) -> None:
        self.shown = marks.after_average(self.shown, self._current(), tick)

    def global_step(self, value: int) -> int:
        plain_ints.register(Watched, BatchIndex)
        return Watched.showing(value, self._steps)

    def batch_idx(self, steps: int, within: int, *, last: bool) -> int:
        """For batch `within` a step, after `steps` of this rank's. Only its first and its last show those indices."""
        tick = (max(1, self.shown) if steps else 0) if self._from_start else self.shown
        final, index = self._extent.batches - 1, tick * self._progress.accumulate + within
        self._index = int(final if last else max(self._index, min(index, final - 1)))
        return self._index

    def watched_batch_idx(self, value: int, own: int) -> int:
        number = BatchIndex.showing(value, self._batches)
        number.own, number.length = own, self._extent.batches
        return number

    def _current(self) -> list[int]:
        if self._steps.changed or self._batches.changed or (self._marks and self._marks[0] < self.shown):
            self._steps.changed = self._batches.changed = False
            found = {*islice(self._of_steps(), marks.MOST + 1), *self._of_batches()}
            self._marks = marks.upcoming(found, self.shown, self._stop)
        return self._marks

    def _of_steps(self) -> Iterator[int]:
        first, rate, tick, misses = self._progress.first_step, self.rate, self.shown, 0
        while rate and tick <= self._stop and misses < _MOST_MISSES:
            if (value := self._steps.first_from(first + int(tick * rate), rate)) == math.inf:
                return
            tick = max(tick, math.ceil((value - first) / rate))
            misses = 0 if first + int(tick * rate) == value else misses + 1
            if not misses:
                yield tick
                tick += 1

    def _of_batches(self) -> Iterator[int]:
        """An index shows before its step, so the tick after it is a mark too."""
        for index in (index for index in self._batches.points if index < self._extent.batches - 1):
            yield from (tick := index // self._progress.accumulate, tick + 1)
