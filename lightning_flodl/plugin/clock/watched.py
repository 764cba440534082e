"""`global_step` and `batch_idx` as a window shows them: numbers that note which values the hooks wait for."""

import math
import sys
from collections.abc import Iterator, Mapping
from numbers import Real
from types import CodeType, FrameType
from typing import SupportsIndex

import numpy as np
from torch import Tensor
from typing_extensions import Self


def _whole(value: object) -> int | None:
    if type(value) is int:
        return value
    number = value.item() if isinstance(value, Tensor | np.ndarray) and not value.shape else value
    return int(float(number)) if isinstance(number, Real) and float(number).is_integer() else None


def _keys_in_reach(frame: FrameType) -> Iterator[int]:
    """The numbers in the sets and dicts that a function names."""
    owner, names = getattr(frame.f_locals.get("self"), "__dict__", {}), frame.f_code.co_names
    scopes = [scope for scope in (frame.f_globals, owner, owner.get("_hparams")) if isinstance(scope, Mapping)]
    named = [scope[name] for scope in scopes for name in names if name in scope]
    for each in (*frame.f_code.co_consts, *frame.f_locals.values(), *named):
        yield from (key for key in (each if isinstance(each, set | frozenset | Mapping) else ()) if type(key) is int)


class Waits:
    """What one counter has been compared with: single `points`, and remainders by `periods`. It stands at `now`."""

    def __init__(self) -> None:
        self.now, self.changed = 0, False
        self.points: set[int] = set()
        self.periods: set[tuple[int, int]] = set()
        self.searched: set[CodeType] = set()

    def note(self, value: int, period: int = 0) -> None:
        # Code that compares with the last value that it saw waits for nothing.
        if period and (period, value % period) not in self.periods:
            self.periods.add((period, value % period))
            self.changed = True
        elif not period and (value > self.now or not value) and value not in self.points:
            self.points.add(value)
            self.changed = True

    def first_from(self, value: int, stride: float) -> float:
        """For a counter that moves by `stride`, a period that divides it holds always or never."""
        repeating = (value + (rest - value) % period for period, rest in self.periods if stride % period)
        return min((*repeating, *(point for point in self.points if point >= value)), default=math.inf)


class Watched(int):
    """The counter plus `offset`, or that sum's remainder by a `period`."""

    waits: Waits
    counter: int
    offset = period = 0

    @classmethod
    def showing(cls, counter: int, waits: Waits) -> Self:
        waits.now, number = counter, cls(counter)
        number.waits, number.counter = waits, counter
        return number

    def derive(self, value: int, offset: int, period: int = 0) -> Self:
        number = type(self)(value)
        vars(number).update(vars(self), offset=offset, period=period)
        return number

    def note(self, other: object) -> None:
        if self.counter == self.waits.now and (value := _whole(other)) is not None:
            self.waits.note(value - self.offset, self.period)

    def __add__(self, other: int) -> int:
        total = super().__add__(other)
        return total if total is NotImplemented or self.period else self.derive(total, self.offset + total - self.real)

    __radd__ = __add__

    def __sub__(self, other: int) -> int:
        return self + -other.real if isinstance(other, int) else NotImplemented

    def __mod__(self, other: int) -> int:
        period = _whole(other)
        if period is None or period < 1 or self.period:
            return super().__mod__(other)
        return self.derive(self.real % period, self.offset, period)

    def __eq__(self, other: object) -> bool:
        self.note(other)
        if isinstance(other, Watched):
            other.note(self)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __gt__(self, other: int) -> bool:
        if self.period and _whole(other) == 0:
            self.note(0)
        return super().__gt__(other)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        """A set or a dict compares only with a key that is equal already, so its other keys must be looked for."""
        frame = sys._getframe(1)  # noqa: SLF001
        if frame.f_code not in self.waits.searched:
            self.waits.searched.add(frame.f_code)
            for key in _keys_in_reach(frame):
                self.note(key)
        return super().__hash__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type[int], tuple[int]]:
        return int, (self.real,)


class BatchIndex(Watched):
    """Follows the epoch, but its remainders count the rank's `own` batches, as accumulation by hand needs."""

    own: int
    length: float

    def __mod__(self, other: int) -> int:
        period = _whole(other)
        if period is None or period < 1:
            return int.__mod__(self, other)
        if period < self.length:
            return (self.own + self.offset) % period
        self.waits.note(-self.offset % period)  # A remainder by the epoch's length asks for its first or last batch.
        return self.real % period
