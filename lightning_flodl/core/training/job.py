"""A job: the segments and rounds of one call of `fit`, or the first broadcast of an evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..averaging import mass
from ..averaging.layout import Layout
from ..cohort.commands import Committed, Note, Record, Send
from ..cohort.membership import Roster
from ..options import Settings
from ..pacing.cadence import Cadence
from ..pacing.ledger import Ledger
from ..protocol.messages import Begin, Broken, Commit, Outcome, Plan, Report, Seed
from .rounds import Round
from .segment import Segment

GROUP_TRIES = 3


class CannotGoOn(Exception):
    def __init__(self, reason: str, text: str) -> None:
        super().__init__(text)
        self.reason = reason


def _spans(positions: tuple[int, ...]) -> str:
    shown = ", ".join(map(str, positions[:20]))
    return shown + (f" and {len(positions) - 20} more" if len(positions) > 20 else "")


class Job:
    """`numbers` yields the numbers of rounds and windows, which never repeat within a run."""

    def __init__(self, settings: Settings, roster: Roster, numbers: Iterator[int], now: float) -> None:
        self.settings = settings
        self.segment: Segment | None = None
        self.round: Round | None = None
        self.failures = 0
        self._roster = roster
        self._numbers = numbers
        self._started = now
        self._windows = 0
        self._layout: Layout | None = None
        self._seeds: Mapping[int, Seed] = {}
        self._cadence: Cadence | None = None
        self._previous: Segment | None = None
        self._progress: dict[str, Any] | None = None
        self._reduce_started: float | None = None
        self._generation = next(numbers)
        self._broken = 0
        self._spoilers: set[int] = set()
        self._spoiled: set[tuple[int, int]] = set()
        self._deadly: set[tuple[int, int]] = set()

    def seed(self, seeds: Mapping[int, Seed]) -> None:
        self._seeds = seeds

    def begin(self, begins: Mapping[int, Begin], now: float) -> None:
        roster = self._roster
        asked, first = [each.needs for each in begins.values()], begins[roster.active[0]]
        needs = replace(first.needs, prefetch=max(n.prefetch for n in asked), everyone=any(n.everyone for n in asked))
        begin, stretch, previous = replace(first, needs=needs), first.stretch, self._previous
        if self._cadence is None:
            self._cadence = Cadence(self.settings.pacing, roster.active, begin.pace.window, begin.pace.costs)
        ledger = Ledger(stretch.total, stretch.ledger)
        if previous and (previous.ledger.total, previous.ledger.state()) == (stretch.total, stretch.ledger):
            ledger = previous.ledger  # Its leases match what the ranks have prefetched.
            ledger.keep_only(roster.active)
        exhausted = {member for member, each in begins.items() if each.needs.exhausted}
        self.segment = Segment(begin, self.settings, roster, self._cadence, ledger, exhausted)
        self.segment.calls_collectives = bool(previous and previous.calls_collectives)
        for member, plan in self.segment.plan(next(self._numbers), now).items():
            roster.tell([member], plan)

    def report(self, member: int, report: Report) -> None:
        if self.segment is not None:
            self.segment.take(member, report)
            if not report.finite and report.standing.window == self.segment.window:
                self.reject((member,))

    def reject(self, members: tuple[int, ...]) -> None:
        """Leave out contributions that are not finite. Their batches get one more chance."""
        segment = self.segment
        assert segment is not None
        self.round = None
        for member in members:
            if member not in segment.reports:
                continue
            epoch, who = segment.begin.stretch.epoch, self._roster.name(member)
            positions = segment.ledger.lease(member)[: segment.reports[member].standing.steps]
            again = tuple(position for position in positions if (epoch, position) in self._spoiled)
            if again or member in self._spoilers:
                which = f"positions {_spans(again or positions)} of epoch {epoch}" if positions else "its stream"
                raise CannotGoOn(
                    "non_finite",
                    f"Parameters became NaN or infinite a second time, now for {who}, on the batches at {which}. "
                    "Check those batches and the learning rate, or clip the gradients.",
                )
            self._spoiled.update((epoch, position) for position in positions)
            segment.rejected.add(member)
            text = f"{who} had parameters that were not finite; it reloads the average, and its batches are dealt again"
            self._roster.commands.append(Note("rejected", text, self._roster.active.index(member)))

    def broken(self, broken: Broken) -> None:
        if self.round is None or broken.round != self.round.number:
            return
        self._broken += 1
        if self._broken >= GROUP_TRIES:
            raise CannotGoOn(
                "group",
                f"The process group failed {GROUP_TRIES} times in a row: {broken.text}\nEvery rank must reach every "
                'other directly. Check NCCL_SOCKET_IFNAME and the firewall, or use mode="cpu_cadence".',
            )
        self.round, self._generation = None, next(self._numbers)

    def lose(self, member: int, position: int) -> None:
        """The member has left the roster. `position` is what it was stepping, if it died of it or during it."""
        self.round = None
        if self.segment is None:
            return
        self.segment.drop(member)
        key = (self.segment.begin.stretch.epoch, position)
        if key in self._deadly:
            raise CannotGoOn(
                "deadly_batch", f"The batch at position {position} of epoch {key[0]} killed a second rank."
            )
        if position >= 0:
            self._deadly.add(key)

    def advance(self, now: float) -> None:
        roster, segment = self._roster, self.segment
        if self.round is not None:
            if not self.round.awaited:
                self._commit(self.round, now)
        elif self._seeds:
            able = [member for member in roster.active if member not in roster.fresh]
            seed = self._seeds[able[0]]
            self._open(seed.layout, {seed.source if seed.source in able else able[0]: 1.0}, seed=True)
        elif segment is not None and len(segment.reports) == len(roster.active):
            if self._reduce_started is None:
                self._reduce_started = now
            masses = segment.masses()
            if any(masses.values()):
                assert self._layout is not None, "a segment began before the first seed"
                self._open(self._layout, masses, seed=False)
            else:
                self._commit(None, now)

    def _open(self, layout: Layout, masses: Mapping[int, float], *, seed: bool) -> None:
        weights, number = mass.weigh(masses), next(self._numbers)
        self.round = Round(number, self._roster, self.settings, layout, weights, seed=seed, generation=self._generation)

    def _commit(self, done: Round | None, now: float) -> None:
        roster = self._roster
        self.round, self._broken = None, 0
        if done is not None and done.seed:
            self._layout, self._seeds = done.layout, {}
            roster.fresh.clear()
            commit = Commit(done.number)
        else:
            commit = self._conclude(done, now)
        assert self._layout is not None
        for host, members in roster.by_host(roster.active).items():
            plans = {member: commit.plans.get(member) for member in members}
            roster.commands.append(Send(host, Commit(commit.round, commit.scale, commit.outcome, plans)))
        roster.commands.append(Committed(commit, self._layout, self._progress))
        if commit.outcome is not None:
            roster.commands.append(Record(commit.outcome.report))

    def _conclude(self, done: Round | None, now: float) -> Commit:
        segment = self.segment
        assert segment is not None and self._reduce_started is not None
        scale = mass.step_scale(done.rule, done.ranks, done.mean) if done else 1.0
        self._windows += 1
        outcome = segment.conclude(done, scale, (self._windows, self._started, self._reduce_started), now)
        self._reduce_started = None
        stepped = {member for member, report in segment.reports.items() if report.standing.steps}
        self._spoilers = (self._spoilers - stepped) | segment.rejected
        self._progress = self._recoverable(segment.begin, outcome)
        plans: dict[int, Plan | None] = {} if outcome.ended else {**segment.plan(next(self._numbers), now)}
        if outcome.ended:
            self.segment, self._previous = None, segment
        return Commit(done.number if done else 0, scale, outcome, plans)

    @staticmethod
    def _recoverable(begin: Begin, outcome: Outcome) -> dict[str, Any]:
        ledger = outcome.ledger
        return {
            **begin.progress,
            "ledger": {"done": ledger.done, "cursor": ledger.cursor, "open": ledger.open},
            "tallies": outcome.tallies,
            "tick": int(min(outcome.tick, begin.ticks.stop - (ledger.done < begin.stretch.limit))),
            "global_step": outcome.report.global_step,
            "ranks": len(outcome.report.members),
        }
