"""The coordinator's state machine: it forms the cohort, routes its messages and holds its meetings."""

from __future__ import annotations

import itertools
from typing import Any

from .cohort import commands as c
from .cohort import handshake, meetings
from .cohort.membership import OWN_HOST, Admission
from .cohort.shutdown import Shutdown
from .options import heartbeat_interval
from .protocol import messages as m
from .survival import Survival
from .training.job import CannotGoOn, Job

# How long a stop waits for the ranks to hand in their window.
HAND_IN_SECONDS = 10.0


class Coordinator(Survival):
    def __init__(self, admission: Admission, run: str, now: float, *, supervised: bool = True) -> None:
        super().__init__(supervised=supervised)
        self.phase = "waiting"
        self.verdict = ""
        self.admission = admission
        self._run = run
        self._now = self._opened = self._beaten = now
        self._asked = False
        self._numbers = itertools.count(1)
        self._store = meetings.Store()
        self._description: m.Describe | None = None
        self._stopping: tuple[c.StopAsked, float] | None = None

    @property
    def over(self) -> bool:
        return self.phase in ("done", "failed")

    @property
    def stopping(self) -> bool:
        return self._stopping is not None or self.shutdown is not None

    @property
    def gathering(self) -> bool:
        return self.phase in ("waiting", "staging")

    def handle(self, event: c.Event, now: float) -> list[c.Command]:
        self._now = now
        if not self.over:
            for action in (lambda: self._on_event(event), self._advance):
                try:
                    action()
                except CannotGoOn as error:
                    self._abort(error.reason, str(error))
            self._wind_down()
        commands, self.roster.commands = self.roster.commands, []
        return commands

    def heard(self, host: int, now: float) -> None:
        if host in self.roster.hosts:
            self.roster.hosts[host].heard = now

    def _on_event(self, event: c.Event) -> None:
        match event:
            case c.Received(host, message) if host in self.roster.hosts:
                self.heard(host, self._now)
                self._on_host_message(host, message)
            case c.Tick():
                self._on_tick()
            case c.Arrived(host, hello):
                self._on_arrival(host, hello)
            case c.Lost(host, cause) if host in self.roster.hosts:
                self.lose_host(host, cause)
            case c.StartAsked():
                self._asked = True
            case c.StopAsked():
                self._stopping = self._stopping or (event, self._now)

    def _on_arrival(self, host: int, hello: m.Hello) -> None:
        name = self.roster.add_host(host, hello, self._now).name
        self.emit(c.Send(host, m.Admitted(host, name, self._run)))
        self.emit(c.Note("host", f"{name} joined with {len(hello.devices)} rank(s)"))

    def _on_tick(self) -> None:
        timeout = self.settings.resilience.heartbeat_timeout
        for host in list(self.roster.hosts.values()):
            if self._now - host.heard > timeout:
                self.lose_host(host.id, f"its host sent no heartbeat for {timeout:g} s")
        if self._now - self._beaten >= heartbeat_interval(timeout):
            self._beaten = self._now
            self.roster.commands += [c.Send(host, m.Beat(timeout)) for host in self.roster.hosts]
        for member in self.shutdown.stuck(self._now) if self.shutdown else ():
            self.evict(member)

    def _on_host_message(self, host: int, message: Any) -> None:
        members, job = self.roster.members, self.job
        match message:
            case m.FromRanks(items):
                for member, item in items:
                    if member in members and members[member].host == host:
                        self._on_rank_message(member, item)
            case m.Staged() if job and job.round:
                job.round.staged(host, message)
            case m.Spoiled(number, spoiled) if job and job.round and job.round.number == number:
                job.reject(spoiled)
            case m.Beat(pulses=pulses):
                for member, (activity, seconds) in pulses.items():
                    self.check_stall(member, activity, seconds)
            case m.Exited() if message.member in members:
                self.on_exit(message)
            case m.Vacancy(slot) if not self.shutdown:
                self.roster.hosts[host].vacant.append(slot)
            case m.Fail(text=text, reason=reason):
                raise CannotGoOn(reason, f"The agent on {self.roster.hosts[host].name} failed: {text}")
            case m.Leave():
                for member in self.roster.on_host(host):
                    self._on_rank_message(member, message)

    def _on_rank_message(self, member: int, item: Any) -> None:
        job, shutdown = self.job, self.shutdown
        match item:
            case m.Report() if job:
                job.report(member, item)
            case m.StoreOp():
                self.roster.tell([member], m.Answer(self._store.apply(item)))
            case _ if member not in self.roster.active:
                self._on_joiner_message(member, item)
            case m.Gather() | m.Seed() | m.Begin() if not shutdown:
                self.requests[member] = item
            case m.Configure() if not shutdown or shutdown.released:
                self.requests[member] = item
            case m.Staged() if job and job.round:
                job.round.staged(member, item)
            case m.Broken() if job:
                job.broken(item)
            case m.Describe():
                self._description = item
            case m.JobDone():
                self.busy.discard(member)
            case m.Stop(reason, text):
                self._on_event(c.StopAsked(reason, text))
            case m.Leave():
                self.roster.leaving.add(member)
            case m.Fail():
                self.on_failure(member, item)
            case m.Halted(can_save) if shutdown:
                shutdown.halted(member, can_save)
            case m.Saved(path) if shutdown:
                shutdown.saved(member, path)

    def _on_joiner_message(self, member: int, item: Any) -> None:
        if isinstance(item, m.Describe) and self._description is not None:
            sides = (self._description.signature, item.signature, "the cohort", self.roster.name(member))
            if warning := handshake.differences(*sides, soft=True):
                self.emit(c.Note("warning", warning))
            if error := handshake.mismatch(*sides):
                self.dismiss(member, "mismatch", error)
            else:
                self.roster.ready.add(member)
        elif isinstance(item, m.Fail):
            self.dismiss(member, "exception", f"{self.roster.name(member)} could not start: {item.text}")
        elif isinstance(item, m.Leave):
            self.dismiss(member, "left", f"{self.roster.name(member)} left before it had joined")

    def _abort(self, reason: str, text: str) -> None:
        if self.shutdown is None:
            self.job, self._stopping = None, None
            self.requests.clear()
            for member in self.roster.joining():
                self.evict(member)
            self.shutdown = Shutdown(reason, text, self.roster, self._now)

    def _advance(self) -> None:
        if self.gathering:
            self._form()
            return
        roster, job = self.roster, self.job
        if not roster.active:
            return
        if job and job.segment and (self._stopping or roster.ready or roster.leaving):
            job.segment.pause()
        if self._stopping:
            stop, since = self._stopping
            if not (job and job.segment) or self._now - since > HAND_IN_SECONDS:
                raise CannotGoOn(stop.reason, stop.text)
        if self.requests:
            self._meet()
        if self.job:
            self.job.advance(self._now)
        self._seat_late_hosts()

    def _form(self) -> None:
        roster, admission = self.roster, self.admission
        hosts = sorted(roster.hosts.values(), key=lambda host: (not host.hello.local, host.hello.order))
        ranks = sum(len(host.hello.devices) for host in hosts)
        names = (OWN_HOST if host.hello.local else host.hello.name for host in hosts)
        self.phase = admission.phase(ranks, names, self._now - self._opened, self._asked)
        if self._stopping:
            self._end(False, f"{self._stopping[0].text} Training had not begun.")
        elif self.phase == "failed":
            self._end(
                False,
                f"Only {ranks} of at least {admission.min_ranks} rank(s) joined within {admission.timeout:g} s. "
                "Check that the other hosts reach this port, or raise --join-timeout.",
            )
        elif self.phase == "forming":
            for host in hosts:
                roster.active += [roster.add_member(host.id, slot).id for slot in host.vacant]
                host.vacant = []
            self.first_size, view = ranks, roster.view()
            for member in roster.members.values():
                self.emit(c.Send(member.host, m.Seat(member.id, member.slot, view)))
            self.emit(c.Note("start", f"starting {ranks} rank(s) on {len(hosts)} host(s)"))

    def _seat_late_hosts(self) -> None:
        if self._description is None or self.job is None:
            return
        for host in self.roster.hosts.values():
            while host.vacant:
                member = self.roster.add_member(host.id, host.vacant.pop(0))
                view = self.roster.view([member.id])
                self.emit(c.Send(host.id, m.Seat(member.id, member.slot, view, True, self._description.broadcasts)))

    def _meet(self) -> None:
        roster, job, requests = self.roster, self.job, self.requests
        reported = job.segment.reports.keys() if job and job.segment else set()
        if len(requests) < len(roster.active):
            if len(requests.keys() | reported) == len(roster.active):
                raise CannotGoOn("deadlock", meetings.describe_deadlock(roster, requests))
            return
        if not meetings.agree(requests.values()):
            raise CannotGoOn("deadlock", meetings.describe_deadlock(roster, requests))
        ordered: dict[int, Any] = {member: requests[member] for member in roster.active}
        self.requests = {}
        first = ordered[roster.active[0]]
        if isinstance(first, m.Gather):
            self._gather(ordered, first)
        elif isinstance(first, m.Configure):
            if self.script_ended:
                raise CannotGoOn("script", "The script's own process has ended, and the other ranks cannot go on.")
            for member in roster.joining():
                self.dismiss(member, "late", f"the cohort finished its `fit` before {roster.name(member)} was ready")
            self.settings, self.shutdown, self.phase = first.settings, None, "training"
            self.job = Job(first.settings, roster, self._numbers, self._now)
            self.busy, self._description = set(roster.active), None
            self.emit(c.OpenJob(first, roster.host_of(roster.active[0]).hello.local, tuple(roster.active)))
        elif job and isinstance(first, m.Seed):
            job.seed(ordered)
        elif job:
            job.begin(ordered, self._now)

    def _gather(self, gathers: dict[int, m.Gather], first: m.Gather) -> None:
        roster = self.roster
        fresh = []
        if first.admit:
            leaving = [member for member in roster.active if member in roster.leaving]
            if leaving:
                self.check_quorum(f"{roster.name(leaving[0])} was told to leave", without=len(leaving))
            for member in leaving:
                self.dismiss(member, "left", f"{roster.name(member)} handed in its work and left")
            fresh = sorted(roster.ready)
            roster.fresh.update(fresh)
            roster.ready.clear()
            for member in fresh:
                roster.active.append(member)
                self.busy.add(member)
                self.emit(c.Note("join", f"{roster.name(member)} joined the cohort", len(roster.active) - 1))
        parts = {member: gather.data for member, gather in gathers.items()}
        roster.tell(roster.active, m.Gathered(parts, roster.view() if first.regroup else None, tuple(fresh)))

    def _wind_down(self) -> None:
        if self.shutdown:
            self.shutdown.advance(self._now)
        if not self.over and not self.gathering and not self.roster.active:
            self._end(self.shutdown is None, self.shutdown.text if self.shutdown else "")

    def _end(self, ok: bool, text: str) -> None:
        self.phase, self.verdict = "done" if ok else "failed", text
        self.roster.commands += [c.Send(host, m.Finish(ok, text)) for host in self.roster.hosts]
