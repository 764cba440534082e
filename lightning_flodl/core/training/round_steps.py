"""Finds the round steps: the values of `global_step`, such as multiples of 10, that code most often waits for.

A rank shows each multiple of its grain exactly once, and the step before it too. A rank that is too slow for all the
multiples of 10 has a coarser grain. No code is watched for this, so it works however a script spells its test.
"""

import math
from dataclasses import dataclass

GRAINS = (10, 50, 100)
NO_GRAIN = 0


@dataclass(frozen=True, slots=True)
class Scale:
    """Converts the ticks of an epoch to `global_step`, which is `origin + tick * rate`, rounded down."""

    origin: float = 0.0
    rate: float = 1.0

    def step_at(self, tick: int) -> int:
        return math.floor(self.origin + tick * self.rate + 1e-9)

    def round_ticks(self, grain: int, first: int, last: int) -> list[int]:
        """The ticks of round steps and those just before them, from `first` to `last`, in order."""
        multiples = self._multiples(grain, first, last + 1)
        ticks = {tick - before for tick in multiples for before in (0, 1)}
        return sorted(tick for tick in ticks if first <= tick <= last)

    def _multiples(self, grain: int, first: int, last: int) -> range:
        """The ticks from `first` to `last` at which `global_step` is a multiple of `grain`.

        There are none if the rate is no whole number, since a value then does not come once under DDP either.
        """
        if grain == NO_GRAIN or self.rate < 1 or not float(self.rate).is_integer():
            return range(0)
        period = grain // math.gcd(grain, int(self.rate))
        start = next((tick for tick in range(first, first + period) if self.step_at(tick) % grain == 0), None)
        return range(0) if start is None else range(start, last + 1, period)
