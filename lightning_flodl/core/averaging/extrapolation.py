"""The rule "extrapolate": how far ahead of the average the ranks start their next window.

A mean of steps moves only as far as one rank does. Early in a run that is all that can be had, so the mean step is
stretched as by "restore". Later, samples limit progress, and momentum carries the cohort as far as all its steps
together. The average itself stays the weighted mean, and so keeps every convex constraint that the ranks keep.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from . import mass
from .guard import Guard
from .outer import Lead

# Momentum is whole after this many steps of the fastest rank.
RAMP = 1500
# On top of the optimizer's own, momentum over short windows oscillates. It grows between these lengths, in steps.
SHORT_WINDOW, LONG_WINDOW = 4, 20
# A move this many times the longest of late was made by a hook, such as a reset, and is not to be continued.
JUMP = 4.0
# An average that comes this share of a window late is neither stretched nor levelled: the ranks have moved on from it.
# Its momentum aims at this much higher a power of the cohort's gain.
LATE, LATE_POWER = 1 / 3, 1.25
POWER, MOST_MOMENTUM, FLATTEN = 2.0, 0.72, 0.5
_MEMORY = 0.8


class Extrapolation:
    """One fit's. All that it knows follows from the clock or from the last few windows, so none of it is stored."""

    def __init__(self, gamma: float) -> None:
        self.guard = Guard()
        self._gamma, self._ramp, self._length, self._timely = gamma, 0.0, 0.0, 1.0
        self._steps: dict[int, float] = {}
        self._moves: deque[float] = deque(maxlen=8)

    @property
    def _blend(self) -> float:
        """0 is all "restore", and 1 all momentum."""
        return self._ramp * min(1.0, max(0.0, (self._length - SHORT_WINDOW) / (LONG_WINDOW - SHORT_WINDOW)))

    @property
    def gamma(self) -> float:
        """A rank's step is already as long as its work, so with momentum the weights level out."""
        return self._gamma * (1 - self._timely * self._blend / 2)

    @property
    def least_steps(self) -> float:
        """The steps that a window should give the fastest rank."""
        return 1.25 * LONG_WINDOW * self._ramp

    def lead(
        self,
        steps: Mapping[int, int],
        ranks: Mapping[int, mass.Products],
        mean: mass.MeanProducts,
        ranges: Iterable[Sequence[float]],
        *,
        done: int,
        loss: float | None,
        strayed: bool,
        late: float = 0.0,
    ) -> Lead:
        """After a window of these `steps`, which bring the cohort's to `done`. If `strayed`, a rank began elsewhere.

        The ranks step on for the share `late` of a window before they get its average.
        """
        bounds, move = tuple(map(min, zip(*ranges, strict=True))), mean.mm / max(steps.values())
        jumped = len(self._moves) > 1 and move > JUMP**2 * max(self._moves)
        self._moves.append(move)
        timely = max(0.0, 1 - late / LATE)
        stretch = mass.restoring_scale(ranks, mean) ** ((1 - self._blend) * timely) - 1
        if not (strayed or jumped):
            self.guard.observe(self._scatter(steps, ranks, mean), loss)
        self._follow(steps, done)
        self._timely = timely
        if strayed or jumped:
            return Lead(0.0, 0.0, 0.0, bounds)
        weights = {member: mass.mass_of(count, self.gamma) for member, count in self._steps.items()}
        mean_steps = sum(weights[member] * count for member, count in self._steps.items()) / sum(weights.values())
        gain = sum(self._steps.values()) / mean_steps
        power = POWER * timely + LATE_POWER * (1 - timely)
        momentum = self._blend * min(max(0.0, 1 - gain**-power), max(MOST_MOMENTUM, 1 - 1 / gain))
        flatten = FLATTEN * min(1.0, (self._length - 1) / (SHORT_WINDOW - 1))
        trust = 1 - self.guard.backed_off
        return Lead(stretch, momentum * trust, max(0.0, flatten) * trust, bounds)

    def _follow(self, steps: Mapping[int, int], done: int) -> None:
        """The counts are smoothed, so that a sliver of a window before a stop does not erase the momentum."""
        self._steps = {member: _MEMORY * self._steps.get(member, 0.0) + count for member, count in steps.items()}
        self._length = max(max(steps.values()), _MEMORY * self._length)
        self._ramp = min(1.0, done * max(self._steps.values()) / sum(self._steps.values()) / RAMP)

    def _scatter(self, steps: Mapping[int, int], ranks: Mapping[int, mass.Products], mean: mass.MeanProducts) -> float:
        """The busiest rank's divergence per step, taking every rank's steps for a random walk."""
        weights = mass.weigh({member: mass.mass_of(count, self.gamma) for member, count in steps.items()})
        first = max(weights, key=steps.__getitem__)
        walked = sum(steps[member] * (each.parameters - (member == first)) ** 2 for member, each in weights.items())
        return mass.divergences([ranks.get(first)], mean)[0] / math.sqrt(walked) if walked else 0.0
