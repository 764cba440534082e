"""Estimates the time that a fit has left."""

import math
from typing import NamedTuple


class _Point(NamedTuple):
    """A time, with the share of the fit that was done by then."""

    time: float
    done: float


class Outlook:
    """Follows a fit's progress, and extrapolates when it will end.

    It goes by the pace of the last half of the fit or more, validations and checkpoints included.
    """

    def __init__(self) -> None:
        self.deadline: float | None = None
        self._first = self._older = self._newer = self._last = _Point(0.0, 0.0)

    @property
    def done(self) -> float:
        return self._last.done

    def add(self, time: float, done: float, *, afresh: bool) -> None:
        """Note the share of the fit that is `done` at this time. For a stream, that moves only once an epoch.

        With `afresh`, the pace so far counts only until a new one has been measured.
        """
        moved = done > self._last.done
        if not self._last.time:
            self._last = self._older = _Point(time, done)
        elif moved:
            self._last = _Point(time, done)
        if afresh:
            self._first = self._newer = self._last
        elif moved and time - self._first.time >= 2 * (self._newer.time - self._first.time):
            self._older = self._newer
            self._newer = self._last

    def seconds_left(self, now: float) -> float | None:
        """None until the fit has shown its pace, or if nothing limits it."""
        older = self._older
        last = self._last
        end = math.inf if self.deadline is None else self.deadline
        if last.done > older.done:
            end = min(end, last.time + (1 - last.done) * (last.time - older.time) / (last.done - older.done))
        return max(0.0, end - now) if end < math.inf else None
