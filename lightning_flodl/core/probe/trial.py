"""Reads step times and overheads from the windows of a probe, and decides how long it must go on for that."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from ..report import WindowReport
from .findings import Overheads

# Each rank is timed for this many seconds of steps, unless that takes longer than the most.
SECONDS = 6.0
MOST_SECONDS = 20.0
# A rank's first steps may compile, or start workers.
WARM_UP = 3
LEAST_STEP = 1e-6


@dataclass
class Timed:
    """Adds up some of a rank's `steps` and their `seconds`, of which it has `waited` some in collective calls."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0


def step_seconds(ranks: Mapping[int, Timed]) -> dict[int, float]:
    """Return each rank's seconds per step, without the time in which it waited for slower ranks.

    A collective call makes all ranks look alike. Its own cost is what the rank that came last has waited.
    """
    waits = {member: each.waited / each.steps for member, each in ranks.items() if each.steps}
    cost = min(waits.values(), default=0.0)
    return {m: max(LEAST_STEP, ranks[m].seconds / ranks[m].steps - wait + cost) for m, wait in waits.items()}


class Trial:
    """Collects the window reports of a probe on one member, and says when enough steps have been timed.

    A rank's first step may take any time, so the time limit starts anew after each rank's first step.
    """

    def __init__(self, member: int) -> None:
        self._member = member
        self._deadline = math.inf
        self._latest = math.inf
        self._reports: list[WindowReport] = []
        # Each member's windows, by the steps that it had behind it: none, fewer than WARM_UP, and more.
        self._timed: dict[int, list[Timed]] = defaultdict(lambda: [Timed(), Timed(), Timed()])
        self._after_stop: set[int] = set()

    def add(self, report: WindowReport, now: float, waited: float = 0.0) -> None:
        self._reports.append(report)
        for member, steps, seconds in zip(report.members, report.steps, report.compute_seconds, strict=True):
            before = sum(each.steps for each in self._timed[member])
            timed = self._timed[member][(before > 0) + (before >= WARM_UP)]
            self._latest = now + MOST_SECONDS if steps and not before else self._latest
            timed.steps = timed.steps + steps
            timed.seconds = timed.seconds + seconds * (steps > 0)
            timed.waited += waited * (member == self._member and steps > 0)
        least = min(self._timed[member][-1].seconds for member in report.members)
        self._deadline = min(self._latest, now + SECONDS - least)

    def is_over(self, now: float, steps: int) -> bool:
        """Whether this member may stop, after so many `steps` of its own.

        A step that compiles anew must not use up the time for timing.
        """
        return now >= (self._deadline if steps > WARM_UP else self._latest)

    def stopped(self) -> None:
        """Note that the ranks have met at an epoch's end."""
        self._after_stop.add(len(self._reports))

    def timed(self) -> Timed:
        """Return this member's steps after its warm-up, or failing that the latest ones that it has."""
        return next((each for each in reversed(self._timed[self._member]) if each.steps), Timed())

    def overheads(self, *, averaged: bool) -> Overheads:
        def typical(values: Iterable[float]) -> float:
            return max(0.0, median_low(values))

        reports = self._reports
        pairs = enumerate(pairwise(self._reports), 1)
        stops = [after.time - after.seconds - before.time for at, (before, after) in pairs if at in self._after_stop]
        return Overheads(
            reduce=typical(each.reduce_seconds for each in reports),
            rest=typical(each.seconds - each.reduce_seconds - max(each.compute_seconds) for each in reports),
            stop=typical(stops) if stops else None,
            averaged=averaged,
        )
