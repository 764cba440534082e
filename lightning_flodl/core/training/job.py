"""Runs a job at the coordinator: the segments and rounds of one `fit`, or the first broadcast of an evaluation."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace

from ..averaging import mass
from ..averaging.extrapolation import Extrapolation
from ..averaging.layout import Layout
from ..cohort.commands import Committed, Note, Outbox, Send
from ..cohort.membership import Roster, Stage
from ..errors import STREAM_FIX, CannotGoOn, needs_its_ranks
from ..options import OuterRule, Settings
from ..pacing.cadence import Cadence
from ..pacing.ledger import Ledger
from ..pacing.slices import SliceLedger, SliceSizes
from ..pacing.sources import SourceLedger, StreamLedger
from ..protocol import states
from ..protocol.messages import (
    Begin,
    Broken,
    Commit,
    MetricBackup,
    Outcome,
    Plan,
    Pool,
    Progress,
    Report,
    Seed,
    Spoiled,
    Staged,
)
from ..report import WindowCauses
from .in_step import InStep, Sliced
from .pooling import Pooling
from .rounds import Round, Rounds
from .segment import AnyLedger, Segment

GROUP_TRIES = 3
# So many windows in a row in which no rank steps are a hang, though messages flow.
MOST_EMPTY_WINDOWS = 200


class Job:
    """Leads one Trainer call at the coordinator: it opens segments, collects reports, and commits each average.

    `numbers` yields the numbers of rounds and windows, which never repeat within a run.

    With a `sign`, the script needs each of DDP's ranks to take its own steps, so none may go and none may join.
    """

    def __init__(self, settings: Settings, roster: Roster, outbox: Outbox, numbers: Iterator[int], now: float) -> None:
        self.segment: Segment | None = None
        self.seeds: Mapping[int, Seed] = {}
        self.sign = ""
        self._nominal = 0
        self._empty_windows = 0
        self._empty_at = (-1, -1)
        self._slice_sizes = SliceSizes(settings.pacing.ratios)
        self._settings = settings
        self._roster = roster
        self._outbox = outbox
        self._numbers = numbers
        self._started = now
        self._windows = 0
        self._round: Round | None = None
        self._layout: Layout | None = None
        self._cadence: Cadence | None = None
        self._extrapolation = Extrapolation(settings.averaging.gamma)
        self._previous: Segment | None = None
        self._progress: Progress | None = None
        self._rounds = Rounds(settings, roster, outbox, numbers)
        self._pooling: Pooling | None = None
        self._group_failures = 0
        self._fold_seconds = 0.0
        self._deadline: float | None = None
        self._backups: dict[int, MetricBackup] = {}
        self._rejected_members: set[int] = set()
        self._rejected_batches: set[tuple[int, int]] = set()
        self._deadly_batches: set[tuple[int, int]] = set()

    def begin(self, begins: Mapping[int, Begin], now: float) -> None:
        roster = self._roster
        previous = self._previous
        begin = begins[roster.active[0]]
        self._nominal = begin.ticks.nominal
        for each in begins.values():
            self._take_sign(each.needs.counting.sign)
        self._check_ranks()
        if self._cadence is None:
            self._cadence = Cadence(self._settings.pacing, roster.active, begin.pace.window, begin.pace.costs)
        self._deadline = None if begin.pace.seconds is None else now - self._started + begin.pace.seconds
        ledger = self._ledger_for(begin)
        if isinstance(ledger, SourceLedger):
            ledger.wants = {member: each.needs.wants for member, each in begins.items()}
        self._check_readers(ledger)
        is_in_step = sum(each.needs.own_tick is not None for each in begins.values()) == self._nominal
        kind = Sliced if isinstance(ledger, SliceLedger) else InStep if is_in_step else Segment
        segment = self.segment = kind(begins, self._settings, roster, self._outbox, self._cadence, ledger)
        if all(each.needs.extrapolates for each in begins.values()):
            segment.extrapolation = self._extrapolation
            self._extrapolation.is_mostly_tables = begin.needs.mostly_tables
        segment.calls_collectives = bool(previous and previous.calls_collectives)
        for member, plan in segment.plan(next(self._numbers), now).items():
            self._outbox.tell([member], plan)

    def pool(self, pools: Mapping[int, Pool]) -> None:
        self._pooling = Pooling(pools, self._rounds, self._roster, self._outbox)

    def _ledger_for(self, begin: Begin) -> AnyLedger:
        """Choose a segment's ledger. The last one is kept if it can be: its leases match what ranks have prefetched."""
        stretch = begin.stretch
        previous = self._previous
        if not stretch.sources and stretch.total is None:
            return StreamLedger(stretch.ledger, stretch.readers)
        last = previous and (previous.ledger.total, previous.begin.stretch.sources, previous.ledger.state())
        kept = previous.ledger if previous and last == (stretch.total, stretch.sources, stretch.ledger) else None
        if stretch.global_batches is not None:
            members = tuple(self._roster.active)
            mixed = begin.needs.mixed
            if isinstance(kept, SliceLedger) and (kept.members, kept.mixed) == (members, mixed):
                return kept
            return SliceLedger(stretch.global_batches, stretch.ledger, members, self._slice_sizes, mixed=mixed)
        if stretch.total is None:
            return kept or SourceLedger(stretch.sources, stretch.ledger)
        return kept or Ledger(stretch.total, stretch.ledger)

    def _take_sign(self, sign: str) -> None:
        """Keep the first sign that the script needs equal steps. Ranks beyond DDP's number then have to go."""
        if sign and not self.sign:
            self.sign = sign
            self._roster.leaving.update(self._roster.active[self._nominal :])

    def _check_ranks(self) -> None:
        if self.sign and len(self._roster.active) != self._nominal:
            raise CannotGoOn("data_loss", needs_its_ranks(self.sign, self._nominal, len(self._roster.active)))

    def _check_readers(self, ledger: AnyLedger) -> None:
        lost = ledger.orphans(self._roster.active) if isinstance(ledger, StreamLedger) else ()
        if lost and not self._settings.resilience.allow_data_loss:
            raise CannotGoOn(
                "data_loss",
                f"The rank that began this epoch as rank {lost[0]} is gone, and no other can read on in its stream. "
                f"Resume on {ledger.state().cursor} ranks. {STREAM_FIX}",
            )

    def take(self, sender: int, message: Report | Staged | Spoiled | Broken) -> None:
        """Take a rank's report, or news of a round. Staged comes from a member in the nccl modes, else from a host."""
        segment = self.segment
        current = self._round
        if isinstance(message, Report):
            if segment is None or message.window_end.window != segment.window:
                return states.PAST.ignore(message)
            self._take_sign(message.counting.sign)
            segment.take(sender, message)
            if not message.finite:
                self._reject(segment, (sender,))
        elif (pooling := self._pooling) and pooling.round and message.round == pooling.round.reduce.round:
            if isinstance(message, Broken):
                self._regroup(message.text)
            else:
                pooling.take(sender, message)
        elif current is None or message.round != current.reduce.round:
            states.PAST.ignore(message)
        elif isinstance(message, Staged):
            current.awaited.discard(sender)
            current.ranks.update(message.ranks)
            current.mean = message.mean
            self._fold_seconds = max(self._fold_seconds, message.seconds)
        elif isinstance(message, Broken):
            self._regroup(message.text)
        elif segment is not None:
            self._round = None
            self._reject(segment, message.members)

    def _reject(self, segment: Segment, members: tuple[int, ...]) -> None:
        """Leave out contributions that are not finite. Their batches get one more chance."""
        for member in members:
            if member not in segment.reports or not segment.reports[member].window_end.steps:
                continue
            epoch = segment.begin.stretch.epoch
            who = self._roster.name(member)
            positions = segment.stepped_on(member)
            again = tuple(position for position in positions if (epoch, position) in self._rejected_batches)
            if again or member in self._rejected_members:
                shown = textwrap.shorten(", ".join(map(str, again or positions)), 120)
                unit = "the samples" if isinstance(segment, Sliced) else "positions"
                which = f"{unit} {shown} of epoch {epoch}" if positions else "its stream"
                raise CannotGoOn(
                    "non_finite",
                    f"Parameters became NaN or infinite a second time, now for {who}, on the batches at {which}. "
                    "Check those batches and the learning rate, or clip the gradients.",
                )
            self._rejected_batches.update((epoch, position) for position in positions)
            segment.rejected.add(member)
            text = f"{who} had parameters that were not finite; it reloads the average, and its batches are dealt again"
            self._outbox.put(Note("rejected", text, self._roster.active.index(member)))

    def awaited(self) -> list[str]:
        """Names those whose part of the open round has not come."""
        current = self._pooling.round if self._pooling else self._round
        return [] if current is None else self._rounds.awaited_in(current)

    def excuse(self) -> None:
        """Forget the process group's failures: a rank is paused, so the group is not at fault for waiting in vain."""
        self._group_failures = 0

    def _regroup(self, cause: str) -> None:
        self._group_failures += 1
        if self._group_failures >= GROUP_TRIES:
            raise CannotGoOn(
                "group",
                f"The process group failed {GROUP_TRIES} times in a row: {cause}\nEvery rank must reach every "
                'other directly. Check NCCL_SOCKET_IFNAME and the firewall, or use mode="cpu_cadence".',
            )
        self._abandon_rounds()
        self._rounds.regroup()

    def _abandon_rounds(self) -> None:
        self._round = None
        if self._pooling:
            self._pooling.round = None

    def lose(self, member: int, position: int) -> None:
        """Go on without a member that has left the roster.

        `position` is what it was stepping, if it died of that step or during it.
        """
        self._abandon_rounds()
        if backup := self._backups.pop(member, None):
            self._outbox.tell(self._roster.active, backup)
        if self.segment is None:
            if self._previous:
                self._previous.ledger.release(member)
            return
        self.segment.drop(member)
        if len(self._roster.active) < self._nominal:
            self._check_ranks()
        self._check_readers(self.segment.ledger)
        epoch = self.segment.begin.stretch.epoch
        if isinstance(self.segment, Sliced):  # All ranks step at one position there, each on samples of its own.
            return
        if (epoch, position) in self._deadly_batches:
            raise CannotGoOn("deadly_batch", f"The batch at position {position} of epoch {epoch} killed a second rank.")
        if position >= 0:
            self._deadly_batches.add((epoch, position))

    def advance(self, now: float) -> None:
        roster = self._roster
        segment = self.segment
        current = self._round
        if self._pooling:
            if self._pooling.advance():
                self._pooling = None
                self._group_failures = 0
        elif self.seeds:
            if current is None:
                self._round = self._open_seed()
                self._rounds.announce(self._round)
            elif not current.awaited:
                self._commit(current, now)
        elif segment is not None and len(segment.reports) == len(roster.active):
            if segment.reported_at is None:
                segment.reported_at = now
            if current is not None and current.awaited:
                return
            masses = segment.masses()
            if current is not None and current.masses == masses:
                self._commit(current, now)
            elif any(masses.values()):
                self._round = self._open_window(masses)
                self._rounds.announce(self._round)
            else:
                self._count_empty_window(segment)
                self._commit(None, now)

    def _count_empty_window(self, segment: Segment) -> None:
        epoch = segment.begin.stretch.epoch
        place = (epoch, segment.ledger.done)
        self._empty_windows = self._empty_windows + 1 if place == self._empty_at else 1
        self._empty_at = place
        # Sources of `Shards` may be empty, and reading through them is progress.
        if self._empty_windows >= MOST_EMPTY_WINDOWS and not isinstance(segment.ledger, SourceLedger):
            raise CannotGoOn("stall", f"No rank has taken a step in {MOST_EMPTY_WINDOWS} windows of epoch {epoch}.")

    def _open_seed(self) -> Round:
        able = [member for member in self._roster.active if member not in self._roster.fresh]
        seed = self.seeds[able[0]]
        source = seed.source if seed.source in able else able[0]
        digests = {member: each.digest for member, each in self.seeds.items()}
        return self._rounds.of_seed(seed.layout, source, digests, keeps_start=seed.keeps_start)

    def _open_window(self, masses: Mapping[int, float]) -> Round:
        assert self._layout is not None and self.segment is not None, "a segment began before the first seed"
        rule = self._settings.outer if self.segment.extrapolation is None else OuterRule("extrapolate")
        return self._rounds.of_window(self._layout, masses, rule if len(self._roster.active) > 1 else OuterRule())

    def _commit(self, done: Round | None, now: float) -> None:
        self._round = None
        self._group_failures = 0
        if done is not None and done.reduce.seed:
            self._layout = done.layout
            self.seeds = {}
            self._roster.move_all(Stage.FRESH, Stage.TRAINING)
            commit = Commit(round=done.reduce.round)
            causes = None
        else:
            commit, causes = self._conclude(done, now)
        self._fold_seconds = 0.0
        assert self._layout is not None
        masses = self.segment.foreseen_masses() if self.segment else None
        self._round = self._open_window(masses) if masses else None
        following = self._round.orders if self._round else {}
        for host, members in self._roster.by_host(self._roster.active).items():
            plans = {member: commit.plans.get(member) for member in members}
            self._outbox.put(Send(host, replace(commit, plans=plans, following=following.get(host))))
        self._outbox.put(Committed(commit, self._layout, self._progress, causes))
        if self._round is not None:
            self._rounds.open_root(self._round)

    def _conclude(self, done: Round | None, now: float) -> tuple[Commit, WindowCauses]:
        segment = self.segment
        assert segment is not None
        scale = mass.step_scale(done.reduce.rule, done.ranks, done.mean) if done else 1.0
        self._windows += 1
        outcome, lead = segment.conclude(done, scale, self._windows, self._started, now)
        stepped = {member for member, report in segment.reports.items() if report.window_end.steps}
        self._rejected_members = (self._rejected_members - stepped) | segment.rejected
        for member, report in segment.reports.items():
            if backup := report.backup:
                before = self._backups.get(member)
                pieces = before.pieces if before and not backup.anew else ()
                self._backups[member] = replace(backup, pieces=pieces + backup.pieces)
        begin = segment.begin
        ledger = outcome.ledger
        self._progress = begin.progress | {
            "ledger": {field.name: getattr(ledger, field.name) for field in fields(ledger)},
            "tallies": outcome.tallies,
            "tick": int(min(outcome.tick, begin.ticks.stop - (ledger.done < begin.stretch.limit))),
            "global_step": outcome.report.global_step,
            "ranks": len(outcome.report.members),
        }
        causes = self._causes(segment, outcome)
        plans: dict[int, Plan | None] = {} if outcome.ended else {**segment.plan(next(self._numbers), now)}
        if outcome.ended:
            self.segment = None
            self._previous = segment
        number = done.reduce.round if done else 0
        return Commit(round=number, scale=scale, lead=lead, outcome=outcome, plans=plans), causes

    def _causes(self, segment: Segment, outcome: Outcome) -> WindowCauses:
        begin = segment.begin
        members = outcome.report.members
        done = outcome.ledger.done
        ends_epoch = outcome.drained or (begin.needs.ends_epoch and done >= begin.stretch.limit)
        return WindowCauses(
            fetch_seconds=tuple([segment.reports[member].timing.fetch for member in members]),
            fold_seconds=min(self._fold_seconds, outcome.report.reduce_seconds),
            data="list" if begin.stretch.total is not None else "shards" if begin.stretch.sources else "streams",
            dry=tuple([rank for rank, member in enumerate(members) if member in segment.exhausted]),
            lockstep=begin.needs.lockstep,
            collectives=segment.calls_collectives,
            ends="" if not outcome.ended else "epoch" if ends_epoch else "segment",
            done=begin.share_of_fit(done),
            deadline=self._deadline,
            sign=self.sign,
            collective_seconds=tuple([segment.reports[member].timing.collectives for member in members]),
        )
