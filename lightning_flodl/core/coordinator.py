"""Holds the state machine of the coordinator, the one process of a run that decides for all ranks.

It forms the cohort, routes its messages and holds its meetings.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from .cohort import arrivals, commands as c, exit_codes, handshake, meetings
from .cohort.membership import OWN_HOST, Admission, Roster, Stage
from .cohort.progress import Steps, WindowProgress
from .cohort.survival import Survival
from .errors import CannotGoOn, takes_no_joiner
from .options import Settings, heartbeat_interval
from .protocol import messages as m, states
from .training.job import Job

# How long a stop waits for the ranks to hand in their window and finish their boundary. A save is waited for besides.
HAND_IN_SECONDS = 10.0
# The key, in the store and in a recovery file, of an epoch's list that no rank could draw again.
LIST = "the epoch's list"


class Received(m.Struct):
    """Tells the coordinator that a message has come from a host."""

    host: int
    message: m.Message


class Lost(m.Struct):
    """Tells the coordinator that its connection to a host has ended."""

    host: int
    cause: str


class Tick(m.Struct):
    """Tells the coordinator that time has passed, so that it checks its deadlines."""


Event = Received | Lost | Tick | m.Stop


class Coordinator:
    """Directs a run from the first host's arrival to its end. `handle` takes an event and returns commands."""

    def __init__(self, admission: Admission, run: str, now: float, *, supervised: bool = True) -> None:
        self.admission = admission
        self.run = run
        self.phase = "waiting"
        self.verdict = ""
        self.exit_code = exit_codes.FINISHED
        self.start_asked = False
        # Says whether the cohort must not form yet, though it has its ranks.
        self.is_held_back: Callable[[], bool] = bool
        self.settings = Settings()
        self.roster = Roster()
        self.outbox = c.Outbox(self.roster)
        self.survival = Survival(self.roster, self.outbox, self._on_loss, supervised)
        self.job: Job | None = None
        self._now = now
        self._opened = now
        self._last_beat = now
        self._numbers = itertools.count(1)
        self._store = meetings.Store()
        self._description: m.Describe | None = None
        self._stopping: tuple[m.Stop, float] | None = None
        self._is_training = False
        self._saving: int | None = None
        self._saved_at = now
        self._fault_is_lasting = False
        self._progress = WindowProgress()
        self._reminder = arrivals.Reminder()
        self._awaits_earlier_hosts = False

    @property
    def over(self) -> bool:
        return self.phase in ("done", "stopped", "failed")

    @property
    def stopping(self) -> bool:
        return self._stopping is not None or self.survival.shutdown is not None

    @property
    def shown_phase(self) -> str:
        """The phase for `status` and the page, where a run that is on its way to a stop is "stopping"."""
        return "stopping" if self.stopping and not self.over else self.phase

    @property
    def gathering(self) -> bool:
        return self.phase in ("waiting", "staging")

    @property
    def awaited(self) -> str:
        """Words whom the run waits for before it can train. It is empty once the first Trainer call has begun."""
        if self.gathering:
            return (
                arrivals.EARLIER_HOSTS if self._awaits_earlier_hosts else arrivals.to_join(self.admission, self.roster)
            )
        return arrivals.to_reach_trainer(self.roster) if self.phase == "forming" and not self.stopping else ""

    def window_steps(self) -> dict[int, Steps]:
        """How far each member has come in the window that is under way. It is empty if there is none."""
        return self._progress.of(self.roster.active) if self.job and self.job.segment else {}

    def handle(self, event: Event, now: float) -> list[c.Command]:
        self._now = now
        if not self.over:
            for action in (partial(self._on_event, event), self._advance):
                try:
                    action()
                except CannotGoOn as error:
                    if self.survival.shutdown is None:
                        # A signal that reaches every process also kills some, and it stays the reason.
                        stop = self._stopping[0] if self._stopping else m.Stop(error.reason, str(error))
                        text = stop.text if stop.text == str(error) else f"{stop.text}\nMeanwhile: {error}"
                        self.job = None
                        self._stopping = None
                        self.survival.shut_down(stop.reason, text, now)
            self._wind_down()
            if isinstance(event, Tick):
                self._tell_of_wait()
        elif isinstance(event, Received):
            states.PAST.ignore(event.message)
        commands = self.outbox.take()
        self._progress.note_plans(commands)
        return commands

    def _on_event(self, event: Event) -> None:
        hosts = self.roster.hosts
        match event:
            case Received(host, message) if host in hosts:
                hosts[host].heard = self._now
                self.survival.standstill.hear(host, message, self._now)
                if (states.HALTING_HOST if self.survival.shutdown else states.HOST).accepts(message):
                    self._on_host_message(host, message)
            case Received(host, m.Hello() as hello):
                name = self.roster.add_host(host, hello, self._now).name
                self.outbox.put(c.Send(host, m.Admitted(host, name, self.run, self.admission.overrides)))
                self.outbox.put(c.Note("host", f"{name} joined with {len(hello.devices)} rank(s)"))
            case Received(_, message):
                states.PAST.ignore(message)
            case Tick():
                self._on_tick()
            case Lost(host, cause) if host in hosts:
                self.survival.lose_host(host, cause)
            case m.Stop():
                self._stopping = self._stopping or (event, self._now)

    def _on_tick(self) -> None:
        survival = self.survival
        timeout = self.settings.resilience.heartbeat_timeout
        for host in list(self.roster.hosts.values()):
            if self._now - host.heard > timeout:
                survival.lose_host(host.id, f"its host sent no heartbeat for {timeout:g} s")
        if self._now - self._last_beat >= heartbeat_interval(timeout):
            self._last_beat = self._now
            self.outbox.put(*[c.Send(host, m.Beat(timeout)) for host in self.roster.hosts])
        survival.check_standstill(self._now, self.job.awaited() if self.job else ())
        for member in survival.shutdown.stuck(self._now) if survival.shutdown else ():
            survival.evict(member)

    def _tell_of_wait(self) -> None:
        admission = self.admission
        awaited = self.awaited
        is_for_joins = self.gathering and not self._awaits_earlier_hosts
        lacks_own_host = OWN_HOST in admission.expected and not any(h.hello.local for h in self.roster.hosts.values())
        if self._reminder.is_due(awaited, self._now, is_usual=lacks_own_host or not is_for_joins):
            limit = arrivals.time_limit(admission, self.roster.slots, self._now - self._opened) if is_for_joins else ""
            self.outbox.put(c.Note("host", f"waiting for {awaited}; {limit}" if limit else f"waiting for {awaited}"))

    def _on_loss(self, member: int, position: int) -> None:
        self._store.apply(m.StoreOp("set", f"lost {member}"))  # Ends the waits for its messages.
        self.roster.move_all(Stage.SERVED, Stage.ASKING)
        if self.job:
            self.job.lose(member, position)

    def _on_host_message(self, host: int, message: m.Message) -> None:
        match message:
            case m.FromRanks(items):
                for member, item in items:
                    if self._state_of(member, host).accepts(item):
                        self._on_rank_message(member, item)
            case m.Staged() | m.Spoiled() if self.job:
                self.job.take(host, message)
            case m.Beat(pulses=pulses, steps=steps):
                self._progress.hear(steps)
                for member, (activity, seconds) in pulses.items():
                    self.survival.check_stall(member, activity, seconds)
                    if self.job and activity == m.PAUSED:
                        self.job.excuse()
            case m.Exited() if message.member in self.roster.members:
                self.survival.on_exit(message)
            case m.Vacancy(slot):
                self.roster.hosts[host].vacant.append(slot)
            case m.Fail(text=text, reason=reason):
                raise CannotGoOn(reason, f"The agent on {self.roster.hosts[host].name} failed: {text}")
            case m.Leave():
                for member in self.roster.on_host(host):
                    self._on_rank_message(member, message)
            case _:
                states.PAST.ignore(message)

    def _state_of(self, member: int, host: int) -> states.State[m.Message]:
        if member not in self.roster.members or self.roster.members[member].host != host:
            return states.PAST
        if member in self.roster.joining:
            return states.JOINING_MEMBER
        if shutdown := self.survival.shutdown:
            return states.RELEASED_MEMBER if shutdown.released else states.HALTING_MEMBER
        return states.WORKING_MEMBER if self.job else states.STARTING_MEMBER

    def _on_rank_message(self, member: int, item: m.Message) -> None:
        roster = self.roster
        shutdown = self.survival.shutdown
        match item:
            case m.Report() | m.Staged() | m.Broken() if self.job:
                self.job.take(member, item)
            case m.Gather() | m.Seed() | m.Pool() | m.Begin() | m.Configure():
                roster.requests[member] = item
            case m.StoreOp():
                self.outbox.tell([member], m.Answer(self._store.apply(item)))
            case m.Wrote() | m.Dropped() | m.Discard() | m.Restart() | m.Logging():
                self.outbox.put(c.FileWork(roster.members[member], item))
            case m.Describe() if member not in roster.joining:
                self._description = item
            case m.Describe(signature) if self._description:
                sides = (self._description.signature, signature, "the cohort", roster.name(member))
                if warning := handshake.differences(*sides, soft=True):
                    self.outbox.put(c.Note("warning", warning))
                if error := handshake.mismatch(*sides):
                    self.survival.dismiss(member, "mismatch", error)
                else:
                    roster.move(member, Stage.ASKING)
            case m.Prepared():
                roster.move(member, Stage.READY)
            case m.JobDone():
                roster.busy.discard(member)
                if not roster.busy:
                    self._is_training = False
                    self.outbox.put(c.CloseRoot())
            case m.Account():
                self.outbox.put(item)
            case m.Doing(activity):
                self._saving = member if activity == "checkpoint" else None
                self.outbox.put(c.RecordWork(member, item))
            case m.Device() | m.Evaluated() | m.WillValidate() | m.ValidationCost() | m.SumUp():
                self.outbox.put(c.RecordWork(member, item))
            case m.Stop():
                self._on_event(item)
            case m.Leave() if member in roster.joining:
                self.survival.dismiss(member, "left", f"{roster.name(member)} left before it had joined")
            case m.Leave():
                roster.leaving.add(member)
            case m.Fail():
                self._fault_is_lasting |= item.lasting and not item.machine
                self.survival.on_failure(member, item, stopping=self.stopping)
            case m.Halted(can_save) if shutdown:
                shutdown.can_save[member] = can_save
            case m.Saved(path) if shutdown and member == shutdown.saver:
                shutdown.saved(member, path)
            case _:
                states.PAST.ignore(item)

    def _advance(self) -> None:
        if self.gathering:
            self._form()
            return
        roster = self.roster
        segment = self.job.segment if self.job else None
        if not roster.active:
            return
        if self.job and self.job.sign:
            for member in roster.joining:
                self.survival.dismiss(member, "mismatch", takes_no_joiner(self.job.sign, roster.name(member)))
        if segment and (self._stopping or roster.at(Stage.ASKING, Stage.READY) or roster.leaving):
            segment.pause()
        if self._saving in roster.active:
            self._saved_at = self._now
        requests = meetings.complete(roster, segment.reports if segment else ()) if roster.requests else {}
        if self._stopping and self._stop_is_due(self._stopping[1], requests):
            raise CannotGoOn(self._stopping[0].reason, self._stopping[0].text)
        if requests:
            self._meet(requests)
        if self.job:
            self.job.advance(self._now)
            if self._description:
                self._seat_late_hosts(self._description)

    def _stop_is_due(self, asked_at: float, requests: dict[int, m.Request]) -> bool:
        """A stop that cannot wait for a stopping point costs the boundary, which a resume then runs again."""
        if not self._is_training or any(map(meetings.is_stopping_point, requests.values())):
            return True
        return self._now - max(asked_at, self._saved_at) > HAND_IN_SECONDS

    def _form(self) -> None:
        roster = self.roster
        admission = self.admission
        ranks = self.roster.slots
        hosts = sorted(roster.hosts.values(), key=lambda host: (not host.hello.local, host.hello.order))
        names = (OWN_HOST if host.hello.local else host.hello.name for host in hosts)
        self.phase = admission.phase(ranks, names, self._now - self._opened, self.start_asked)
        self._awaits_earlier_hosts = self.phase == "forming" and self.is_held_back()
        if self._awaits_earlier_hosts:
            self.phase = "waiting"
        missing = arrivals.listed(arrivals.missing_hosts(admission, roster))
        if self._stopping:
            stop = self._stopping[0]
            self._end(exit_codes.of_reason(stop.reason), f"{stop.text} Training had not begun.")
        elif self.phase == "failed":
            text = f"Only {ranks} of at least {admission.min_ranks} rank(s) joined within {admission.timeout:g} s."
            text += f" Nothing was heard from {missing}." if missing else ""
            fix = "Check that the other hosts reach this port, or raise --join-timeout."
            self._end(exit_codes.CUT_SHORT, f"{text} {fix}")
        elif self.phase == "forming":
            for host in hosts:
                while host.vacant:
                    roster.add_member(host)
            roster.first_size = ranks
            view = roster.view()
            for member in roster.members.values():
                self.outbox.put(c.Send(member.host, m.Seat(member=member.id, slot=member.slot, view=view)))
            without = f", without {missing}" if missing else ""
            self.outbox.put(c.Note("start", f"starting {ranks} rank(s) on {len(hosts)} host(s){without}"))

    def _seat_late_hosts(self, cohort: m.Describe) -> None:
        for host in self.roster.hosts.values():
            while host.vacant:
                member = self.roster.add_member(host, is_late=True)
                view = self.roster.view([member.id])
                seat = m.Seat(member=member.id, slot=member.slot, view=view, joining=True)
                self.outbox.put(c.Send(host.id, replace(seat, call=cohort.call)))

    def _meet(self, requests: dict[int, m.Request]) -> None:
        roster = self.roster
        match first := requests[roster.active[0]]:
            case m.Gather():
                self._gather(cast(dict[int, m.Gather], requests), first)
            case m.Configure(settings):
                self._is_training = False
                self._fault_is_lasting = False
                self._saving = None
                self.survival.open_job(settings, fits=first.fit > 0)
                self.settings = settings
                self.phase = "training"
                self.job = Job(settings, roster, self.outbox, self._numbers, self._now)
                roster.busy = set(roster.active)
                self._description = None
                self.outbox.put(first)
            case m.Seed() if self.job:
                self.job.seeds = cast(dict[int, m.Seed], requests)
            case m.Pool() if self.job:
                self.job.pool(cast(dict[int, m.Pool], requests))
            case m.Begin() if self.job:
                begins = cast(dict[int, m.Begin], requests)
                if drawn := self._store.apply(m.StoreOp("get", LIST)):
                    begins[roster.active[0]] = replace(first, progress=first.progress | {LIST: drawn.decode()})
                self._is_training = True
                self.job.begin(begins, self._now)

    def _gather(self, gathers: dict[int, m.Gather], first: m.Gather) -> None:
        roster = self.roster
        fresh = []
        asking = roster.move_all(Stage.ASKING, Stage.SERVED) if first.admit else []
        if first.admit:
            leaving = [member for member in roster.active if member in roster.leaving]
            if leaving:
                self.survival.check_quorum(f"{roster.name(leaving[0])} was told to leave", without=len(leaving))
            for member in leaving:
                self.survival.dismiss(member, "left", f"{roster.name(member)} handed in its work and left")
            for member in (fresh := roster.at(Stage.READY)):
                roster.move(member, Stage.FRESH)
                self.outbox.put(c.Note("join", f"{roster.name(member)} joined the cohort", len(roster.active) - 1))
        parts = {member: gather.data for member, gather in gathers.items()}
        view = roster.view() if first.regroup else None
        self.outbox.tell(roster.active, m.Gathered(parts, view, tuple(fresh), tuple(asking)))

    def _wind_down(self) -> None:
        if shutdown := self.survival.shutdown:
            shutdown.advance(self._now)
        if not self.over and not self.gathering and not self.roster.active:
            self._end(self._exit_code(), shutdown.text if shutdown else self.survival.unfinished)

    def _exit_code(self) -> int:
        survival = self.survival
        if survival.shutdown is None:
            if not survival.unfinished:
                return exit_codes.FINISHED
            return exit_codes.FAULT if survival.script_failed else exit_codes.CUT_SHORT
        reason = survival.shutdown.reason
        is_refusal = reason == "min_ranks" and survival.was_refused
        if is_refusal or (self._fault_is_lasting and reason not in exit_codes.ASKED):
            return exit_codes.FAULT
        return exit_codes.of_reason(reason)

    def _end(self, code: int, text: str) -> None:
        ok = code == exit_codes.FINISHED
        was_asked = code in exit_codes.ASKED.values()
        self.phase = "done" if ok else "stopped" if was_asked else "failed"
        self.verdict = text
        self.exit_code = code
        self.outbox.put(*[c.Send(host, m.Finish(ok, text, code)) for host in self.roster.hosts])
