"""Plans a segment: the windows between two points at which all ranks hold one model and stand still."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest

from ..averaging import mass
from ..averaging.extrapolation import Extrapolation
from ..averaging.outer import Lead
from ..cohort.commands import Note, Outbox
from ..cohort.membership import Roster
from ..options import Settings
from ..pacing.cadence import ANY_LENGTH, Cadence, Shares
from ..pacing.ledger import Ledger, Reading
from ..pacing.slices import SliceLedger
from ..pacing.sources import SourceLedger, StreamLedger
from ..protocol.messages import Begin, Close, Outcome, Plan, Report, Terms
from ..report import WindowReport
from .by_speed import BySpeed
from .rounds import Round

AnyLedger = Ledger | StreamLedger | SliceLedger


class Segment:
    """Plans each window of one segment at the coordinator, and commits the steps that the ranks report.

    It deals batches by speed, or one to each rank in lockstep. `begins` has each member's `Begin`, in rank order.
    `own_ticks` is for the subclasses in `in_step`: the ticks that each member has taken.
    """

    def __init__(
        self,
        begins: Mapping[int, Begin],
        settings: Settings,
        roster: Roster,
        outbox: Outbox,
        cadence: Cadence,
        ledger: AnyLedger,
    ) -> None:
        needs = {member: each.needs for member, each in begins.items()}
        begin = self.begin = begins[roster.active[0]]
        self.ledger = ledger
        self.exhausted = {member for member, each in needs.items() if each.exhausted}
        self.own_ticks = {member: each.own_tick for member, each in needs.items() if each.own_tick is not None}
        self.extrapolation: Extrapolation | None = None
        self.calls_collectives = False
        self._sources = ledger if isinstance(ledger, SourceLedger) else None
        self._prefetch = max(each.prefetch for each in needs.values())
        self._quotas = {member: each.quota for member, each in needs.items() if each.quota is not None}
        # A rank may have been lost since the others chose their clocks, which must then be chosen anew.
        exact = sum(each.exact for each in needs.values())
        self._pausing = exact > 0 and not exact == len(needs) == begin.ticks.nominal
        self._skipping = False
        self._optimizer_steps = dict.fromkeys(needs, 0)
        self._last_steps: dict[int, int] = {}
        self._finished: set[int] = set()
        self._roster = roster
        self._outbox = outbox
        self._cadence = cadence
        self._settings = settings
        self._overlapped = settings.asynchronous and not begin.needs.lockstep
        may_stretch = settings.pacing.max_batch_diff is None
        self._by_speed = BySpeed(begins, cadence, may_stretch=may_stretch, elastic=not self._overlapped)
        self._tick = begin.ticks.tick
        self._tallies = begin.ticks.tallies
        self._view = roster.view()
        self._ahead: dict[int, int] = {}
        self._was_cut = True
        self._is_cut = True

    @property
    def is_in_step(self) -> bool:
        """Whether every rank takes every tick, with a clock of its own."""
        return False

    def plan(self, window: int, now: float) -> dict[int, Plan]:
        members = self._roster.active
        asked = self.begin.needs
        if sources := self._sources:
            is_equal = asked.lockstep or self.is_in_step
            costs = dict.fromkeys(members, 1.0) if is_equal else self._cadence.expected_costs(members)
            sources.steady = any(each.asks_for_last for each in self._by_speed.counting.values())
            sources.deal(costs, [member for member, ahead in self._ahead.items() if ahead])
            self.exhausted = {member for member in members if not sources.has_work(member)}
        working = [member for member in members if member not in self.exhausted]
        remaining = self._remaining(working)
        closing = self._is_closing()
        shares, seconds = self._share_window(working, remaining)
        steps = self._planned = {member: shares.get(member, 0) for member in members}
        total = sum(steps.values())
        self._last_steps = shares if total >= remaining else {}
        self._was_cut = self._is_cut
        self._is_cut = True
        self._ahead = self._look_ahead(shares, remaining - total)
        self._deal(steps | {member: steps[member] + ahead for member, ahead in self._ahead.items()})
        # A rank with nothing to step repeats another's batch, with no mass, so that collectives find every rank.
        self._shadows: set[int] = set()
        repeats = asked.lockstep and self.calls_collectives and total > 0
        if repeats and isinstance(self.ledger, Ledger):
            self._shadows = {member for member in members if not steps[member]}
        elif repeats and sources:
            self._shadows = self.exhausted.intersection(members)
        terms = Terms(
            window=window,
            start=self.ledger.done,
            total=total,
            final=total >= remaining,
            seconds=seconds,
            lockstep=asked.lockstep and total + len(self._shadows) == len(members),
            closing=closing,
            # Where hooks must see the stop on every rank, or no pause can come before it.
            whole=(asked.aligned and total >= remaining) or self._is_past_stop() or self._is_catching_up(closing),
        )
        self.window = window
        self._planned_at = now
        self._closed = False
        self.reports: dict[int, Report] = {}
        self.rejected: set[int] = set()
        self.reported_at: float | None = None
        plans = {member: self._plan_for(member, terms) for member in members}
        plans |= {m: Plan(terms=terms, steps=1, lease=self.ledger.lease(working[0])[:1]) for m in self._shadows}
        if sources:
            return {m: replace(plan, sources=sources.leased(m, repeats=repeats)) for m, plan in plans.items()}
        return plans

    def pause(self, tick: int = 0) -> None:
        """End the segment at the next average, and bring that forward. A rank has asked for that at this `tick`."""
        if not self._pausing and not self.begin.needs.lockstep:
            self._outbox.tell(self._roster.active, Close(self.window, tick if self.is_in_step else 0))
        self._pausing = True

    def stepped_on(self, member: int) -> tuple[int, ...]:
        """The positions of the steps that the member has reported."""
        return self.ledger.lease(member)[: self.reports[member].window_end.steps]

    def take(self, member: int, report: Report) -> None:
        window_end = report.window_end
        self.reports[member] = report
        self._by_speed.counting[member] = report.counting
        if window_end.steps and window_end.steps == self._last_steps.get(member):
            self._finished.add(member)
        if window_end.steps and self.begin.needs.ends_epoch:
            self._by_speed.owed.add(member)
        self.calls_collectives |= window_end.calls_collectives
        if window_end.exhausted:
            self.exhausted.add(member)
        if self._sources and report.reading and window_end.steps and not report.reading.samples:
            self._shadows.add(member)
        # A rank that has run out of sources would idle. Closing the window early lets it be given more.
        if self._sources and window_end.exhausted and window_end.steps < self._planned[member] and not self._closed:
            self._closed = True
            self._outbox.tell(() if self.begin.needs.lockstep else self._roster.active, Close(self.window))
        self._skipping |= window_end.skip
        if window_end.pause:
            self.pause(window_end.tick + window_end.skip)  # The others get to the batch that it has refused, too.

    def drop(self, member: int) -> None:
        self.reports.pop(member, None)
        self.rejected.discard(member)
        self.ledger.release(member)
        if self.begin.needs.exact:
            self.pause()

    def masses(self) -> dict[int, float]:
        return self._masses(self._steps())

    def foreseen_masses(self) -> dict[int, float] | None:
        """The masses of the planned window, if it is in lockstep, and otherwise None.

        They come true unless a rank finds no batch or is not finite.
        """
        return self._masses(self._planned) if self.begin.needs.lockstep and any(self._planned.values()) else None

    def conclude(
        self, done: Round | None, scale: float, number: int, fit_started: float, now: float
    ) -> tuple[Outcome, Lead | None]:
        """Commit the accepted steps. `number` counts the windows of the fit."""
        roster = self._roster
        reports = self.reports
        steps = self._steps()
        ticks = self.begin.ticks
        has_new_view = self._view.members != tuple(roster.active)
        if has_new_view:
            self._view = roster.view()
        report = self._describe(steps, done, scale, number, fit_started, now)
        self._commit(steps)
        for member, count in steps.items():
            if count and (tallies := reports[member].tallies):
                self._tallies = tuple(map(sum, zip_longest(self._tallies, tallies, fillvalue=0)))
                self._optimizer_steps[member] += tallies[0]
        self._tick = max(self._tick, *[report.window_end.tick for report in reports.values()])
        blocked = self.rejected | {member for member, report in reports.items() if report.window_end.blocking}
        self._ahead = {member: n for member, n in self._ahead.items() if member in reports and member not in blocked}
        drained = self._sources.drained if self._sources else self.exhausted.issuperset(roster.active)
        reached = self._has_reached_stop()
        if reached:
            self._tick = int(ticks.stop)
        tick = self._tick if reached else self._common_tick()
        due = reached or drained or (self._pausing and self._may_end())
        ended = due and all(report.window_end.blocking for report in reports.values())
        view = self._view if has_new_view else None
        report = replace(report, global_step=self._global_step(tick))
        lead = self._lead(done, report) if done and len(steps) > 1 else None
        if lead and self.extrapolation:
            withheld = self.extrapolation.guard.backed_off
            report = replace(report, outer_scale=1 + lead.stretch, outer_momentum=lead.momentum, backed_off=withheld)
        ledger = self.ledger.state()
        tallies = self._tallies
        return Outcome(
            report=report, ledger=ledger, tallies=tallies, tick=tick, ended=ended, drained=drained, view=view
        ), lead

    def _lead(self, done: Round, window: WindowReport) -> Lead | None:
        if (rule := self.extrapolation) is None:
            return None
        ticks = self.begin.ticks
        steps = self._steps()
        trusted = not rule.guard.backed_off
        reports = [self.reports[member] for member, count in steps.items() if count]
        ranges = [report.ranges for report in reports]
        # A window with no lead makes the ranks' starts alike again, as after a join.
        starts = {report.start for report in self.reports.values()}
        strayed = len(starts) > 1 or any(report.strayed for report in reports)
        cohort_steps = ticks.earlier * ticks.nominal + self.ledger.done
        late = window.reduce_seconds / window.seconds if self._overlapped and window.seconds else 0.0
        self._weigh_flattening(rule)
        products = (steps, done.masses, done.ranks, done.mean, ranges)
        lead = rule.lead(*products, done=cohort_steps, loss=window.loss, strayed=strayed, late=late)
        if trusted and rule.guard.backed_off:
            self._outbox.put(Note("guard", f"extrapolation backs off, since {rule.guard.cause}"))
        return lead

    def _weigh_flattening(self, rule: Extrapolation) -> None:
        """Tell the rule what flattening costs, except in a run with fixed shares, which must not depend on timing."""
        costs = {member: cost for member, cost in self._cadence.costs(self.reports).items() if cost}
        seconds = {member: report.flattening for member, report in self.reports.items()}
        longest = max(seconds.values())
        if longest and costs and rule.flattens and not self._settings.pacing.ratios:
            rule.observe_cost(seconds, costs)
            if not rule.flattens:
                self._outbox.put(Note("guard", f"steps are no longer flattened, which took {longest:.2g} s a window"))

    def _remaining(self, working: list[int]) -> float:
        """The steps that are left before the stop."""
        return self.begin.stretch.limit - self.ledger.done

    def _is_closing(self) -> bool:
        return self._pausing and not self.begin.needs.lockstep

    def _is_catching_up(self, closing: bool) -> bool:
        """Whether the window only brings the ranks to one tick, for a pause."""
        return False

    def _share_window(self, working: list[int], remaining: float) -> Shares:
        quotas = self._quotas
        self._quotas = {}
        if self.begin.needs.lockstep or not working:
            return dict.fromkeys(working[: int(min(remaining, len(working)))], 1), 0.0
        if list(quotas) == working:
            busiest = max(quotas, key=quotas.__getitem__)
            excess = max(0, sum(quotas.values()) - remaining)
            if excess < quotas[busiest]:
                return quotas | {busiest: int(quotas[busiest] - excess)}, 0.0
        return self._by_speed.share(working, self._finished, self._ahead, self.ledger.done, remaining)

    def _deal(self, needs: Mapping[int, int]) -> None:
        if isinstance(self.ledger, Ledger):
            self.ledger.deal(needs, self._prefetch)

    def _plan_for(self, member: int, terms: Terms) -> Plan:
        return Plan(
            terms=terms,
            steps=self._planned[member],
            lease=self.ledger.lease(member),
            ahead=self._ahead.get(member, 0),
            grain=self._by_speed.rounding.grains.get(member, 0),
        )

    def _commit(self, steps: Mapping[int, int]) -> None:
        assert not isinstance(self.ledger, SliceLedger)
        for member, count in steps.items():
            if member in self.rejected:
                self.ledger.release(member)
                self.exhausted.discard(member)
            else:
                self.ledger.commit(member, count, self.reports[member].reading or Reading())

    def _has_reached_stop(self) -> bool:
        return self.ledger.done >= self.begin.stretch.limit

    def _common_tick(self) -> int:
        """What all ranks' clocks may show after an average that is short of the stop."""
        ticks = self.begin.ticks
        self._tick = max(self._tick, int(min(self.ledger.done // ticks.nominal, ticks.stop - 1)))
        return self._tick

    def _global_step(self, tick: int) -> int:
        ticks = self.begin.ticks
        if ticks.counted:
            return ticks.global_step + min(self._optimizer_steps[member] for member in self._roster.active)
        return ticks.global_step + int((tick - ticks.tick) * ticks.steps_per_tick)

    def _masses(self, steps: Mapping[int, int]) -> dict[int, float]:
        gamma = self.extrapolation.gamma if self.extrapolation else self._settings.averaging.gamma
        return {member: mass.mass_of(count, gamma) for member, count in steps.items()}

    def _steps(self) -> dict[int, int]:
        left_out = self.rejected | self._shadows
        return {m: 0 if m in left_out else self.reports[m].window_end.steps for m in self._roster.active}

    def _may_end(self) -> bool:
        return not self._is_past_stop()

    def _is_past_stop(self) -> bool:
        """Once a rank's clock has shown the stop, ending short of it would turn that back, unless the epoch ends."""
        return self._tick >= self.begin.ticks.stop and not self._skipping

    def _look_ahead(self, shares: dict[int, int], spare: float) -> dict[int, int]:
        if not self._overlapped or self._pausing or len(self._roster.active) == 1 == self.begin.ticks.nominal:
            return {}
        if not self._by_speed.allows_steps_ahead(self.ledger.done):
            return {}
        # A rank moves to the next start in its first step after the average, so one must be left.
        kept_back = self.extrapolation is not None
        wanted = {member: self._cadence.look_ahead(member, max(0, n - kept_back)) for member, n in shares.items()}
        # Pinned ranks take no steps ahead, since another rank waits for one of their sources.
        wanted |= dict.fromkeys(wanted.keys() & self._sources.pinned if self._sources else (), 0)
        room = max(0.0, spare - sum(map(self._by_speed.steps_to_keep, wanted)))
        part = min(1.0, room / max(1, sum(wanted.values())))
        self._is_cut = part < 1
        return {member: int(count * part) for member, count in wanted.items()}

    def _describe(
        self, steps: dict[int, int], done: Round | None, scale: float, number: int, fit_started: float, now: float
    ) -> WindowReport:
        assert self.reported_at is not None
        members = self._view.members
        begin = self.begin
        reports = [self.reports[member] for member in members]
        timings = [report.timing for report in reports]
        ranks, mean = (done.ranks, done.mean) if done else ({}, mass.MeanProducts(0.0, 0.0, 0.0))
        products = list(map(ranks.get, members))
        divergence = mass.divergences(products, mean)
        seconds = now - self._planned_at
        reduce_seconds = now - self.reported_at
        overlapped = self._overlapped
        self._cadence.observe(
            {member: report.window_end.steps for member, report in zip(members, reports, strict=True)},
            # `blocked` is the wait for the previous average. If a stop caused that, a longer window would not cure it.
            {
                m: replace(t, blocked=0.0) if self._was_cut and overlapped else t
                for m, t in zip(members, timings, strict=True)
            },
            seconds=seconds,
            reduce_seconds=reduce_seconds,
            divergence=max(divergence),
            overlapped=overlapped,
            done=begin.share_of_fit(self.ledger.done),
            is_equal=self.is_in_step,
            flattening=max(report.flattening for report in reports),
            wanted=self.extrapolation.wanted_steps if self.extrapolation else ANY_LENGTH,
        )
        ahead = [overlapped and not report.window_end.blocking for report in reports]
        counted = zip(reports, steps.values(), strict=True)
        losses = [(report.loss, count) for report, count in counted if count and report.loss is not None]
        waits = [t.blocked if went_on else seconds - t.busy for t, went_on in zip(timings, ahead, strict=True)]
        return WindowReport(
            window=number,
            epoch=begin.stretch.epoch,
            global_step=begin.ticks.global_step,
            time=now - fit_started,
            seconds=seconds,
            reduce_seconds=reduce_seconds,
            window_size=1 if begin.needs.lockstep else self._cadence.window,
            members=members,
            hosts=self._view.hosts,
            steps=tuple(steps.values()),
            mass=tuple(self.masses().values()),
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
