"""Holds the state machine of the agent, the process that starts and watches the ranks on one host.

It seats the host's ranks, routes their messages, and decides when one is gone.
"""

import signal
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from .cohort.standstill import LATE_SECONDS
from .options import Resilience, heartbeat_interval
from .protocol import messages as m, states

# How long ranks have to save and exit once nothing else is asked of them.
EXIT_SECONDS = 30.0
SAVE_SECONDS = 600.0
Signal = Enum("Signal", "KILL INTERRUPT")


class Sighting(m.Struct, kw_only=True):
    """Records what the agent's I/O shell sees of a rank's process at one moment.

    Once the process has ended, `ending` has the cause and the exit code. It is `blocked` while its output is held up.
    `steps` has the window of its last step, and the steps that it has taken in that window.
    """

    ending: tuple[str, int | None] | None = None
    stopped: bool = False
    blocked: bool = False
    beats: int = -1
    activity: int = m.PATIENT
    steps: tuple[int, int] = (0, 0)


class ToRank(m.Struct):
    """Tells the agent's I/O shell to send a message to the rank at the connection `peer`."""

    peer: bytes
    message: m.Message


class Act(m.Struct):
    """Tells the agent's I/O shell to do something with a member's process.

    That is to start it on its `Seat`, watch or signal it, report its exit, or see to its memory and files.
    """

    member: int
    on: m.Seat | m.Attach | m.Share | m.Put | m.Get | m.JobDone | Signal | m.Exited


# Reduce and Chunk are for the relay, Part and Uploaded for bulk transfers, and any other message for the coordinator.
Instruction = ToRank | Act | m.Message


@dataclass
class Rank:
    """Holds what the agent knows of one rank on its host.

    A `child` is started by the agent. Any other is the user's own process, which the agent only watches.
    """

    seat: m.Seat
    rank: int
    child: bool
    vital: bool
    progressed_at: float
    running_at: float
    beats: int = -1
    peer: bytes | None = None
    backlog: list[m.Message] = field(default_factory=list)
    dismissed: bool = False
    late: bool = False
    interrupted: bool = False
    kill_at: float | None = None


