"""Estimates the time that a fit has left, from the steps that remain and the pauses that will come between them."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from .slices import OTHER, VALIDATION
from .validations import Expected

# A kind of pause is expected to go on as it did the last so many times.
REMEMBERED_PAUSES = 8
# A fit's length is measured. So a validation that seems to fall this share of its interval beyond the end still counts.
_SLACK = 0.05


class _Point(NamedTuple):
    """A count of the cohort's steps, with the share of the fit that was done after them."""

    steps: float
    done: float


class _Length:
    """Works out how many steps the whole fit has, from how far its steps have moved the share that is done.

    That does not depend on who takes the steps, so it holds when ranks come or go. For a stream with no length, the
    share moves only once in an epoch. `last` is the point at which it last moved.
    """

    def __init__(self, first: _Point) -> None:
        self.last = first
        self._origin: _Point | None = first
        self._has_moved = False

    def add(self, point: _Point) -> None:
        if point.done > self.last.done:
            self.last = point
            self._origin = self._origin or point
            self._has_moved = True
        elif not self._has_moved and point.done > 0 and point.steps > self.last.steps:
            # A stream was resumed somewhere within an epoch, so only the next epoch can be measured.
            self._origin = None

    def steps(self) -> float | None:
        origin = self._origin
        if origin is None or self.last.done <= origin.done:
            return None
        return (self.last.steps - origin.steps) / (self.last.done - origin.done)


class _Pause(NamedTuple):
    """One pause: its length, and the steps that were taken since the last of its kind."""

    seconds: float
    steps: float


class _Recurring:
    """Follows one kind of pause, such as validation, and predicts the seconds that it will still take.

    `earlier_rate` is set while all that is known comes from other ranks. It is the steps per second that those had.
    """

    def __init__(self) -> None:
        self.earlier_rate: float | None = None
        self._pauses: deque[_Pause] = deque(maxlen=REMEMBERED_PAUSES)
        self._last_at = 0.0
        self._first_gap: float | None = None

    @property
    def usual_seconds(self) -> float:
        return sum(pause.seconds for pause in self._pauses) / max(1, len(self._pauses))

    @property
    def has_had_only_one(self) -> bool:
        return self._first_gap is not None

    def add(self, seconds: float, at: float, likely_gap: float) -> None:
        """Note a pause `at` a count of steps.

        A resumed fit has not seen the pause before its first. So the two are taken to be at least `likely_gap` apart,
        which is a share of the fit.
        """
        pauses = self._pauses
        if pauses and at == self._last_at:
            pauses[-1] = _Pause(pauses[-1].seconds + seconds, pauses[-1].steps)
            return
        is_first = not pauses
        # The first of a kind is often slow, since it starts workers or compiles.
        if self._first_gap is not None or self.earlier_rate is not None:
            pauses.clear()
        pauses.append(_Pause(seconds, at - self._last_at))
        self._first_gap = likely_gap if is_first else None
        self._last_at = at
        self.earlier_rate = None

    def seconds_to_come(self, steps: float, steps_left: float, length: float) -> float:
        """The time in such pauses from now on, in a fit of `length` steps of which this job has taken `steps`."""
        since = steps - self._last_at
        covered = max(sum(pause.steps for pause in self._pauses), (self._first_gap or 0.0) * length, 1.0)
        gap = covered / len(self._pauses)
        # A pause that is overdue is rarer than it seemed, and may never come again.
        overdue = max(0.0, since - gap)
        seconds_per_step = sum(pause.seconds for pause in self._pauses) / (covered + overdue)
        return seconds_per_step * (min(since, gap) + steps_left)


class Outlook:
    """Follows a fit's steps and pauses, and says how long the rest will take at a given throughput.

    `deadline` is the time at which `max_time` ends the fit.
    """

    def __init__(self) -> None:
        self.deadline: float | None = None
        self.done = 0.0
        self._steps = 0.0
        self._length: _Length | None = None
        self._likely_gap = 0.0
        self._recurring = defaultdict[str, _Recurring](_Recurring)

    def add_window(self, steps: float, done: float, *, epochs_ended: int = 0) -> None:
        """Note a window's steps and the share of the fit that is `done` after it.

        If the window ended an epoch, `epochs_ended` counts the epochs that the fit has had.
        """
        self._steps += steps
        point = _Point(self._steps, done)
        if self._length is None:
            self._length = _Length(point)
        else:
            self._length.add(point)
        self.done = self._length.last.done
        self._likely_gap = done / (epochs_ended or 1)

    def add_pause(self, activity: str, seconds: float) -> None:
        self._recurring[activity].add(seconds, self._steps, self._likely_gap)

    def change_ranks(self, earlier_rate: float) -> None:
        """Ranks have come or gone. Each kind of pause keeps its length until it has been seen on the new ranks."""
        self._recurring.pop(OTHER, None)  # It has the stop in which a joining rank was sent its state.
        for recurring in self._recurring.values():
            recurring.earlier_rate = recurring.earlier_rate or earlier_rate

    def usual_seconds(self, activity: str) -> float:
        return self._recurring[activity].usual_seconds if activity in self._recurring else 0.0

    def has_had(self, activity: str) -> bool:
        return activity in self._recurring

    def seconds_needed(self, rate: float, expected: Expected | None, *, shares_validation: bool) -> float | None:
        """The time from the last window or pause to the fit's end, at `rate` steps per second.

        It is None until the fit's length is known. A validation that the ranks share follows their speed. What is
        `expected` of validations counts until two have been timed.
        """
        if self._length is None or not (length := self._length.steps()):
            return None
        last = self._length.last
        steps_left = max(0.0, (1 - last.done) * length - (self._steps - last.steps))
        seconds = steps_left / rate
        if expected and not self.has_had(VALIDATION):
            at_start = length - steps_left - self._steps
            count = math.floor(length / expected.every + _SLACK) - math.floor(at_start / expected.every + _SLACK)
            seconds += expected.first + (count - 1) * expected.later if count > 0 else 0.0
        for activity, recurring in self._recurring.items():
            to_come = recurring.seconds_to_come(self._steps, steps_left, length)
            if activity == VALIDATION and to_come and expected and recurring.has_had_only_one:
                # The first has also shown what the hooks around the batches take, unless it was on other ranks.
                hooks = 0.0 if recurring.earlier_rate else max(0.0, recurring.usual_seconds - expected.first)
                to_come *= (expected.later + hooks) / recurring.usual_seconds
            elif activity == VALIDATION and shares_validation and recurring.earlier_rate:
                to_come *= recurring.earlier_rate / rate
            seconds += to_come
        return seconds
