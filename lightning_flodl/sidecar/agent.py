"""The agent's shell: one per host, with sockets, processes and the relay around `core.agent`."""

import logging
import signal
from contextlib import suppress
from urllib.parse import urlsplit

import zmq

from ..core.agent import Act, Agent, Signal, ToRank
from ..core.protocol import messages as m
from ..wire import linux
from ..wire.clock import TICK_SECONDS, AwakeClock
from ..wire.endpoint import Closed, Endpoint, poll
from ..wire.shared import SharedMemoryShortage
from . import uplink
from .config import AgentConfig
from .ranks import Process
from .relay import Relay

LEFT = 128 + signal.SIGTERM
log = logging.getLogger(__name__)


class AgentShell:
    def __init__(self, config: AgentConfig) -> None:
        self.leave_asked = self.launcher_gone = False
        self._config = config
        self._clock = AwakeClock()
        self._processes: dict[int, Process] = {}

    def run(self) -> int:
        config, context = self._config, zmq.Context()
        hello = m.Hello(name=config.name, devices=tuple(config.devices), local=config.local, order=config.order)
        address = "" if config.local else urlsplit(config.coordinator).netloc.rpartition(":")[0]
        children = [command is not None for command in config.commands]
        try:
            self._local = Endpoint(context, config.key)
            self._local.bind(config.address)
            self._control, self._data, admitted = uplink.connect(
                context, config.coordinator, config.secret, hello, config.connect_timeout, self._gives_up
            )
            self._relay = Relay(self._control.send, self._data.send)
            self._host, now, restarts = admitted.name, self._clock.now(), config.max_restarts
            self._core = core = Agent(admitted, children, now, vital=config.vital, address=address, restarts=restarts)
            while not core.over:
                self._serve()
        finally:
            for process in self._processes.values():
                process.end_child()
            context.destroy()
        if core.verdict is not None and core.verdict.ok:
            return 0
        if config.supervised and not config.local and not core.leaving:
            log.error(core.verdict.text if core.verdict else "every rank on this host has ended")
        return LEFT if core.leaving else 1

    def _gives_up(self) -> bool:
        return self.launcher_gone or self._abandoned()

    def _abandoned(self) -> bool:
        owner = self._config.owner
        return self.leave_asked or (owner is not None and linux.process_state(owner) == "gone")

    def _serve(self) -> None:
        core, processes = self._core, self._processes
        outputs = {each.fd: each for process in processes.values() for each in process.outputs if not each.ended}
        uplinks = [self._control, self._data] if core.verdict is None else []
        for ready in outputs.keys() & poll([self._local, *uplinks], outputs, TICK_SECONDS):
            outputs[ready].pump()
        for peer, event in self._local.events():
            if isinstance(event, m.Message):
                core.from_rank(peer, event)
                self._carry_out()
        for link in uplinks:
            for _, event in link.events():
                if isinstance(event, m.Commit) and core.verdict is None:
                    event = self._relay.commit(event)
                if isinstance(event, m.Message):
                    core.from_coordinator(event, self._clock.now())
                elif isinstance(event, Closed):
                    core.lose_coordinator(event.cause, self._clock.now())
                self._carry_out()
        if self._clock.tick_is_due():
            sightings = {member: process.sight() for member, process in processes.items()}
            core.tick(sightings, self._clock.now(), leave=self.leave_asked, abandoned=self._abandoned())
            self._carry_out()

    def _carry_out(self) -> None:
        while self._core.instructions:
            match instruction := self._core.instructions.popleft():
                case ToRank(peer, message):
                    self._local.send(message, peer)
                case m.Chunk():
                    self._relay.chunk(instruction)
                case m.Reduce():
                    try:
                        self._relay.reduce(instruction)
                    except SharedMemoryShortage as error:
                        self._core.send_up(m.Fail(text=str(error), reason="memory"))
                case m.Message():
                    self._control.send(instruction)
                case Act(member, m.Seat(slot=slot)):
                    rank, command = self._core.ranks[member], self._config.commands[slot]
                    self._processes[member] = Process(self._config.owner if rank.vital else None)
                    try:
                        if command is not None:
                            self._processes[member].start(command, self._config, rank, self._host)
                    except OSError as error:
                        self._core.not_started(member, str(error))
                case Act(member, m.Attach() as attach):
                    self._processes[member].watch(attach)
                case Act(member, m.Share() as share):
                    with suppress(OSError):  # The rank has just died, and the next tick says so.
                        self._relay.share(member, share)
                case Act(member, m.JobDone()):
                    self._relay.release(member)
                case Act(member, Signal.KILL):
                    self._processes[member].signal(signal.SIGKILL)
                case Act(member, Signal.INTERRUPT):
                    self._processes[member].interrupt()
                case Act(member, m.Exited() as exited):
                    self._relay.forget(member)
                    self._control.send(self._processes.pop(member).reap(exited))
