"""Decides how many steps each rank gets in the next window, so that all finish together. This is El Che's pacing."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean, median_low

from ..options import Pacing
from .speed import Speed, Timing, cost_samples
from .tuner import Tuner

MAX_RATIO = 64
# Speeds drift by a few percent from window to window. So ranks get this many times the steps that they are expected to
# take, and stop by the clock. Where the steps are fixed, only a rank that is late by DEADLINE stops early.
SPARE = 1.1
DEADLINE = 1.2
# A rank left idle for this many of its own steps gets one, in case it has become faster.
PROBE_AFTER = 20
# A tuned window may stretch this much to reach a stop, so that no sliver is left before it.
STRETCH = 1.3
# Of a reduce that ranks do not wait for, this much is taken to cost them the processor all the same.
SIDECAR_SECONDS = 0.004
# Such a reduce is hidden by a window that is this many times as long.
COVER = 2.0
# Flattening improves the model, and a longer window would undo that. So only this share of its time counts as overhead.
FLATTENING_WEIGHT = 0.3
ANY_LENGTH = (0.0, math.inf)
# Each member's steps, and the seconds after which ranks stop, done or not; 0 means never.
Shares = tuple[dict[int, int], float]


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
    """Learns each rank's speed from past windows, and shares out the steps of the next one by those speeds."""

    def __init__(self, pacing: Pacing, members: Sequence[int], window: int = 0, costs: Sequence[float] = ()) -> None:
        self._pacing = pacing
        self.tuner = Tuner(pacing, window)
        known = costs if len(costs) == len(members) else [0.0] * len(members)
        self._speeds = defaultdict(Speed, zip(members, map(Speed, known), strict=True))
        # The ranks that a run begins with are its members from 0 on, and keep their shares when one of them is gone.
        self._ratios = dict(enumerate(pacing.ratios or ()))
        self._carry: dict[int, float] = {}
        self._idle: dict[int, float] = {}
        self._last_total = 0
        self._covering = 0
        self._reduces: deque[float] = deque(maxlen=3)
        self._slacks: deque[float] = deque(maxlen=20)
        self._full = False
        self._alone = False
        self._stalled = 0.0
        self._reduce_seconds = 0.0
        self._anchor = 0.0

    def costs(self, members: Iterable[int]) -> dict[int, float]:
        """Seconds per step; 0 for a member that has not been measured."""
        speeds = self._speeds
        return {member: speeds[member].cost for member in members}

    def expected_costs(self, members: Sequence[int]) -> dict[int, float]:
        """Each member's cost per step, in any unit, with a guess for one that has not been measured."""
        return self._planning_costs(members)[0]

    def plan(
        self,
        members: Sequence[int],
        remaining: float,
        ahead: Mapping[int, int],
        owed: Collection[int] | None,
        *,
        elastic: bool = False,
    ) -> Shares:
        """Share out the next window, of at most `remaining` steps.

        `ahead` are the steps that a rank may have taken already. The members in `owed` get a step in the last window,
        which uses up `remaining`. Unless `owed` is None, others may come to be owed one before then, so enough steps
        are kept back for that window. An `elastic` window is as long as the slowest rank's steps, and the others take
        as many as fit.
        """
        (costs, unmeasured) = self._planning_costs(members)
        self._alone = len(members) == 1
        ahead = {member: count for member, count in ahead.items() if member in costs}
        steps = self._by_speed(costs, unmeasured, max((count * costs[m] for m, count in ahead.items()), default=0.0))
        for member, count in ahead.items():
            steps[member] = max(steps[member], count)
        total = self._last_total = sum(steps.values())
        tuned = not self._pacing.window and not unmeasured
        stretch = STRETCH if tuned else 1.0
        # A last window in which the slowest rank must step is as long as that step, so the others need work for it.
        reserve = 0 if owed is None else sum([min(max(costs.values()) / cost, MAX_RATIO) for cost in costs.values()])
        if remaining <= total * stretch or remaining - total < reserve:
            steps = self.plan_rest(members, int(remaining), ahead, owed or ())
        if self._pacing.max_batch_diff is not None:
            most = max(1, min(steps.values()) + self._pacing.max_batch_diff)
            steps = {member: max(min(count, most), ahead.get(member, 0)) for member, count in steps.items()}
        timed = not self._ratios and not unmeasured and len(members) > 1
        expected = max([count * costs[member] for member, count in steps.items()])
        self._full = sum(steps.values()) >= total
        if timed and elastic and tuned and self._pacing.max_batch_diff is None:
            fewest = steps[max(costs, key=costs.__getitem__)]
            seconds = fewest * min(max(costs.values()), MAX_RATIO * min(costs.values()))
            fitting = {member: max(fewest, seconds / cost) for member, cost in costs.items()}
            spared = {member: round(SPARE * count) for member, count in fitting.items()}
            if max(sum(spared.values()), sum(steps.values())) + reserve < remaining:
                self._last_total = round(sum(fitting.values()))
                return spared, seconds
        return steps, DEADLINE * expected if timed else 0.0

    @property
    def window(self) -> int:
        """The slowest rank's steps in a window, as the tuner has them for the present number of ranks."""
        return self.tuner.alone if self._alone else self.tuner.window

    def plan_rest(
        self, members: Sequence[int], remaining: int, ahead: Mapping[int, int], owed: Collection[int]
    ) -> dict[int, int]:
        """Share out all the steps that remain, in one window."""
        least = self._least(members, remaining, ahead, owed)
        return finish_together(remaining, self.expected_costs(members), least)

    def equal_steps(self, ranks: int, remaining: float) -> int:
        """The length of the next window, if all ranks take the same steps, of which so many remain."""
        self._alone = ranks == 1
        window = self.window
        if self._pacing.window is None and not self._alone and self._last_total:
            window = min(window, max(self._covering, self._pacing.min_window, 2 * self._last_total // ranks))
        self._last_total = window * ranks
        self._full = remaining >= window
        stretch = STRETCH if self._pacing.window is None else 1.0
        return int(remaining) if remaining <= window * stretch else window

    def look_ahead(self, member: int, steps: int) -> int:
        """Steps that a rank may take while its snapshot is being averaged."""
        if self._pacing.max_overshoot is not None:
            return self._pacing.max_overshoot
        cost = self._speeds[member].cost
        # Enough for the slowest rank to finish a step, and for a slow reduce, but not to lengthen the next window.
        window = self.window
        seconds = self._anchor + min(2 * self._reduce_seconds, (window - 1) * self._anchor)
        return min(steps, math.ceil(seconds / cost)) if cost else 0

    def observe(
        self,
        steps: Mapping[int, int],
        timings: Mapping[int, Timing],
        *,
        seconds: float,
        reduce_seconds: float,
        divergence: float,
        overlapped: bool,
        done: float,
        wanted: tuple[float, float] = ANY_LENGTH,
        is_equal: bool = False,
        flattening: float = 0.0,
    ) -> None:
        """Learn from a window that took `seconds`, and after which the share `done` of the fit is over.

        It is `overlapped` if ranks went on during its reduce. `wanted` has the least and the most steps that the outer
        rule wants of the fastest rank. With `is_equal`, that rank takes no more steps than the others. The ranks
        have spent up to `flattening` seconds of the window on the outer step.
        """
        samples = cost_samples(steps, timings)
        full = self._full
        self._full = False
        for member, sample in samples.items():
            self._speeds[member].observe(sample)
        self._idle = {m: self._idle.get(m, 0.0) + seconds for m in steps if m not in samples}
        self._reduce_seconds = max(reduce_seconds, (self._reduce_seconds + reduce_seconds) / 2)
        if not samples:
            return
        costs = self.costs(samples)
        anchor = self._anchor = max(costs.values())
        longest = max([timings[member].busy for member in samples])
        # `fill`, `slack` and `stalled` first count the steps that the cohort lost to each cause. Divided by its `rate`,
        # they become the seconds that the cohort needs for those steps.
        rate = 0.0
        fill = 0.0
        slack = 0.0
        stalled = 0.0
        for member, cost in costs.items():
            timing = timings[member]
            rate += 1 / cost
            fill += timing.first / cost - 1 if timing.first > cost else 0.0
            slack += (longest - timing.busy) / cost
            stalled += (timing.blocked + timing.copy) / cost
        fill = fill / rate
        slack = slack / rate
        stalled = stalled / rate
        # Whole steps cannot end together. A longer window cures up to a step of that slack, and no more.
        # One length may happen to leave none, so the tuner is given the mean over the last windows.
        self._slacks.append(min(slack, anchor / 2))
        paused = max(0.0, (stalled if overlapped else seconds - longest) - (1 - FLATTENING_WEIGHT) * flattening)
        overhead = fill + paused + (0.0 if overlapped else fmean(self._slacks))
        if overlapped:  # Waits for such a reduce come in bursts, which the tuner's median would not see.
            if len(self._reduces) == self._reduces.maxlen:  # The first windows wait because nothing is known yet.
                self._stalled = 0.8 * self._stalled + 0.2 * overhead
            overhead = self._stalled + min(reduce_seconds, SIDECAR_SECONDS)
        slowest_speed = 1.0 if is_equal else min(costs.values()) / anchor
        least = math.ceil(wanted[0] * slowest_speed)
        most = max(least, wanted[1] * slowest_speed)
        if overlapped:  # A window that is shorter than its reduce ends no sooner for that.
            self._reduces.append(reduce_seconds)
            self._covering = int(COVER * median_low(self._reduces) / anchor)
        alone = self._alone or len(steps) == 1  # The others may have no data left.
        covering = self._covering if overlapped else 0
        self.tuner.observe(
            overhead, anchor, divergence, full=full, alone=alone, done=done, least=least, most=most, covering=covering
        )

    def _planning_costs(self, members: Sequence[int]) -> tuple[dict[int, float], bool]:
        """The costs, and whether any is a guess."""
        if self._ratios:
            usual = sum(self._ratios.values()) / len(self._ratios)
            return {member: 1 / self._ratios.get(member, usual) for member in members}, False
        costs = self.costs(members)
        if all(costs.values()):
            return costs, False
        slowest = max(costs.values()) or 1.0
        return {member: cost or slowest for member, cost in costs.items()}, True

    def _by_speed(self, costs: Mapping[int, float], unmeasured: bool, ahead_seconds: float) -> dict[int, int]:
        if len(costs) == 1:
            return dict.fromkeys(costs, self.tuner.alone)
        anchor = max(costs.values())
        # Steps that one rank may have taken ahead set the window's length for all.
        window = max(self.tuner.window, 0.0 if self._ratios else ahead_seconds / anchor)
        ratios = [anchor / cost if anchor < MAX_RATIO * cost else MAX_RATIO for cost in costs.values()]
        tuned = self._pacing.window is None and not self._ratios
        least = self._pacing.min_window
        if tuned and unmeasured:  # A long window on a guess would leave a new rank idle, or hold up the others.
            window = least
        elif tuned and self._last_total:
            window = min(window, max(self._covering, 2 * self._last_total / sum(ratios)))
        steps = {}
        carry = self._carry
        for member, ratio in zip(costs, ratios, strict=True):
            owed = window * ratio + carry.get(member, 0.0)
            count = round(owed)
            if count < least:
                count = least
                owed = max(owed, least - 0.5)
            steps[member] = count
            carry[member] = owed - count
        return steps

    def _least(
        self, members: Sequence[int], total: int, ahead: Mapping[int, int], owed: Collection[int]
    ) -> dict[int, int]:
        least = {member: ahead.get(member, 0) for member in members}
        spare = total - sum(least.values())
        for member in members:
            speed = self._speeds[member]
            doubtful = speed.seen < 2 or self._idle.get(member, 0.0) > PROBE_AFTER * speed.cost
            if spare and (member in owed or (doubtful and not self._ratios and not least[member])):
                least[member] += 1
                spare -= 1
        return least
