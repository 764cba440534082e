"""Tunes the number of steps between two averages, to be as small as the cost of averaging allows."""

import math
from collections import deque
from statistics import median_low

from ..options import Pacing

# The tuner's aim at a fit's start and at its end, as shares of `overhead_target`. Short windows help the model most
# early in training and hardly at all late, so that is where the allowance is spent.
FIRST_AIM = 0.4
LAST_AIM = 0.16
# The aim where windows should be shorter than those allow. It leaves a margin, since costs vary between windows.
HIGHEST_AIM = 0.8
# While the overhead lies between these multiples of the aim, the window stays as it is, so that noise does not move it.
GROW_ABOVE = 1.2
SHRINK_BELOW = 0.75
# A rank on its own averages only to have something to recover from, so it aims at this share of `overhead_target`.
ALONE = 0.05
# A death costs a window's work, and a stop waits for the window's end. So a window lasts no longer than this, unless
# averaging needs more.
LONGEST_SECONDS = 30.0
# The window does not grow once the ranks' divergence, above this level, has risen this many times in a row.
GUARD_ABOVE = 0.05
GUARD_RISES = 3


class Tuner:
    """Grows or shrinks the window, so that averaging takes a set share of the time.

    `window` counts the steps of the slowest rank. `alone` is the window of a rank that trains on its own.
    """

    def __init__(self, pacing: Pacing, window: int = 0) -> None:
        self._pacing = pacing
        self.window = self.alone = pacing.window or self._bounded(window)
        self._divergence = math.inf
        self._rises = 0
        self._overheads: deque[float] = deque(maxlen=5)

    def _bounded(self, window: int) -> int:
        return min(max(window, self._pacing.min_window), self._pacing.max_window)

    def observe(
        self,
        overhead: float,
        anchor_cost: float,
        divergence: float,
        *,
        full: bool,
        alone: bool,
        done: float = 0.0,
        least: int = 0,
        most: float = math.inf,
        covering: int = 0,
    ) -> None:
        """Adjust the length after a window whose end cost `overhead` seconds.

        `anchor_cost` is the seconds of the slowest rank's step, and `done` the share of the fit that is over. A window
        that a stop has cut short is not `full`.

        The outer rule asks for at least `least` steps and at most `most`. To keep to `most`, averaging may take
        most of `overhead_target`. A reduce that runs beside the ranks' steps is hidden by `covering` steps.
        """
        pacing = self._pacing
        if pacing.window is not None:
            return
        self._overheads.append(overhead)
        target = pacing.overhead_target
        cost = median_low(self._overheads)
        needed = math.ceil(cost / anchor_cost * (1 / (HIGHEST_AIM * target) - 1))
        longest = max(int(LONGEST_SECONDS / anchor_cost), needed, covering)
        if alone:
            self.alone = self._bounded(min(longest, max(covering, math.ceil(cost / anchor_cost / (ALONE * target)))))
            return
        if full:
            self._rises = self._rises + 1 if divergence > max(self._divergence, GUARD_ABOVE) else 0
            self._divergence = divergence
        share = cost / (cost + self.window * anchor_cost)
        aim = target * (FIRST_AIM + done * (LAST_AIM - FIRST_AIM))
        wanted = math.ceil(cost / anchor_cost * (1 / aim - 1))
        if share > GROW_ABOVE * aim and full and self._rises < GUARD_RISES:
            self.window = min(wanted, 2 * self.window, pacing.max_window)
        elif share < SHRINK_BELOW * aim:
            self.window = max(wanted, self.window // 2, pacing.min_window)
        longest = max(int(min(longest, most)), needed, covering)
        self.window = self._bounded(min(longest, max(self.window, least, covering)))
