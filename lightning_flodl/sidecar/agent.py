"""Runs a host's agent: the sockets, rank processes and relays around the state machine in `core.agent`."""

import logging
import signal
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import zmq

from ..core.agent import Act, Agent, Signal, ToRank
from ..core.cohort import exit_codes
from ..core.errors import UsageError
from ..core.protocol import messages as m
from ..wire import linux
from ..wire.clock import TICK_SECONDS, AwakeClock
from ..wire.descriptors import DescriptorSocket, Desk
from ..wire.endpoint import Closed, Endpoint, poll
from ..wire.line import LateEnd
from ..wire.shared import Memory, SharedMemoryShortage
from . import uplink
from .bulk_transfers import Asker, BulkTransfers
from .config import AgentConfig
from .held import Held
from .ranks import Process
from .relay import Relay

_NO_MEMBER = -1
log = logging.getLogger(__name__)


def _check_open_files(ranks: int) -> None:
    if (limit := linux.allow_open_files(needed := 48 + 10 * ranks)) < needed:
        raise UsageError(
            f"This host may open only {limit} files in a process, and {ranks} rank(s) need {needed}. "
            "Raise the hard limit: `ulimit -Hn`, or the container's `nofile`."
        )


class AgentShell:
    """Connects a host to the coordinator, starts and watches its ranks, and passes messages between the two.

    After `run`, `was_cut_off` says whether the coordinator was lost, and `held` has what this host has saved.
    """

    held: Held

    def __init__(self, config: AgentConfig) -> None:
        self.leave_asked = False
        self.launcher_gone = False
        self._config = config
        self._clock = AwakeClock()
        self._processes: dict[int, Process] = {}
        self._descriptor_socket = DescriptorSocket()
        self._ended_data: LateEnd | None = None
        self.was_cut_off = False
        self._code_of_ranks = exit_codes.CUT_SHORT
        self._last_words = "every rank on this host has ended"

    @property
    def overrides(self) -> list[str]:
        return self._config.overrides

    def run(self) -> int:
        config = self._config
        context = zmq.Context()
        address = "" if config.local else urlsplit(config.coordinator).netloc.rpartition(":")[0]
        children = [command is not None for command in config.commands]
        _check_open_files(len(children))
        with ExitStack() as stack:
            stack.callback(context.destroy)
            self._local = Endpoint(context, config.key)
            self._local.bind(config.address)
            self._desk = stack.enter_context(closing(Desk(config.address)))
            stack.callback(lambda: self._descriptor_socket.close())
            limits = (config.connect_timeout, self._gives_up, self._clock.now)
            self._control, self._data, admitted = uplink.connect(
                context, config.coordinator, config.secret, self._hello, *limits
            )
            for dialer in (self._data, self._control):
                stack.callback(dialer.close)
            stack.callback(self._end_children)
            self._config = replace(config, overrides=list(admitted.overrides))
            # One for each lane. The model has lane 0.
            self._relays = defaultdict[int, Relay](
                partial(Relay, self._tell_of_round, self._data.send, near=config.local)
            )
            self._bulk_transfers = BulkTransfers(self._data.send, self._deliver)
            self._host = admitted.name
            now = self._clock.now()
            restarts = config.max_restarts
            self._core = core = Agent(admitted, children, now, vital=config.vital, address=address, restarts=restarts)
            self.held = Held(admitted.run, config.name, config.script)
            state = self.held.newest() if config.script else None
            self._control.send(m.Holds(state.fit, state.step) if state else m.Holds())
            while not core.over:
                self._serve()
        self.was_cut_off = core.lost_coordinator
        if core.verdict is not None and core.verdict.ok:
            return exit_codes.FINISHED
        if core.leaving:
            return exit_codes.TERMINATED
        if config.supervised and not config.local:
            log.error(core.verdict.text if core.verdict else self._last_words)
        if core.verdict is None:
            return self._code_of_ranks
        return exit_codes.CUT_SHORT if core.lost_coordinator else core.verdict.code

    def _upload_held(self, wanted: m.Wanted) -> None:
        file = None
        if state := self.held.newest():
            with suppress(OSError):
                file = Path(state.path).open("rb")  # noqa: SIM115
        self._bulk_transfers.put(_NO_MEMBER, m.Put(keys=(wanted.name,), copy=True, shutdown=True), file)

    def _on_rank_message(self, peer: bytes, message: m.Message) -> None:
        if isinstance(message, m.Fail):
            self._code_of_ranks = exit_codes.FAULT if message.lasting else exit_codes.of_reason(message.reason)
        if isinstance(message, m.Wrote) and message.fit and self._core.lost_coordinator and self._config.script:
            self.held.add(message)
        self._core.from_rank(peer, message)

    def _on_abort(self, abort: m.Abort) -> None:
        """Note the exit code now, since this host's ranks may end before the run's verdict has come."""
        if abort.reason == "mismatch":
            self._code_of_ranks = exit_codes.FAULT
        elif not abort.alone and self._code_of_ranks != exit_codes.FAULT:
            self._code_of_ranks = exit_codes.of_reason(abort.reason)
        if not abort.alone and abort.reason in exit_codes.ASKED:
            self._last_words = abort.text

    def _hello(self) -> m.Hello:
        config = self._config
        token = b""
        if config.local:
            self._descriptor_socket, token = DescriptorSocket.dial(config.coordinator)
        return m.Hello(
            name=config.name,
            devices=tuple(config.devices),
            local=config.local,
            order=config.order,
            descriptor_socket=token,
        )

    def _end_children(self) -> None:
        for process in self._processes.values():
            process.end_child()

    def _tell_of_round(self, message: m.Staged | m.Spoiled) -> None:
        if isinstance(message, m.Staged) and message.handle and self._config.local:
            self._descriptor_socket.send(self._relays[0].memory(message.handle).fd)
        self._control.send(message)

    def _deliver(self, asker: Asker, file: BinaryIO | None, text: str) -> None:
        member, number = asker
        if (rank := self._core.ranks.get(member)) and rank.peer:
            handle = None if file is None else self._processes[member].descriptor_socket.send(file.fileno())
            self._local.send(m.Delivery(number, handle, text), rank.peer)

    def _gives_up(self) -> bool:
        return self.launcher_gone or self._abandoned()

    def _abandoned(self) -> bool:
        owner = self._config.owner
        return self.leave_asked or (owner is not None and linux.process_state(owner) == "gone")

    def _serve(self) -> None:
        core = self._core
        processes = self._processes
        outputs = {each.fd: each for process in processes.values() for each in process.outputs if not each.ended}
        uplinks = [self._control, self._data] if core.verdict is None else []
        for ready in outputs.keys() & poll([self._local, *(each.endpoint for each in uplinks)], outputs, TICK_SECONDS):
            outputs[ready].pump()
        for peer, event in self._local.events():
            if isinstance(event, m.Message):
                self._on_rank_message(peer, event)
                self._carry_out()
        for link in uplinks:
            for event in link.events(self._clock.now()):
                if isinstance(event, m.Commit) and core.verdict is None:
                    event = self._relays[event.lane].commit(event)
                if isinstance(event, m.Wanted):
                    self._upload_held(event)
                elif isinstance(event, m.Message):
                    core.from_coordinator(event, self._clock.now())
                elif isinstance(event, Closed) and link is self._data:
                    self._ended_data = LateEnd(event.cause, self._clock.now())
                elif isinstance(event, Closed):
                    core.lose_coordinator(event.cause, self._clock.now())
                self._carry_out()
        self._bulk_transfers.outgoing.pump(self._data.line)
        if self._clock.tick_is_due():
            for link in uplinks:
                link.tick(self._clock.now(), core.timeout)
            if self._ended_data is not None and self._ended_data.counts(self._clock.now()):
                core.lose_coordinator(self._ended_data.cause, self._clock.now())
            core.hear(self._control.line.heard)
            sightings = {member: process.sight() for member, process in processes.items()}
            core.tick(sightings, self._clock.now(), leave=self.leave_asked, abandoned=self._abandoned())
            self._carry_out()

    def _file_of(self, member: int, put: m.Put) -> BinaryIO | None:
        with suppress(OSError):
            return None if put.file is None else open(self._processes[member].descriptor_socket.receive(put.file), "rb")
        return None

    def _share(self, member: int, share: m.Share) -> None:
        relay = self._relays[share.lane]
        receive = partial(Memory.receive, self._processes[member].descriptor_socket)
        if share.slot is None:
            return relay.release(member)
        with suppress(FileNotFoundError):  # The rank has just died, and the next tick says so.
            relay.share(member, share.layout, receive(share.slot), receive(share.start) if share.start else None)

    def _carry_out(self) -> None:
        while self._core.instructions:
            match instruction := self._core.instructions.popleft():
                case ToRank(peer, m.Commit(plans=plans) as commit):
                    for member in plans.keys() & self._processes.keys():
                        if commit.average:
                            self._processes[member].descriptor_socket.send(
                                self._relays[commit.lane].memory(commit.average).fd
                            )
                    self._local.send(commit, peer)
                case ToRank(peer, message):
                    if isinstance(message, m.Abort):
                        self._on_abort(message)
                    self._local.send(message, peer)
                case m.Chunk():
                    self._relays[instruction.lane].chunk(instruction)
                case m.Part() | m.Uploaded():
                    self._bulk_transfers.take(instruction)
                case m.Reduce():
                    try:
                        self._relays[instruction.lane].reduce(instruction)
                    except SharedMemoryShortage as error:
                        self._core.send_up(m.Fail(text=str(error), reason="memory"))
                case m.Message():
                    self._control.send(instruction)
                case Act(member, m.Seat(slot=slot)):
                    rank = self._core.ranks[member]
                    command = self._config.commands[slot]
                    self._processes[member] = Process(self._config.owner if rank.vital else None)
                    try:
                        if command is not None:
                            self._processes[member].start(command, self._config, rank, self._host)
                    except OSError as error:
                        self._core.not_started(member, str(error))
                case Act(member, m.Attach() as attach):
                    self._processes[member].watch(attach, self._desk.claim(attach.descriptor_socket))
                case Act(member, m.Share() as share):
                    self._share(member, share)
                case Act(member, m.Put() as put):
                    self._bulk_transfers.put(member, put, self._file_of(member, put))
                case Act(member, m.Get() as get):
                    self._bulk_transfers.get(member, get)
                case Act(member, m.JobDone()):
                    for relay in self._relays.values():
                        relay.release(member)
                case Act(member, Signal.KILL):
                    self._processes[member].signal(signal.SIGKILL)
                case Act(member, Signal.INTERRUPT):
                    self._processes[member].interrupt()
                case Act(member, m.Exited() as exited):
                    if exited.code is not None and exited.code >= 0 and not exited.attached:
                        self._code_of_ranks = exit_codes.FAULT
                    for relay in self._relays.values():
                        relay.forget(member)
                    self._control.send(self._processes.pop(member).reap(exited))
