"""Keeps the course of a value over time, in a bounded number of points."""

import math

MOST_POINTS = 400


class Series:
    """Collects the points of one chart. Whenever it is full, it merges neighbours in pairs, into their mean."""

    def __init__(self) -> None:
        self.last = math.nan
        self._sums: list[tuple[float, float, int]] = []
        self._stride = 1

    def add(self, time: float, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        self.last = value
        sums = self._sums
        if sums and sums[-1][2] < self._stride:
            times, values, count = sums[-1]
            sums[-1] = (times + time, values + value, count + 1)
            return
        if len(sums) == MOST_POINTS:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            self._sums = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._stride = 2 * self._stride
        self._sums.append((time, value, 1))

    def points(self) -> list[tuple[float, float]]:
        return [(times / count, values / count) for times, values, count in self._sums]
