"""El Che pacing: how many steps each rank gets in the next window."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .options import Pacing
from .speed import Speed, Timing, cost_samples
from .tuner import Tuner

MAX_RATIO = 64
DEADLINE = 1.2
# A rank left idle for this many of its own steps gets one, in case it has become faster.
PROBE_AFTER = 20
# A tuned window may stretch this much to reach a stop, so that no sliver is left before it.
STRETCH = 1.3


@dataclass(frozen=True, slots=True)
class Shares:
    """`seconds` is when ranks stop, done or not; 0 means never."""

    steps: dict[int, int]
    seconds: float
    full: bool


def finish_together(total: int, costs: Mapping[int, float], least: Mapping[int, int]) -> dict[int, int]:
    """Split `total` steps so that the last rank is done as early as can be, each getting at least `least`."""
    steps = {member: least.get(member, 0) for member in costs}
    spare = total - sum(steps.values())
    if spare <= 0:
        return steps
    horizon = spare / sum(1 / cost for cost in costs.values())
    steps = {member: max(steps[member], int(horizon / cost)) for member, cost in costs.items()}
    queue = [((steps[member] + 1) * cost, order, member) for order, (member, cost) in enumerate(costs.items())]
    heapq.heapify(queue)
    for _ in range(total - sum(steps.values())):
        end, order, member = queue[0]
        steps[member] += 1
        heapq.heapreplace(queue, (end + costs[member], order, member))
    return steps


class Cadence:
    def __init__(self, pacing: Pacing, members: Sequence[int], window: int = 0, costs: Sequence[float] = ()) -> None:
        self._pacing = pacing
        self.tuner = Tuner(pacing, window)
        known = costs if len(costs) == len(members) else [0.0] * len(members)
        self._speeds = {member: Speed(cost) for member, cost in zip(members, known, strict=True)}
        self._ratios = dict(zip(members, pacing.ratios or (), strict=False))
        self._carry: dict[int, float] = {}
        self._idle: dict[int, float] = {}
        self._last_total = 0
        self._stalled = 0.0
        self._reduce_seconds = self._anchor = 0.0

    def cost(self, member: int) -> float:
        return self._speeds[member].cost if member in self._speeds else 0.0

    def plan(self, members: Sequence[int], remaining: float, firm: Mapping[int, int], *, everyone: bool) -> Shares:
        """Share out the next window, of at most `remaining` steps.

        `firm` are look-ahead steps that a rank may have taken already. With `everyone`, no rank is idle in the
        window that uses up `remaining`.
        """
        costs = self._planning_costs(members)
        unmeasured = {m for m in members if not self._ratios and not self.cost(m)}
        steps = self._by_speed(costs, unmeasured, max((firm.get(m, 0) * costs[m] for m in members), default=0.0))
        for member in members:
            steps[member] = max(steps[member], firm.get(member, 0))
        total = self._last_total = sum(steps.values())
        stretch = 1.0 if self._pacing.window or unmeasured else STRETCH
        reserve = len(members) if everyone else 0
        if remaining <= total * stretch or remaining - total < reserve:
            least = self._least(members, int(remaining), firm, everyone)
            steps = finish_together(int(remaining), costs, least)
        if self._pacing.max_batch_diff is not None:
            most = max(1, min(steps.values()) + self._pacing.max_batch_diff)
            steps = {member: max(min(count, most), firm.get(member, 0)) for member, count in steps.items()}
        timed = not self._ratios and not unmeasured and len(members) > 1
        expected = max(count * costs[member] for member, count in steps.items())
        return Shares(steps, DEADLINE * expected if timed else 0.0, sum(steps.values()) >= total)

    def look_ahead(self, member: int, steps: int) -> int:
        """Steps that a rank may take while its snapshot is being averaged."""
        if self._pacing.max_overshoot is not None:
            return self._pacing.max_overshoot
        cost = self.cost(member)
        # Enough for the slowest rank to finish a step, and for a slow reduce.
        return min(steps, math.ceil((self._anchor + 2 * self._reduce_seconds) / cost)) if cost else 0

    def observe(
        self,
        steps: Mapping[int, int],
        timings: Mapping[int, Timing],
        *,
        seconds: float,
        reduce_seconds: float,
        divergence: float,
        full: bool,
        overlapped: bool,
    ) -> None:
        """Learn from a window that took `seconds`. It is `overlapped` if ranks went on during its reduce."""
        samples = cost_samples(steps, timings)
        for member, sample in samples.items():
            self._speeds.setdefault(member, Speed()).observe(sample)
        self._idle = {m: self._idle.get(m, 0.0) + seconds for m in steps if m not in samples}
        self._reduce_seconds = max(reduce_seconds, (self._reduce_seconds + reduce_seconds) / 2)
        if not samples:
            return
        costs = {member: self.cost(member) for member in samples}
        anchor = self._anchor = max(costs.values())
        rate = sum(1 / cost for cost in costs.values())
        longest = max(timings[member].busy for member in samples)
        fill = slack = stalled = 0.0
        for member, cost in costs.items():
            timing, share = timings[member], 1 / cost / rate
            fill += share * max(0.0, timing.first - cost)
            slack += share * (longest - timing.busy)
            stalled += share * (timing.blocked + timing.copy)
        # Whole steps cannot end together. A longer window cures up to a step of that slack, and no more.
        overhead = fill + (stalled if overlapped else max(0.0, seconds - longest) + min(slack, anchor / 2))
        if overlapped:  # Its waits come in bursts, which the tuner's median would not see.
            overhead = self._stalled = 0.8 * self._stalled + 0.2 * overhead
        self.tuner.observe(overhead, anchor, divergence, full=full, alone=len(steps) == 1)

    def _planning_costs(self, members: Sequence[int]) -> dict[int, float]:
        if self._ratios:
            usual = sum(self._ratios.values()) / len(self._ratios)
            return {member: 1 / self._ratios.get(member, usual) for member in members}
        costs = {member: self.cost(member) for member in members}
        slowest = max(costs.values()) or 1.0
        return {member: cost or slowest for member, cost in costs.items()}

    def _by_speed(self, costs: Mapping[int, float], unmeasured: set[int], firm_seconds: float) -> dict[int, int]:
        if len(costs) == 1:
            return dict.fromkeys(costs, self.tuner.alone)
        anchor = max(costs.values())
        # Steps that one rank may have taken ahead set the window's length for all.
        window = max(self.tuner.window, 0.0 if self._ratios else firm_seconds / anchor)
        wanted = {member: window * min(anchor / cost, MAX_RATIO) for member, cost in costs.items()}
        tuned = self._pacing.window is None and not self._ratios
        if tuned and unmeasured:  # A long window on a guess would leave a new rank idle, or hold up the others.
            wanted = {member: share * self._pacing.min_window / window for member, share in wanted.items()}
        elif tuned and self._last_total:
            shrink = min(1.0, 2 * self._last_total / sum(wanted.values()))
            wanted = {member: share * shrink for member, share in wanted.items()}
        steps = {}
        for member, share in wanted.items():
            owed = share + self._carry.get(member, 0.0)
            steps[member] = max(self._pacing.min_window, round(owed))
            self._carry[member] = max(-0.5, owed - steps[member])
        return steps

    def _least(self, members: Sequence[int], total: int, firm: Mapping[int, int], everyone: bool) -> dict[int, int]:
        least = {member: firm.get(member, 0) for member in members}
        spare = total - sum(least.values())
        for member in members:
            speed = self._speeds.get(member, Speed())
            doubtful = speed.seen < 2 or self._idle.get(member, 0.0) > PROBE_AFTER * speed.cost
            if spare and (everyone or (doubtful and not self._ratios and not least[member])):
                least[member] += 1
                spare -= 1
        return least