class Agent:
    """Seats the ranks of one host, routes their messages to and from the coordinator, and notices when one is gone.

    Each public method is an event, and leaves its `instructions` for the I/O shell to take.

    `children` says for each slot whether the agent starts that rank itself. With `vital`, the run cannot outlive the
    process in slot 0. `address` is empty on the coordinator's own host. With `lost_coordinator`, the `verdict` is this
    agent's own, and the run may be going on without this host.
    """

    def __init__(
        self, admitted: m.Admitted, children: Sequence[bool], now: float, *, vital: bool, address: str, restarts: int
    ) -> None:
        self.instructions: deque[Instruction] = deque()
        self.ranks: dict[int, Rank] = {}
        self.verdict: m.Finish | None = None
        self.lost_coordinator = False
        self.leaving = False
        self._ended_cleanly = False
        self._admitted = admitted
        self._children = children
        self._vital = vital
        self._address = address
        self._restarts = restarts
        self._vacancies = len(children)
        self._unseated: dict[int, tuple[bytes, m.Attach]] = {}
        self._members: dict[bytes, int] = {}
        self._unreported: set[int] = set()
        self._awaited: set[int] = set()
        self._slowest = -1
        self._following: m.Reduce | None = None
        self._held: list[tuple[int, m.Message]] = []
        self.timeout = Resilience().heartbeat_timeout
        self._heard = now
        self._last_beat = now
        self._last_message = now
        self._data_came = False

    @property
    def over(self) -> bool:
        """With its ranks gone, an agent waits for the run's verdict unless they left or failed on their own."""
        waits = self._vacancies or (self._ended_cleanly and not self.leaving)
        return not self.ranks and (self.verdict is not None or not waits)

    def hear(self, when: float) -> None:
        """Note a sign of life from the coordinator, such as part of a message."""
        self._heard = max(self._heard, when)

    def from_rank(self, peer: bytes, message: m.Message) -> None:
        member = self._members.get(peer)
        if member is None:
            if states.UNSEATED_RANK.accepts(message):
                self._unseated[message.slot] = (peer, message)
                self._welcome()
        elif isinstance(message, m.Share | m.Put | m.Get):
            self.instructions.append(Act(member, message))
        elif isinstance(message, m.Bye):
            if not self.ranks[member].child:  # A child's exit code will say more.
                self._on_exit(member, message.error or "its script ended", int(bool(message.error)))
        else:
            if isinstance(message, m.JobDone):
                self.instructions.append(Act(member, message))
            elif isinstance(message, m.Fail) and message.reason == "device":
                self.ranks[member].dismissed = True  # Another try would find the same device.
            # A host's reports go up as one message, which keeps the coordinator's work per window small.
            self._held.append((member, message))
            if not isinstance(message, m.Report):
                self._awaited.discard(member)
                return self.send_up()
            self._slowest = member
            self._unreported.discard(member)
            self._awaited.discard(member)
            if not self._awaited or message.window_end.pause or message.window_end.exhausted:
                self.send_up()
            if self._following and not self._unreported:
                self.instructions.append(self._following)
                self._following = None

    def from_coordinator(self, message: m.Message, now: float) -> None:
        self._heard = now
        self._last_message = now
        if not (states.PAST if self.verdict else states.AGENT).accepts(message):
            return
        match message:
            case m.Chunk() | m.Part() | m.Uploaded():
                self._data_came = True
                self.instructions.append(message)
            case m.Reduce(lane=lane):
                self._following = self._following if lane else None
                self.instructions.append(message)
            case m.Commit(plans=plans, lane=lane) if lane:
                for member in plans:
                    self._send_down(member, replace(message, plans={member: None}), now)
            case m.Commit(plans=plans, following=following):
                self._unreported = {member for member, plan in plans.items() if plan}
                self._awaited = self._unreported & self.ranks.keys()
                # A round with a group is the ranks' to carry out, and any other the relay's.
                self._following, for_ranks = (None, following) if following and following.group else (following, None)
                for member in sorted(plans, key=self._slowest.__ne__):  # All wait for the slowest: it is first.
                    self._send_down(member, replace(message, plans={member: plans[member]}, following=for_ranks), now)
            case m.ToRanks(members, item):
                for member in members:
                    self._send_down(member, item, now)
            case m.Beat(timeout):
                self.timeout = timeout
            case m.Seat(member=member, slot=slot, view=view):
                vital = self._vital and slot == 0
                self.ranks[member] = Rank(message, view.members.index(member), self._children[slot], vital, now, now)
                self._vacancies -= 1
                self.instructions.append(Act(member, message))
                self._welcome()
            case m.Evict(member) if rank := self.ranks.get(member):
                # The user's own process is made to raise in its Trainer call, and killed only if that does not work.
                rank.dismissed = True
                rank.interrupted = not rank.child and rank.peer is not None
                self.instructions.append(Act(member, Signal.INTERRUPT if rank.interrupted else Signal.KILL))
                rank.kill_at = now + EXIT_SECONDS if rank.interrupted else rank.kill_at
            case m.Finish():
                self._finish(message, None, now)
            case _:
                states.PAST.ignore(message)

    def not_started(self, member: int, error: str) -> None:
        self.ranks[member].dismissed = True  # Another try would fail alike.
        self._on_exit(member, f"it could not be started ({error})", 127)

    def lose_coordinator(self, cause: str, now: float) -> None:
        if self.verdict is None:
            self.lost_coordinator = True
            able = [rank for rank in self.ranks.values() if rank.peer is not None and rank.kill_at is None]
            # There is only one try, so it goes to a rank that is seen to run, if there is one.
            running = [rank for rank in able if now - rank.progressed_at <= LATE_SECONDS]
            saver = min(running or able, key=lambda rank: rank.rank, default=None)
            self._finish(m.Finish(False, f"The coordinator is lost to {self._admitted.name}: {cause}."), saver, now)

    def tick(self, sightings: Mapping[int, Sighting], now: float, *, leave: bool, abandoned: bool) -> None:
        """Check on each rank's process and on the coordinator, and send a heartbeat if one is due.

        With `abandoned`, no one else will start a rank on this host any more.
        """
        # Ctrl-Z stops the processes that the user started. On the coordinator's host, that pauses the whole run.
        own = [sightings[member].stopped for member, rank in self.ranks.items() if not rank.child]
        suspended = bool(own) and all(own) and not self._address
        for member, rank in list(self.ranks.items()):
            if suspended or not sightings[member].stopped:
                rank.running_at = now
            if ending := sightings[member].ending:
                self._on_exit(member, *ending)
            elif abandoned and not (rank.child or rank.vital or rank.peer):
                self._on_exit(member, "the process that was to start it has ended", 1)
            elif now - rank.running_at > self.timeout:
                self.instructions.append(Act(member, Signal.KILL))
                self._on_exit(member, f"its process was frozen for {self.timeout:g} s", -signal.SIGKILL)
            elif rank.kill_at is not None and now > rank.kill_at:
                if rank.child or rank.interrupted:
                    self.instructions.append(Act(member, Signal.KILL))
                else:
                    self._on_exit(member, "it was dismissed", 1)
        if self.verdict is not None:
            return
        if leave and not self.leaving:
            self.leaving = True
            self._vacancies = 0
            self.send_up(m.Leave())
        if abandoned and not self.ranks:
            self._vacancies = 0
        if now - self._heard > self.timeout:
            self.lose_coordinator(f"it sent no heartbeat for {self.timeout:g} s", now)
        elif now - self._last_beat >= heartbeat_interval(self.timeout):
            self._last_beat = now
            pulses = {}
            for member, rank in self.ranks.items():
                paused = suspended or sightings[member].blocked
                if paused or sightings[member].beats != rank.beats:
                    rank.beats = sightings[member].beats
                    rank.progressed_at = now
                # A frozen rank is this agent's to kill, after which the run goes on. It must not count as stuck first.
                seconds = max(0.0, rank.running_at - rank.progressed_at)
                pulses[member] = (m.PAUSED if paused else sightings[member].activity, seconds)
            moving = self._data_came or now - self._last_message > LATE_SECONDS
            self._data_came = False
            steps = {member: sightings[member].steps for member in self.ranks}
            self.send_up(m.Beat(pulses=pulses, moving=moving, steps=steps))

    def send_up(self, *instructions: Instruction) -> None:
        """Queue these instructions, after the ranks' messages that were held back for the coordinator."""
        if self._held:
            self.instructions.append(m.FromRanks(tuple(self._held)))
            self._held = []
        self.instructions += instructions

    def _send_down(self, member: int, message: m.Message, now: float) -> None:
        if (rank := self.ranks.get(member)) is None:
            return states.PAST.ignore(message)
        match message:
            case m.Commit(outcome=m.Outcome(view=view)) | m.Gathered(view=view) | m.Configured(view=view) if view:
                rank.rank = view.members.index(member) if member in view.members else rank.rank
            case m.Abort(alone=True):
                rank.kill_at = now + (SAVE_SECONDS if message.save else EXIT_SECONDS)
                rank.dismissed |= message.reason != "failure"
                rank.late = message.reason == "late"
        if rank.peer is None:
            rank.backlog.append(message)
        else:
            self.instructions.append(ToRank(rank.peer, message))

    def _welcome(self) -> None:
        run = self._admitted.run
        address = self._address
        for member, rank in self.ranks.items():
            if rank.peer is None and rank.seat.slot in self._unseated:
                rank.peer, attach = self._unseated.pop(rank.seat.slot)
                self._members[rank.peer] = member
                welcome = m.Welcome(seat=rank.seat, run=run, local=not address, vital=rank.vital, address=address)
                self.instructions.append(Act(member, attach))
                self.instructions += [ToRank(rank.peer, message) for message in (welcome, *rank.backlog)]

    def _on_exit(self, member: int, cause: str, code: int | None) -> None:
        rank = self.ranks.pop(member)
        attached = self._members.pop(rank.peer or b"", None) is not None
        self._awaited.discard(member)
        self._ended_cleanly |= code == 0
        self.send_up(Act(member, m.Exited(member=member, cause=cause, code=code, attached=attached, vital=rank.vital)))
        restarts = code != 0 and self._restarts > 0 and not rank.dismissed
        if rank.child and (restarts or rank.late) and not (self.leaving or self.verdict):
            self._restarts -= restarts
            self._vacancies += 1
            self.send_up(m.Vacancy(rank.seat.slot))

    def _finish(self, verdict: m.Finish, saver: Rank | None, now: float) -> None:
        self.verdict = verdict
        abort = m.Abort(reason="coordinator", text=verdict.text, alone=True)
        self.instructions += [ToRank(peer, abort) for peer, _ in self._unseated.values()]
        for member, rank in self.ranks.items():
            if rank.child and (rank.peer is None or (rank.seat.joining and verdict.ok)):
                self.instructions.append(Act(member, Signal.KILL))
            elif rank.kill_at is None:
                self._send_down(member, replace(abort, save=rank is saver), now)
