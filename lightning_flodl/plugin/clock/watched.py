"""Provides integers for `global_step` and `batch_idx` that note which values the user's code waits for.

Hooks see them when batches are dealt by speed. Round steps need no such note. These integers serve other numbers, and
show when the code needs every rank to take every step.
"""

import math
from collections import deque
from numbers import Real
from typing import SupportsIndex

import numpy as np
from torch import Tensor
from typing_extensions import Self

# A remainder by a smaller number picks what a step does, rather than waiting for a step.
SMALL_CYCLE = 10


def _number(value: object) -> float | None:
    if isinstance(value, int):
        return value.real
    number = value.item() if isinstance(value, Tensor | np.ndarray) and not value.shape else value
    return float(number) if isinstance(number, Real) and math.isfinite(number) else None


def _whole(value: object) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number == int(number) else None


class Notes:
    """Records what the user's code has done with one counter, which stands at `now`.

    The code has waited for single `points`, and for remainders by `periods`, if it `has_waited` at all. `cycles` has
    each number that it has taken a remainder by, and `divisors` each that it has divided by, whatever it did with the
    result. `lookups` has the counter's values that went to a set or a dict in the running step. Once the counter
    `is_converted` or `is_compiled`, the code may do more with it than is noted.
    """

    def __init__(self) -> None:
        self.now = 0
        self.points: set[int] = set()
        self.periods: set[tuple[int, int]] = set()
        self.cycles: set[int] = set()
        self.lookups: deque[int] = deque(maxlen=100)
        self.divisors: set[int] = set()
        self.has_waited = False
        self.is_computed_with = False
        self.is_converted = False
        self.is_compiled = False
        self.changed = False

    def wait_for(self, value: int, period: int = 0) -> None:
        # Code that compares with the last value that it saw waits for nothing.
        if period and (period, value % period) not in self.periods:
            self.periods.add((period, value % period))
            self.changed = True
            self.has_waited = True
        elif not period and (value > self.now or not value) and value not in self.points:
            self.points.add(value)
            self.changed = True
            self.has_waited |= value > 1

    def first_from(self, value: int, stride: float) -> float:
        """The first value, from `value` on, that the code waits for.

        A period that divides the counter's `stride` is left out, since it holds always or never.
        """
        repeating = (value + (rest - value) % period for period, rest in self.periods if stride % period)
        return min((*repeating, *(point for point in self.points if point >= value)), default=math.inf)


class Watched(int):
    """An `int` that stands for a counter, and writes into its `notes` what the code compares it with.

    Its value is the counter plus `offset`, divided by `divisor` and rounded down, or the remainder of that by a
    `period`.
    """

    notes: Notes
    counter: int
    offset = 0
    divisor = 1
    period = 0

    @classmethod
    def showing(cls, counter: int, notes: Notes) -> Self:
        notes.now = counter
        number = cls(counter)
        number.notes = notes
        number.counter = counter
        return number

    def compiled(self) -> None:
        """Compiled code works with the plain number, and so notes nothing."""
        self.notes.is_compiled = True

    def _derive(self, value: int, **changes: int) -> Self:
        number = type(self)(value)
        vars(number).update(vars(self), **changes)
        return number

    def _wait_for(self, value: int, before: int = 0) -> None:
        """Note that the code waits for the first step at which this number has `value`, or so many steps `before`."""
        if self.counter == self.notes.now:
            self.notes.wait_for(value * self.divisor - self.offset - before, self.period * self.divisor)

    def _note_equal(self, other: object) -> None:
        value = _whole(other)
        if value is None:
            return
        if self.divisor > 1 and not self.period and value <= self.real:  # The code waits for the quotient to change.
            self.notes.wait_for(-self.offset, self.divisor)
        else:
            self._wait_for(value)

    def _note_bound(self, other: object, *, inclusive: bool) -> None:
        """Note a comparison with a bound, so that the steps on both sides of the bound come once.

        A warm-up then reaches its last value, and what follows it gets its first.
        """
        if (bound := _number(other)) is not None:
            first_beyond = math.floor(bound) + 1 if inclusive else math.ceil(bound)
            self._wait_for(first_beyond, before=1)
            self._wait_for(first_beyond)

    def __add__(self, other: int) -> int:
        total = super().__add__(other)
        if total is NotImplemented or self.period:
            return total
        return self._derive(total, offset=self.offset + (total - self.real) * self.divisor)

    __radd__ = __add__

    def __sub__(self, other: int) -> int:
        return self + -other.real if isinstance(other, int) else NotImplemented

    def __rsub__(self, other: int) -> int:
        """The steps that remain until `other`."""
        self._note_bound(other, inclusive=False)
        return super().__rsub__(other)

    def __floordiv__(self, other: int) -> int:
        divisor = _whole(other) if isinstance(other, Real) and not isinstance(other, float) else None
        if divisor is None or divisor < 1 or self.period:
            return super().__floordiv__(other)
        self.notes.divisors.add(self.divisor * divisor)
        return self._derive(self.real // divisor, divisor=self.divisor * divisor)

    def __mod__(self, other: int) -> int:
        period = _whole(other)
        if period is None or period < 1:
            return super().__mod__(other)
        if self.counter == self.notes.now:
            self.notes.cycles.add(period * self.divisor)
        return self.real % period if self.period else self._derive(self.real % period, period=period)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return (self // other, self % other) if isinstance(other, int) else NotImplemented

    def __eq__(self, other: object) -> bool:
        self._note_equal(other)
        if isinstance(other, Watched):
            other._note_equal(self)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __lt__(self, other: int) -> bool:
        self._note_bound(other, inclusive=False)
        return super().__lt__(other)

    def __ge__(self, other: int) -> bool:
        self._note_bound(other, inclusive=False)
        return super().__ge__(other)

    def __le__(self, other: int) -> bool:
        self._note_bound(other, inclusive=True)
        return super().__le__(other)

    def __gt__(self, other: int) -> bool:
        self._note_bound(other, inclusive=True)
        return super().__gt__(other)

    def __int__(self) -> int:
        self.notes.is_converted = True
        return self.real

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        """A set or a dict compares only with a key that is equal already, so its other keys stay unknown."""
        if self.counter == self.notes.now:
            self.notes.lookups.append(self.counter)
        return super().__hash__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type[int], tuple[int]]:
        return int, (self.real,)


class BatchIndex(Watched):
    """A watched `batch_idx`, whose small remainders count the rank's `own` batches.

    The index itself follows the epoch, and the remainders let the rank take its turns evenly. All remainders count the
    rank's own batches if the script `accumulates` by hand. Only those that do are noted as `cycles`.
    """

    own: int
    length: float
    accumulates: bool

    def __mod__(self, other: int) -> int:
        period = _whole(other)
        if period is None or period < 1 or self.period:
            return int.__mod__(self, other)
        batches = period * self.divisor
        if batches >= self.length:  # That asks for the epoch's first or last batch.
            self.notes.wait_for(-self.offset % batches)
            return self.real % period
        if batches >= SMALL_CYCLE and not self.accumulates:
            return self._derive(self.real % period, period=period)
        self.notes.cycles.add(batches)
        return (self.own + self.offset) // self.divisor % period

    def __truediv__(self, other: int) -> float:
        self.notes.is_computed_with = True
        return super().__truediv__(other)

    def __radd__(self, other: int) -> int:
        self.notes.is_computed_with = True
        return self + other
