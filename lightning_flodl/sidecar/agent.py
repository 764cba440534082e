"""The agent: one per host, it starts and watches the ranks, and carries their messages and the relay's."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from dataclasses import replace
from typing import Any

import zmq

from ..core.options import Resilience, heartbeat_interval
from ..core.protocol import messages as m
from ..core.version import __version__
from ..wire import linux, secret
from ..wire.endpoint import Closed, Endpoint, Opened
from ..wire.shared import Pulse, SharedMemoryShortage
from . import uplink
from .clock import AwakeClock
from .config import AGENT, AGENT_KEY, DEVICES, SLOT, AgentConfig
from .ranks import Rank
from .relay import Relay
from .server import TICK_SECONDS, say

# How long ranks have to save and exit once nothing else is asked of them.
EXIT_SECONDS = 30.0
SAVE_SECONDS = 600.0
LEFT = 128 + signal.SIGTERM


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self.leave_asked = self.launcher_gone = False
        self._config = config
        self._clock = AwakeClock()
        self._context = zmq.Context()
        self._local = Endpoint(self._context, config.key)
        self._ranks: dict[int, Rank] = {}
        self._early: dict[int, tuple[bytes, m.Attach]] = {}
        self._members: dict[bytes, int] = {}
        self._planned: set[int] = set()
        self._held: list[tuple[int, Any]] = []
        self._ended_cleanly = False
        self._timeout = Resilience().heartbeat_timeout
        self._restarts = config.max_restarts
        self._vacancies = len(config.devices)
        self._heard = self._beaten = self._clock.now()
        self._leaving = False
        self._verdict: m.Finish | None = None

    def run(self) -> int:
        config = self._config
        try:
            self._local.bind(config.address)
            hello = m.Hello(config.name, tuple(config.devices), config.local, config.order, __version__)
            self._control, self._data, self._admitted = uplink.connect(
                self._context, config.coordinator, config.secret, hello, config.connect_timeout, self._gives_up
            )
            self._relay = Relay(self._control.send, self._data.send)
            self._serve()
        finally:
            for rank in self._ranks.values():
                if rank.process is not None:
                    rank.signal(signal.SIGKILL)
                    rank.process.wait()
            self._context.destroy()
        if self._verdict is not None and self._verdict.ok:
            return 0
        if config.supervised and not config.local and not self._leaving:
            say(self._verdict.text if self._verdict else "every rank on this host has ended")
        return LEFT if self._leaving else 1

    def _gives_up(self) -> bool:
        return self.launcher_gone or self._abandoned()

    def _abandoned(self) -> bool:
        owner = self._config.owner
        return self.leave_asked or (owner is not None and linux.process_state(owner) == "gone")

    def _serve(self) -> None:
        due = 0.0
        while self._ranks or (self._verdict is None and (self._vacancies or self._stays())):
            outputs = {
                each.fd: (rank, each) for rank in self._ranks.values() for each in rank.outputs if not each.ended
            }
            sockets = [self._local, *([self._control, self._data] if self._verdict is None else [])]
            waited = [(each, zmq.POLLIN) for each in (*(endpoint.socket for endpoint in sockets), *outputs)]
            for ready, _ in zmq.zmq_poll(waited, int(TICK_SECONDS * 1000)):
                if ready in outputs:
                    rank, output = outputs[ready]
                    output.pump(self._prefix(rank))
            for peer, message in self._local.events():
                self._on_rank(peer, message)
            for endpoint in sockets[1:]:
                for _, message in endpoint.events():
                    if self._verdict is None:
                        self._on_coordinator(message)
            if (now := self._clock.now()) >= due:
                due = now + TICK_SECONDS
                self._tick(now)

    def _stays(self) -> bool:
        """With its ranks gone, an agent waits for the run's verdict unless they left or failed on their own."""
        return self._ended_cleanly and not self._leaving

    def _prefix(self, rank: Rank) -> bytes:
        return f"[{self._admitted.name}:{rank.rank}] ".encode()

    def _up(self, message: Any) -> None:
        if self._held:
            self._control.send(m.FromRanks(tuple(self._held)))
            self._held = []
        if message is not None:
            self._control.send(message)

    def _down(self, member: int, message: Any) -> None:
        rank = self._ranks.get(member)
        if rank is None:
            return
        view = message.outcome.view if isinstance(message, m.Commit) and message.outcome else None
        if (view := view or getattr(message, "view", None)) and member in view.members:
            rank.rank = view.members.index(member)
        if isinstance(message, m.Abort) and message.alone:
            rank.kill_at = self._clock.now() + (SAVE_SECONDS if message.save else EXIT_SECONDS)
            rank.dismissed = message.reason != "failure"
        if rank.peer is None:
            rank.backlog.append(message)
        else:
            self._local.send(message, rank.peer)

    def _on_rank(self, peer: bytes, message: Any) -> None:
        member = self._members.get(peer)
        if isinstance(message, m.Attach):
            self._early[message.slot] = (peer, message)
            self._welcome()
        elif member is None or member not in self._ranks or isinstance(message, (Opened, Closed)):
            pass
        elif isinstance(message, m.Share):
            with suppress(OSError):  # The rank has just died, and the next tick says so.
                self._relay.share(member, message)
        elif isinstance(message, m.Bye):
            if self._ranks[member].process is None:
                self._gone(self._ranks[member], message.error or "its script ended", int(bool(message.error)))
        else:
            # A host's reports go up as one message, which keeps the coordinator's work per window small.
            self._held.append((member, message))
            self._planned.discard(member)
            if not (isinstance(message, m.Report) and self._planned and not message.standing.pause):
                self._up(None)

    def _welcome(self) -> None:
        config = self._config
        for member, rank in self._ranks.items():
            if rank.peer is None and rank.seat.slot in self._early:
                rank.peer, attach = self._early.pop(rank.seat.slot)
                rank.pid, self._members[rank.peer] = rank.pid or attach.pid, member
                with suppress(OSError):
                    rank.pulse = Pulse(attach.pulse)
                    rank.pulse.touch()
                far = "" if config.local else config.coordinator.removeprefix("tcp://").rpartition(":")[0]
                welcome = m.Welcome(rank.seat, self._admitted.run, config.local, self._is_vital(rank), far)
                for message in (welcome, *rank.backlog):
                    self._local.send(message, rank.peer)

    def _is_vital(self, rank: Rank) -> bool:
        return self._config.vital and rank.seat.slot == 0

    def _on_coordinator(self, message: Any) -> None:
        self._heard = self._clock.now()
        match message:
            case m.ToRanks(members, item):
                for member in members:
                    self._down(member, item)
            case m.Chunk():
                self._relay.chunk(message)
            case m.Reduce():
                try:
                    self._relay.reduce(message)
                except SharedMemoryShortage as error:
                    self._up(m.Fail(str(error), reason="memory"))
            case m.Commit():
                average = self._relay.commit(message)
                self._planned = {member for member, plan in message.plans.items() if plan and member in self._ranks}
                for member, plan in message.plans.items():
                    self._down(member, replace(message, plans={member: plan}, average=average))
            case m.Beat(timeout):
                self._timeout = timeout
            case m.Seat():
                self._seat(message)
            case m.Evict(member) if member in self._ranks:
                self._evict(self._ranks[member])
            case m.Finish():
                self._finish(message, None)
            case Closed(cause):
                self._lose_coordinator(cause)

    def _seat(self, seat: m.Seat) -> None:
        config = self._config
        rank = self._ranks[seat.member] = Rank(seat, self._clock.now())
        self._vacancies -= 1
        if self._is_vital(rank):
            rank.pid = config.owner
        if (command := config.commands[seat.slot]) is not None:
            try:
                rank.start(command, config.cwd, self._environment(rank), capture=config.supervised)
            except OSError as error:
                self._gone(rank, f"it could not be started ({error})", 127)
        self._welcome()

    def _environment(self, rank: Rank) -> dict[str, str]:
        config, view, slot = self._config, rank.seat.view, rank.seat.slot
        env = {name: value for name, value in os.environ.items() if name != secret.VARIABLE}
        env |= {AGENT: config.address, AGENT_KEY: config.key, SLOT: str(slot), "LOCAL_RANK": str(slot)}
        env |= {"RANK": str(rank.rank), "WORLD_SIZE": str(len(view.members)), "NODE_RANK": str(view.nodes[rank.rank])}
        if config.supervised:
            env |= {DEVICES: ",".join(config.devices), "PYTHONUNBUFFERED": "1"}
            if config.devices[slot] == "cpu":
                env["CUDA_VISIBLE_DEVICES"] = ""
        return env

    def _evict(self, rank: Rank) -> None:
        rank.dismissed = True
        if rank.process is not None or rank.pulse is None:
            rank.signal(signal.SIGKILL)
            return
        # This is the user's own process: make its Trainer call raise, and kill it only if that does not work.
        rank.pulse.evict()
        rank.signal(signal.SIGINT)
        rank.kill_at = self._clock.now() + EXIT_SECONDS

    def _gone(self, rank: Rank, cause: str, code: int | None) -> None:
        member = rank.seat.member
        for output in rank.outputs:
            output.pump(self._prefix(rank))
            output.pump(self._prefix(rank))
        del self._ranks[member]
        self._members.pop(rank.peer or b"", None)
        self._planned.discard(member)
        self._relay.forget(member)
        self._ended_cleanly |= code == 0
        attached = rank.peer is not None
        self._up(m.Exited(member, cause + rank.hint(), code, rank.position, attached, self._is_vital(rank)))
        if code != 0 and rank.process and self._restarts and not (rank.dismissed or self._leaving or self._verdict):
            self._restarts -= 1
            self._vacancies += 1
            self._up(m.Vacancy(rank.seat.slot))

    def _tick(self, now: float) -> None:
        for rank in list(self._ranks.values()):
            if rank.pulse is not None:
                rank.pulse.touch()
            if ending := rank.ending():
                self._gone(rank, *ending)
            elif rank.pid is None and self._abandoned():
                self._gone(rank, "the process that was to start it has ended", 1)
            elif rank.frozen_for(now) > self._timeout and len(rank.seat.view.members) > 1:
                rank.signal(signal.SIGKILL)
                if rank.process is not None:
                    rank.process.wait()
                self._gone(rank, f"its process was frozen for {self._timeout:g} s", -signal.SIGKILL)
            elif rank.kill_at is not None and now > rank.kill_at:
                if rank.process is not None or (rank.pulse and rank.pulse.evicted):
                    rank.signal(signal.SIGKILL)
                else:
                    self._gone(rank, "it was dismissed", 1)
        if self._verdict is not None:
            return
        if self.leave_asked and not self._leaving:
            self._leaving, self._vacancies = True, 0
            self._up(m.Leave())
        if not self._ranks and self._abandoned():
            self._vacancies = 0
        if now - self._heard > self._timeout:
            self._lose_coordinator(f"it sent no heartbeat for {self._timeout:g} s")
        elif now - self._beaten >= heartbeat_interval(self._timeout):
            self._beaten = now
            self._up(m.Beat(pulses={member: rank.activity(now) for member, rank in self._ranks.items()}))

    def _lose_coordinator(self, cause: str) -> None:
        able = [rank for rank in self._ranks.values() if rank.peer is not None and rank.kill_at is None]
        saver = min(able, key=lambda rank: rank.rank, default=None)
        self._finish(m.Finish(False, f"The coordinator is lost to {self._admitted.name}: {cause}."), saver)

    def _finish(self, verdict: m.Finish, saver: Rank | None) -> None:
        self._verdict = verdict
        for peer, _ in self._early.values():
            self._local.send(m.Abort("coordinator", verdict.text, alone=True), peer)
        for member, rank in list(self._ranks.items()):
            if rank.process is not None and (rank.peer is None or (rank.seat.joining and verdict.ok)):
                rank.signal(signal.SIGKILL)
            elif rank.kill_at is None:
                self._down(member, m.Abort("coordinator", verdict.text, alone=True, save=rank is saver))
