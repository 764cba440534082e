"""Implements the outer rule "extrapolate", under which the ranks start each window ahead of their last average.

A mean of steps moves only as far as one rank does. Early in a run that is all that can be had, so the mean step is
stretched as by "restore". Later, samples limit progress, and momentum carries the cohort further than all its steps
together. Throughout, the step of each weight matrix is flattened, which `rank.spectrum` explains. The average itself
stays the weighted mean, and so keeps every convex constraint that the ranks keep.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from . import mass
from .guard import Guard
from .outer import Lead

# Momentum is whole after this many steps of the fastest rank.
RAMP = 1500
# On top of the optimizer's own, momentum over short windows oscillates. So it grows from none to whole between these
# two lengths of a window, in steps.
SHORT_WINDOW = 4
LONG_WINDOW = 20
# A move this many times the longest of late was made by a hook, such as a reset, and is not to be continued.
JUMP = 4.0
# An average that comes this share of a window late is neither stretched nor levelled: the ranks have moved on from it.
LATE = 1 / 3
# Short windows give a better model. So the fastest rank and the whole cohort take at most so many steps in one, unless
# averages would then cost more than they may.
MOST_STEPS = 50
MOST_COHORT_STEPS = 70
LEAST_STEPS = 25
# Flattening is given up if it takes a rank longer than so many of its own steps. Its batches are then small for the
# model's width, and it gains less than it costs. The second limit is on how long the fastest rank waits for it.
MOST_OWN_STEPS = 5
MOST_FAST_STEPS = 10
# A fine-tune whose steps never carry a rank this share of the model's norm from the others loses by flattening.
# The share is 0.0006 in a fine-tune of distilgpt2, and 0.01 or more in training from scratch.
LEAST_SCATTER = 0.002
_MEMORY = 0.8


@dataclass(frozen=True)
class Strength:
    """Holds the measured constants of extrapolation. The quality benchmark tries other values beside them.

    The cohort's gain is the steps of all ranks, divided by the weighted mean of a rank's steps. Momentum makes the
    cohort go as far as one rank, times that gain to this `power`. Beyond `most_momentum`, momentum grows only as far as
    the power 1 needs. A matrix's step moves the share `flatten` of the way to the flattened one.
    """

    power: float = 2.0
    most_momentum: float = 0.62
    flatten: float = 0.75


class Extrapolation:
    """Works out how far ahead of the average the next window starts. A resume rebuilds it, so it is not saved."""

    def __init__(self, gamma: float, strength: Strength | None = None) -> None:
        self.guard = Guard()
        self.flattens = True
        self.is_mostly_tables = False
        self._too_slow: deque[bool] = deque(maxlen=8)
        self._strength = strength or Strength()
        self._gamma = gamma
        self._ramp = 0.0
        self._length = 0.0
        self._timely = 1.0
        self._has_wide_steps = False
        self._steps: dict[int, float] = {}
        self._moves: deque[float] = deque(maxlen=8)

    @property
    def _blend(self) -> float:
        """The mix of the two ways to go further: at 0 the step is only stretched, and at 1 there is only momentum."""
        return self._ramp * min(1.0, max(0.0, (self._length - SHORT_WINDOW) / (LONG_WINDOW - SHORT_WINDOW)))

    @property
    def gamma(self) -> float:
        """The exponent that turns a rank's steps into its mass. It falls to half as momentum takes over.

        A rank's step is already as long as its work, so with momentum the weights level out.
        """
        return self._gamma * (1 - self._timely * self._blend / 2)

    @property
    def wanted_steps(self) -> tuple[float, float]:
        """The least and the most steps that a window should give the fastest rank."""
        return LEAST_STEPS * self._ramp, most_steps(self._steps.values())

    def observe_cost(self, seconds: Mapping[int, float], step_seconds: Mapping[int, float]) -> None:
        """Note how long each rank took to flatten and takes for a step, and give flattening up if it is too slow.

        The first time alone is no measure, since kernels are loaded in it.
        """
        own_steps = max(seconds[member] / step for member, step in step_seconds.items())
        fast_steps = max(seconds.values()) / min(step_seconds.values())
        self._too_slow.append(own_steps > MOST_OWN_STEPS or fast_steps > MOST_FAST_STEPS)
        if len(self._too_slow) > 1 and all(self._too_slow):
            self.flattens = False

    def lead(
        self,
        steps: Mapping[int, int],
        masses: Mapping[int, float],
        ranks: Mapping[int, mass.Products],
        mean: mass.MeanProducts,
        ranges: Iterable[Sequence[float]],
        *,
        done: int,
        loss: float | None,
        strayed: bool,
        late: float = 0.0,
    ) -> Lead:
        """Learn from a window in which the ranks took these `steps` and had these `masses`, and return the next lead.

        With them, the cohort has taken `done` steps in all. If `strayed`, a rank did not begin at the cohort's start.
        The ranks step on for the share `late` of a window before they get its average.
        """
        bounds = tuple(map(min, zip(*ranges, strict=True)))
        move = mean.mm / max(steps.values())
        jumped = len(self._moves) > 1 and move > JUMP**2 * max(self._moves)
        self._moves.append(move)
        timely = max(0.0, 1 - late / LATE)
        stretch = mass.restoring_scale(ranks, mean) ** ((1 - self._blend) * timely) - 1
        if not (strayed or jumped):
            scatter = _scatter(steps, masses, ranks, mean)
            self._has_wide_steps |= scatter > LEAST_SCATTER
            self.guard.observe(scatter, loss)
        self._follow(steps, done)
        self._timely = timely
        if strayed or jumped:
            return Lead(0.0, 0.0, 0.0, bounds)
        weights = {member: mass.mass_of(count, self.gamma) for member, count in self._steps.items()}
        mean_steps = sum(weights[member] * count for member, count in self._steps.items()) / sum(weights.values())
        gain = sum(self._steps.values()) / mean_steps
        strength = self._strength
        power = 1.0 if self.is_mostly_tables else strength.power  # Embeddings lose by more momentum.
        momentum = self._blend * min(max(0.0, 1 - gain**-power), max(strength.most_momentum, 1 - 1 / gain))
        flatten = 0.0
        if self.flattens and self._has_wide_steps:
            flatten = strength.flatten * min(1.0, (self._length - 1) / (SHORT_WINDOW - 1))
        trust = 1 - self.guard.backed_off
        return Lead(stretch, momentum * trust, max(0.0, flatten) * trust, bounds)

    def _follow(self, steps: Mapping[int, int], done: int) -> None:
        """Update the step counts, the window's length and the ramp of the momentum.

        The counts are smoothed, so that a sliver of a window before a stop does not erase the momentum.
        """
        self._steps = {member: _MEMORY * self._steps.get(member, 0.0) + count for member, count in steps.items()}
        self._length = max(max(steps.values()), _MEMORY * self._length)
        self._ramp = min(1.0, done * max(self._steps.values()) / sum(self._steps.values()) / RAMP)


def most_steps(speeds: Collection[float]) -> float:
    """The most steps that a window should give the fastest rank, in a cohort whose ranks have these speeds."""
    share = max(speeds) / sum(speeds) if any(speeds) else 1.0
    return min(MOST_STEPS, max(LEAST_STEPS, MOST_COHORT_STEPS * share))


def _scatter(
    steps: Mapping[int, int], masses: Mapping[int, float], ranks: Mapping[int, mass.Products], mean: mass.MeanProducts
) -> float:
    """The heaviest rank's divergence per step, taking every rank's steps for a random walk."""
    weights = mass.weigh(masses)
    first = max(weights, key=masses.__getitem__)
    walked = sum(steps[member] * (each.parameters - (member == first)) ** 2 for member, each in weights.items())
    return mass.divergences([ranks.get(first)], mean)[0] / math.sqrt(walked) if walked else 0.0
