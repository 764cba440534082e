"""Each rank's cost per step, smoothed so that noise does not move the plan and a real change does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

HISTORY = 5
DEAD_ZONE = 0.02
JUMP = 1.25
_LEAST_COST = 1e-6


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds that a rank spent in one window. `busy` includes `first`, its first step, and `fetch`."""

    busy: float = 0.0
    first: float = 0.0
    fetch: float = 0.0
    copy: float = 0.0
    blocked: float = 0.0


class Speed:
    def __init__(self, cost: float = 0.0) -> None:
        self.cost = cost
        self.seen = 0
        self._history: list[float] = []

    def observe(self, sample: float) -> None:
        sample = max(sample, _LEAST_COST)
        self.seen += 1
        if self.seen == 1:
            # A rank's first window holds its warm-up: it is better than nothing, and no part of the history.
            self.cost = self.cost or sample
            return
        history = self._history
        history.append(sample)
        del history[:-HISTORY]
        if len(history) > 2:
            latest = history[-2:]
            if min(latest) > self.cost * JUMP or max(latest) < self.cost / JUMP:
                del history[:-1]
        ordered = sorted(history)
        middle = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
        if abs(middle - self.cost) > DEAD_ZONE * self.cost:
            self.cost = middle


def cost_samples(steps: Mapping[int, int], timings: Mapping[int, Timing]) -> dict[int, float]:
    """Delivered cost without the first step, or compute time for everyone if some rank took only that one."""
    stepped = {member: count for member, count in steps.items() if count}
    if all(count > 1 for count in stepped.values()):
        return {m: (timings[m].busy - timings[m].first) / (count - 1) for m, count in stepped.items()}
    return {m: (timings[m].busy - timings[m].fetch) / count for m, count in stepped.items()}
