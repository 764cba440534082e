"""Plans the segments of `deal="equal"` and `"samples"`, in which every rank takes every step and counts as under DDP.

Each rank has a tick of its own. A pause may find the ranks at different ones, and those that are behind then catch up
in one more window. So a segment ends with all ranks at one tick.
"""

from collections.abc import Mapping
from dataclasses import replace

from ..averaging import mass
from ..pacing import spans
from ..pacing.cadence import Shares
from ..pacing.ledger import Ledger
from ..pacing.slices import SliceLedger
from ..protocol.messages import Plan, Terms
from ..report import WindowReport
from .rounds import Round
from .segment import Segment


class InStep(Segment):
    """Plans a segment in which each rank steps on the batches that DDP would give it.

    If a rank is lost, the others are dealt batches by speed, and the segment ends as soon as it can.
    """

    @property
    def is_in_step(self) -> bool:
        return bool(self.own_ticks)

    def drop(self, member: int) -> None:
        self.own_ticks = {}
        super().drop(member)

    def _last_tick(self, working: list[int]) -> float:
        """Streams of unequal lengths go on beyond the clock's end."""
        stop = self.begin.ticks.stop
        lacking = super()._remaining(working)
        if self.begin.needs.ends_epoch and working and all(self.own_ticks[member] >= stop for member in working):
            return max(self.own_ticks[member] for member in working) + -(-lacking // len(working))
        return stop

    def _remaining(self, working: list[int]) -> float:
        if not self.is_in_step:
            return super()._remaining(working)
        last = self._last_tick(working)
        steps = sum(max(0, last - self.own_ticks[member]) for member in working)
        return min(steps, self.ledger.total - self.ledger.done) if isinstance(self.ledger, Ledger) else steps

    def _is_closing(self) -> bool:
        """A window that closes at once takes in the steps that ranks have taken ahead."""
        return super()._is_closing() and (not self.is_in_step or any(self._ahead.values()))

    def _is_catching_up(self, closing: bool) -> bool:
        return self.is_in_step and self._pausing and not closing

    def _share_window(self, working: list[int], remaining: float) -> Shares:
        if not self.is_in_step or not working:
            return super()._share_window(working, remaining)
        own = self.own_ticks
        last = self._last_tick(working)
        front = max(own.values())
        target = max(tick + self._ahead.get(member, 0) for member, tick in own.items())
        if self.begin.needs.lockstep:
            target = min(own[member] for member in working) + 1
        elif not self._pausing or self._is_past_stop():
            target = max(target, front + self._cadence.equal_steps(len(working), max(0, last - front)))
        shares = {member: int(max(0, min(target, last) - own[member])) for member in working}
        # A list without DDP's padding has no last step for some ranks.
        for member in reversed(working):
            excess = max(0, sum(shares.values()) - remaining)
            shares[member] -= int(min(excess, shares[member] - self._ahead.get(member, 0)))
        return shares, 0.0

    def _look_ahead(self, shares: dict[int, int], spare: float) -> dict[int, int]:
        """The last tick stays back, so that the window before a stop is never an empty one."""
        ahead = super()._look_ahead(shares, spare)
        if not self.is_in_step:
            return ahead
        before_stop = self.begin.ticks.stop - 1
        return {m: int(max(0, min(count, before_stop - self.own_ticks[m] - shares[m]))) for m, count in ahead.items()}

    def _deal(self, needs: Mapping[int, int]) -> None:
        if self.is_in_step and isinstance(self.ledger, Ledger):
            self.ledger.deal_by_column(needs, self._prefetch)
        else:
            super()._deal(needs)

    def _plan_for(self, member: int, terms: Terms) -> Plan:
        return replace(super()._plan_for(member, terms), own_tick=self.own_ticks.get(member))

    def _commit(self, steps: Mapping[int, int]) -> None:
        super()._commit(steps)
        for member in self.own_ticks:
            self.own_ticks[member] += steps[member]

    def _working_ticks(self) -> list[int]:
        """A rank that has run out of data keeps no other waiting."""
        working = [tick for member, tick in self.own_ticks.items() if member not in self.exhausted]
        return working or [max(self.own_ticks.values())]

    def _has_reached_stop(self) -> bool:
        if not self.is_in_step or self.begin.needs.ends_epoch:
            return super()._has_reached_stop()
        is_used_up = self.ledger.total is not None and self.ledger.done >= self.ledger.total
        return is_used_up or min(self._working_ticks()) >= self.begin.ticks.stop

    def _common_tick(self) -> int:
        if not self.is_in_step:
            return super()._common_tick()
        if self._skipping:  # The rest of the epoch is left out, so no rank will catch up.
            return int(min(max(self.own_ticks.values()), self.begin.ticks.stop))
        return int(min(*self._working_ticks(), self.begin.ticks.stop - 1))

    def _may_end(self) -> bool:
        is_level = not self.is_in_step or min(self._working_ticks()) == max(self.own_ticks.values())
        return super()._may_end() and (is_level or self._skipping)


class Sliced(InStep):
    """Plans a segment in which each rank steps on a slice of DDP's global batch.

    So the ranks stay in step, whoever comes or goes.
    """

    ledger: SliceLedger

    def drop(self, member: int) -> None:
        Segment.drop(self, member)
        del self.own_ticks[member]

    def stepped_on(self, member: int) -> tuple[int, ...]:
        """The numbers of the samples in the member's reported steps, since other slices will hold them next time."""
        samples = self.ledger.samples(member, self.reports[member].window_end.steps)
        return tuple(number for span in samples for number in range(*span))

    def _last_tick(self, working: list[int]) -> float:
        return self.ledger.last_tick if self.begin.needs.ends_epoch else self.begin.ticks.stop

    def _deal(self, needs: Mapping[int, int]) -> None:
        furthest = max(self.own_ticks[member] + need for member, need in needs.items())
        self.ledger.cut_until(furthest + self._prefetch)

    def _plan_for(self, member: int, terms: Terms) -> Plan:
        return replace(super()._plan_for(member, terms), slices=self.ledger.slices(member))

    def _commit(self, steps: Mapping[int, int]) -> None:
        for member in steps:
            taken = self.reports[member].window_end.steps
            self.ledger.commit(member, taken, accepted=member not in self.rejected)
            self.own_ticks[member] += taken

    def _has_reached_stop(self) -> bool:
        return min(self.own_ticks.values()) >= self._last_tick(self._roster.active)

    def _samples(self, steps: Mapping[int, int]) -> dict[int, int]:
        return {member: spans.size(self.ledger.samples(member, count)) for member, count in steps.items()}

    def _masses(self, steps: Mapping[int, int]) -> dict[int, float]:
        work = steps if self.ledger.mixed else self._samples(steps)
        return {member: mass.mass_of(count, self._settings.averaging.gamma) for member, count in work.items()}

    def _describe(
        self, steps: dict[int, int], done: Round | None, scale: float, number: int, fit_started: float, now: float
    ) -> WindowReport:
        samples = self._samples(steps)
        batches = self.ledger.batches
        self.ledger.sizes.observe(samples, {member: report.timing for member, report in self.reports.items()})
        usual = batches.full_size * batches.accumulate / batches.nominal
        sizes = tuple(samples[member] / usual / count if count else 0.0 for member, count in steps.items())
        return replace(super()._describe(steps, done, scale, number, fit_started, now), batch_sizes=sizes)
