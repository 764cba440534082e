"""Shares a window's steps out by speed, and then moves some so that each rank has those its script's counting needs."""

import math
from collections.abc import Collection, Mapping

from ..pacing.accumulation import in_whole_accumulations
from ..pacing.cadence import Cadence, Shares, finish_together
from ..protocol.messages import Begin, Counting
from . import marks
from .rounding import MOST_KEPT, Rounding


class BySpeed:
    """Decides each rank's steps in the windows of one segment, where faster ranks take more batches.

    `counting` has what each member last reported of how the script counts, and `rounding` each member's grain. The
    members that are `owed` must have a step in the last window.

    If a rank's needs are `even`, the ranks' data last only for equal shares. A window `may_stretch` to the stop unless
    the user has bounded it, and is `elastic` unless ranks step ahead.
    """

    def __init__(self, begins: Mapping[int, Begin], cadence: Cadence, *, may_stretch: bool, elastic: bool) -> None:
        begin = next(iter(begins.values()))
        self.counting: dict[int, Counting] = {member: each.needs.counting for member, each in begins.items()}
        self.owed = {member for member, each in begins.items() if each.needs.last_step}
        self.rounding = Rounding(begin.ticks)
        self._ticks = begin.ticks
        self._ends_epoch = begin.needs.ends_epoch
        self._is_even = any(each.needs.even for each in begins.values())
        self._cadence = cadence
        self._may_stretch = may_stretch
        self._is_elastic = elastic and not self._is_even

    def share(
        self, working: list[int], finished: Collection[int], ahead: Mapping[int, int], done: int, remaining: float
    ) -> Shares:
        """Share out the next window, with `done` steps in the ledger and so many `remaining` before the stop.

        A rank that has `finished` has run what it took for its last batch.
        """
        self.rounding.choose_grains(self._cadence.expected_costs(working))
        working = [member for member in working if member not in finished] or working
        kept = {member: ahead.get(member, 0) for member in working}
        waiting = {member: self.counting[member].marks for member in working if self.counting[member].marks}
        reach = min(remaining, max(len(working), marks.horizon(waiting.values()) * self._ticks.nominal - done))
        owed = self.owed if self._all_step_last else None
        shares, seconds = self._cadence.plan(working, reach, ahead, owed, elastic=self._is_elastic)
        if self._accumulation > 1 and not any(kept.values()):
            return self._in_accumulations(shares, remaining), 0.0
        if reach == remaining and self._must_be_last(shares, remaining):
            shares = self._cadence.plan_rest(working, int(remaining), kept, self.owed)
            seconds = 0.0
        by_speed = shares
        if waiting and self._is_even:
            shares = finish_together(sum(shares.values()), dict.fromkeys(working, 1.0), kept)
        with_rounds = self._with_round_steps(working, waiting) if sum(shares.values()) >= remaining else {}
        # The marks that hooks are known to wait for have the last word.
        if with_rounds:
            shares = marks.honour(shares, with_rounds, kept, self._ticks, done, remaining, owed=self.owed)
        if waiting:
            last_steppers = working if self._all_step_last else ()
            shares = marks.honour(shares, waiting, kept, self._ticks, done, remaining, owed=last_steppers)
        must_be_whole = (waiting or with_rounds or self._all_step_last) and sum(shares.values()) >= remaining
        return shares, 0.0 if must_be_whole or shares != by_speed else seconds

    def allows_steps_ahead(self, done: int) -> bool:
        """Whether ranks may step on while their snapshots are averaged.

        Such steps could leave a rank no tick between its marks, use up its stream, or cut an accumulation.
        """
        tick = done // self._ticks.nominal
        waiting = [each.marks for each in self.counting.values() if each.marks]
        is_crowded = any(marks.crowded(each, tick) for each in waiting)
        return not (is_crowded or (waiting and self._is_even) or self._accumulation > 1)

    def steps_to_keep(self, member: int) -> int:
        """The steps to keep for a member in the last window.

        That is one for each of its marks, and at least a few for the round steps and the stop.
        """
        return max(MOST_KEPT, len(self.counting[member].marks))

    @property
    def _all_step_last(self) -> bool:
        return bool(self.owed) or self._ends_epoch

    @property
    def _accumulation(self) -> int:
        return max(each.accumulation for each in self.counting.values())

    def _in_accumulations(self, shares: Mapping[int, int], remaining: float) -> dict[int, int]:
        costs = self._cadence.expected_costs(list(shares))
        begun = {member: self.counting[member].begun for member in shares}
        leftover = int(self._ticks.stop % self._accumulation) if self._ticks.stop < math.inf else 0
        return in_whole_accumulations(shares, costs, begun, self._accumulation, remaining, leftover)

    def _must_be_last(self, shares: Mapping[int, int], remaining: float) -> bool:
        after = remaining - sum(shares.values())
        if not self._may_stretch or after <= 0:
            return False
        shown = {member: self.counting[member].shown for member in shares}
        return self.rounding.must_be_last(self._cadence.expected_costs(list(shares)), shown, after)

    def _with_round_steps(
        self, working: list[int], waiting: Mapping[int, tuple[int, ...]]
    ) -> dict[int, tuple[int, ...]]:
        """Merge each member's marks with the round steps that it has yet to show. Empty if no rank has one left."""
        rounds = {member: self.rounding.before_stop(member, self.counting[member].shown) for member in working}
        merged = {member: tuple(sorted({*waiting.get(member, ()), *own})) for member, own in rounds.items()}
        return merged if any(rounds.values()) else {}
