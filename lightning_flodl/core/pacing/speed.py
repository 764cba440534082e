"""Estimates each rank's seconds per step, smoothed so that noise does not move the plan and a real change does."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

HISTORY = 5
DEAD_ZONE = 0.02
JUMP = 1.25
_LEAST_COST = 1e-6


@dataclass(slots=True)
class Timing:
    """Records the seconds that a rank spent on each kind of work in one window.

    `busy` is the time in steps. It includes `first`, which is the first step, and also `fetch` and `collectives`.
    """

    busy: float = 0.0
    first: float = 0.0
    fetch: float = 0.0
    copy: float = 0.0
    blocked: float = 0.0
    collectives: float = 0.0


class Speed:
    """Estimates one rank's `cost`, the seconds for a step or a sample, by the median of its latest windows."""

    def __init__(self, cost: float = 0.0) -> None:
        self.cost = cost
        self.seen = 0
        self._history: deque[float] = deque(maxlen=HISTORY)

    def observe(self, sample: float) -> None:
        if sample < _LEAST_COST:
            sample = _LEAST_COST
        self.seen += 1
        cost = self.cost
        history = self._history
        if self.seen == 1:
            # A rank's first window holds its warm-up: it is better than nothing, and no part of the history.
            self.cost = cost or sample
            return
        if len(history) > 1:
            last = history[-1]
            low = cost / JUMP
            high = cost * JUMP
            if (sample > high and last > high) or (sample < low and last < low):
                history.clear()
        history.append(sample)
        ordered = sorted(history)
        half = len(ordered) // 2
        middle = (ordered[half] + ordered[~half]) / 2
        if abs(middle - cost) > DEAD_ZONE * cost:
            self.cost = middle


def cost_samples(steps: Mapping[int, int], timings: Mapping[int, Timing]) -> dict[int, float]:
    """Measure the seconds per step of each rank that stepped, with data loading and without its first step.

    If some rank took only one step, all are measured over all their steps instead, and without data loading.
    """
    stepped = {member: count for member, count in steps.items() if count}
    if 1 not in stepped.values():
        return {m: (timings[m].busy - timings[m].first) / (count - 1) for m, count in stepped.items()}
    return {m: (timings[m].busy - timings[m].fetch) / count for m, count in stepped.items()}
