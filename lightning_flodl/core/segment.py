"""A segment: the windows between two points at which all ranks hold one model and stand still."""

from __future__ import annotations

from itertools import zip_longest

from . import mass
from .cadence import Cadence, Shares
from .ledger import Ledger
from .membership import Roster
from .messages import Begin, Close, Outcome, Plan, Report
from .options import Settings
from .report import WindowReport
from .rounds import Round


class Segment:
    def __init__(
        self, begin: Begin, settings: Settings, roster: Roster, cadence: Cadence, ledger: Ledger, dry: set[int]
    ) -> None:
        self.begin = begin
        self.ledger = ledger
        self.window = 0
        self.reports: dict[int, Report] = {}
        self.rejected: set[int] = set()
        self.talks = False
        self._settings = settings
        self._roster = roster
        self._cadence = cadence
        self._dry = dry
        self._pausing = False
        self._tick = begin.tick
        self._tallies = begin.tallies
        self._view = roster.view()
        self._firm: dict[int, int] = {}
        self._shadows: set[int] = set()
        self._full = False
        self._planned_at = 0.0

    def plan(self, window: int, now: float) -> dict[int, Plan]:
        members = self._roster.active
        working = [member for member in members if member not in self._dry]
        remaining = self.begin.limit - self.ledger.done
        shares = self._share_out(working, remaining)
        steps = {member: shares.steps.get(member, 0) for member in members}
        total = sum(steps.values())
        final = total >= remaining
        self._firm = self._look_ahead(shares, remaining - total)
        needs = steps | {member: steps[member] + ahead for member, ahead in self._firm.items()}
        self.ledger.deal(needs, self.begin.depth)
        self._shadows = set()
        if self.begin.lockstep and self.talks and self.ledger.total is not None and total:
            self._shadows = {member for member in members if not steps[member]}
        lockstep = self.begin.lockstep and total + len(self._shadows) == len(members)
        # Nobody leaves a window unfinished where hooks must see the stop on every rank, or no pause can come before it.
        whole = (self.begin.aligned and final) or not self._may_end()
        seconds, closing = shares.seconds, self._pausing and not self.begin.lockstep
        self.window, self._planned_at, self._full = window, now, shares.full
        self.reports, self.rejected = {}, set()
        lease, start, ahead = self.ledger.lease, self.ledger.done, self._firm.get
        plans = {
            m: Plan(window, n, lease(m), start, total, final, seconds, ahead(m, 0), lockstep, False, closing, whole)
            for m, n in steps.items()
        }
        for member in self._shadows:
            plans[member] = Plan(window, 1, lease(working[0])[:1], start, total, final, lockstep=True, shadow=True)
        return plans

    def pause(self) -> None:
        """End the segment at the next average, and bring that forward."""
        if not self._pausing and not self.begin.lockstep:
            self._roster.tell(self._roster.active, Close(self.window))
        self._pausing = True

    def take(self, member: int, report: Report) -> None:
        if report.window != self.window:
            return
        self.reports[member] = report
        self.talks |= report.talks
        if report.dry:
            self._dry.add(member)
        if report.pause:
            self.pause()

    def drop(self, member: int) -> None:
        self.reports.pop(member, None)
        self.rejected.discard(member)
        self.ledger.release(member)

    def masses(self) -> dict[int, float]:
        left_out = self._left_out()
        return {member: self.reports[member].mass for member in self._roster.active if member not in left_out}

    def conclude(self, done: Round | None, scale: float, times: tuple[int, float, float], now: float) -> Outcome:
        """Commit the accepted steps. `times` are the window's number in the fit, the fit's start and the reduce's."""
        roster, reports, left_out = self._roster, self.reports, self._left_out()
        steps = {member: 0 if member in left_out else reports[member].steps for member in roster.active}
        for member in self.rejected:
            self.ledger.release(member)
        for member, count in steps.items():
            if count:
                self.ledger.commit(member, count)
                if tallies := reports[member].tallies:
                    self._tallies = tuple(map(sum, zip_longest(self._tallies, tallies, fillvalue=0)))
        self._tick = max(self._tick, *[report.tick for report in reports.values()])
        self._firm = {
            member: ahead
            for member, ahead in self._firm.items()
            if member in reports and not (member in self.rejected or reports[member].blocking)
        }
        drained = self._dry.issuperset(roster.active)
        reached = self.ledger.done >= self.begin.limit
        if reached:
            self._tick = int(self.begin.stop)
        else:
            self._tick = max(self._tick, int(min(self.ledger.done // self.begin.nominal, self.begin.stop - 1)))
        due = reached or drained or (self._pausing and self._may_end())
        ended = due and all(report.blocking for report in reports.values())
        view = None
        if self._view.members != tuple(roster.active):
            view = self._view = roster.view()
        report = self._describe(steps, done, scale, times, now)
        return Outcome(report, self.ledger.state(), self._tallies, self._tick, ended, drained, view)

    def _left_out(self) -> set[int]:
        return self.rejected | self._shadows

    def _share_of_fit(self) -> float:
        begin = self.begin
        first, last = begin.span
        return first + (last - first) * (self.ledger.done - begin.ledger.done) / max(1, begin.limit - begin.ledger.done)

    def _may_end(self) -> bool:
        # Once a rank's clock has shown the stop, ending short of it would turn that clock back.
        return self._tick < self.begin.stop

    def _share_out(self, working: list[int], remaining: float) -> Shares:
        if self.begin.lockstep or not working:
            return Shares(dict.fromkeys(working[: int(min(remaining, len(working)))], 1), 0.0, False)
        return self._cadence.plan(working, remaining, self._firm, everyone=self.begin.everyone)

    def _look_ahead(self, shares: Shares, spare: float) -> dict[int, int]:
        if not self._settings.asynchronous or self.begin.lockstep or self._pausing or len(self._roster.active) == 1:
            return {}
        wanted = {member: self._cadence.look_ahead(member, count) for member, count in shares.steps.items()}
        # One step each stays back, so that the window before a stop is never an empty one.
        room = max(0.0, spare - len(wanted))
        part = min(1.0, room / max(1, sum(wanted.values())))
        return {member: int(count * part) for member, count in wanted.items()}

    def _describe(
        self, steps: dict[int, int], done: Round | None, scale: float, times: tuple[int, float, float], now: float
    ) -> WindowReport:
        number, fit_started, reduce_started = times
        members, begin = self._view.members, self.begin
        reports = [self.reports[member] for member in members]
        timings = [report.timing for report in reports]
        ranks, mean = (done.ranks, done.mean) if done else ({}, mass.MeanProducts(0.0, 0.0, 0.0))
        products = list(map(ranks.get, members))
        divergence = mass.divergences(products, mean)
        seconds = now - self._planned_at
        overlapped = self._settings.asynchronous and not begin.lockstep
        self._cadence.observe(
            {member: report.steps for member, report in zip(members, reports, strict=True)},
            dict(zip(members, timings, strict=True)),
            seconds=seconds,
            reduce_seconds=now - reduce_started,
            divergence=max(divergence),
            full=self._full,
            overlapped=overlapped,
            done=self._share_of_fit(),
        )
        counted = list(zip(reports, steps.values(), strict=True))
        losses = [(report.loss, count) for report, count in counted if count and report.loss is not None]
        waits = [r.timing.blocked if overlapped and not r.blocking else seconds - r.timing.busy for r in reports]
        return WindowReport(
            window=number,
            epoch=begin.epoch,
            global_step=begin.global_step + int((self._tick - begin.tick) * begin.steps_per_tick),
            time=now - fit_started,
            seconds=seconds,
            reduce_seconds=now - reduce_started,
            window_size=1 if begin.lockstep else self._cadence.tuner.window,
            members=members,
            hosts=self._view.hosts,
            steps=tuple(steps.values()),
            mass=tuple([report.mass if count else 0.0 for report, count in counted]),
            compute_seconds=tuple([timing.busy for timing in timings]),
            wait_seconds=tuple([wait if wait > 0 else 0.0 for wait in waits]),
            step_seconds=tuple(self._cadence.costs(members).values()),
            divergence=tuple(divergence),
            norm_before=tuple(mass.local_norms(products, mean)),
            norm_after=mass.average_norm(mean),
            outer_scale=scale,
            loss=sum([loss * n for loss, n in losses]) / sum([n for _, n in losses]) if losses else None,
            rejected=tuple(sorted(map(members.index, self.rejected))),
        )
