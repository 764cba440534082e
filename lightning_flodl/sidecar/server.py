"""The coordinator's shell: sockets and files around `core.coordinator`."""

import errno
import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import zmq

from ..core.cohort import commands as c
from ..core.cohort.membership import Admission
from ..core.coordinator import Coordinator, Event, Lost, Received, Tick
from ..core.errors import UsageError
from ..core.protocol import messages as m, states
from ..wire import files, recovery
from ..wire.endpoint import Closed, Endpoint, poll
from ..wire.shared import SharedMemoryShortage
from .clock import TICK_SECONDS, AwakeClock
from .records import Records
from .root import Root
from .status import Status

# A script shows warnings, and the command line shows these notes too. The reason for an abort is the run's verdict.
_LEVELS = {
    "host": logging.INFO,
    "start": logging.INFO,
    "saved": logging.INFO,
    "abort": logging.DEBUG,
    "guard": logging.DEBUG,
}
log = logging.getLogger(__name__)


class Server:
    """`launch` gives a `folder`, which yields to the script's `run_dir` unless `fixed`. Else each job brings one."""

    def __init__(self, secret: str, admission: Admission, run: str, folder: Path | None, fixed: bool = False) -> None:
        self._clock = AwakeClock()
        self.core = Coordinator(admission, run, self._clock.now(), supervised=folder is not None)
        self.records = Records(folder)
        self._folder, self._fixed = folder, fixed
        self._context = zmq.Context()
        self.status = Status(self.core, self.records)
        self._endpoint = Endpoint(self._context, secret, self.status.respond)
        self._root = Root(lambda host, chunk: self._send(self._data, host, chunk))
        self._host_numbers = itertools.count()
        self._hosts: dict[bytes, int] = {}
        self._control: dict[int, bytes] = {}
        self._data: dict[int, bytes] = {}

    def listen(self, address: str) -> str:
        try:
            return self._endpoint.bind(address)
        except zmq.ZMQError as error:
            fix = "Stop what uses it, or pass another --port" if error.errno == errno.EADDRINUSE else "Check --bind"
            raise UsageError(f"Cannot listen on {address.removeprefix('tcp://')}: {error}. {fix}.") from error

    def serve(self, watch: Callable[[], Event | None]) -> bool:
        """Serve until the run is over, and say whether it finished. `watch` is asked for an event on every tick."""
        while not self.core.over:
            poll([self._endpoint], (), TICK_SECONDS)
            for peer, event in self._endpoint.events():
                if isinstance(event, m.Message):
                    self._on_message(peer, event)
                elif isinstance(event, Closed) and peer in self._hosts:
                    self.handle(Lost(self._hosts[peer], f"the link to its host ended ({event.cause})"))
            if self._clock.tick_is_due():
                self.handle(watch() or Tick())
        return self.core.phase == "done"

    def close(self) -> None:
        self.records.close()
        self._context.destroy()

    def handle(self, event: Event) -> None:
        commands = self.core.handle(event, self._clock.now())
        while commands:
            for command in commands:
                try:
                    self._carry_out(command)
                except SharedMemoryShortage as error:
                    self.handle(m.Stop("memory", f"On the coordinator's host: {error}"))
            commands = self.core.outbox.take()

    def _send(self, peers: dict[int, bytes], host: int, message: m.Message) -> None:
        if host in peers:
            self._endpoint.send(message, peers[host])

    def _on_message(self, peer: bytes, message: m.Message) -> None:
        if (host := self._hosts.get(peer)) is None:
            return self._on_newcomer(peer, message)
        sender = self.core.roster.hosts[host]
        if isinstance(message, m.Chunk):
            sender.heard = self._clock.now()
            return self._root.chunk(host, message)
        if isinstance(message, m.Staged) and message.handle and sender.hello.local:
            self._root.borrow(message.handle)
        self.handle(Received(host, message))

    def _on_newcomer(self, peer: bytes, message: m.Message) -> None:
        match message:
            case m.Hello() if not self.core.over:
                host = self._hosts[peer] = next(self._host_numbers)
                self._control[host] = peer
                self.handle(Received(host, message))
            case m.DataHello(host) if host in self._control:
                self._hosts[peer], self._data[host] = host, peer
                self._endpoint.send(message, peer)
            case m.Control(verb):
                self._endpoint.send(self._obey(verb), peer)
            case _:
                states.NEWCOMER.ignore(message)
                self._endpoint.hang_up(peer)

    def _obey(self, verb: str) -> m.Finish:
        core = self.core
        if verb == "status":
            return m.Finish(True, json.dumps(self.status.state()))
        if verb == "stop":
            self.handle(m.Stop("stop", "`flodl-lightning stop` asked the run to end."))
            return m.Finish(True, "The run is stopping.")
        if verb != "start":
            return m.Finish(False, f"The coordinator has no command {verb!r}. Install the same release on both hosts.")
        if not core.gathering:
            return m.Finish(False, f"The run is already {core.phase}.")
        ranks, least = core.roster.slots, core.admission.min_ranks
        if ranks < least:
            return m.Finish(False, f"Only {ranks} of at least {least} rank(s) have joined: add more.")
        core.start_asked = True
        self.handle(Tick())
        return m.Finish(True, f"Starting with {ranks} rank(s).")

    def _carry_out(self, command: c.Command) -> None:
        roster, outbox = self.core.roster, self.core.outbox
        match command:
            case c.Send(host, message):
                self._send(self._control, host, message)
            case c.OpenRoot():
                self._root.open(command)
            case c.Committed(commit):
                self._root.commit(command)
                if commit.outcome is not None:
                    self.records.window(commit.outcome.report)
            case c.Note():
                self.records.note(command)
                log.log(_LEVELS.get(command.kind, logging.WARNING), command.text)
            case c.Disconnect(host):
                for peers in (self._control, self._data):
                    if peer := peers.pop(host, None):
                        del self._hosts[peer]
                        self._endpoint.hang_up(peer)
            case m.Configure() as configure:
                chosen = configure.run_dir_chosen and roster.host_of(roster.active[0]).hello.local and not self._fixed
                folder = Path(configure.run_dir) if chosen or self._folder is None else self._folder
                self.records.open_job(folder)
                self._root.forget()
                outbox.tell(roster.active, m.Configured(roster.view(), str(folder)))
            case c.KeepCopy(member, piece):
                path = self.records.keep(piece)
                outbox.tell({member} & roster.members.keys(), m.Answer(None if path is None else path.encode()))
            case c.Recover():
                outbox.tell(roster.active, m.Released(self._recover(command)))

    def _recover(self, order: c.Recover) -> str | None:
        last = self._root.last_average()
        if last is None or self.records.folder is None:
            return None
        layout, progress, average = last
        path = Path(self.core.settings.resilience.save_path or self.records.folder / "shutdown.ckpt").absolute()
        facts = {"epoch": progress["epoch"], "step": progress["global_step"], "ranks": progress["ranks"]}
        try:
            recovery.write(path, layout, progress, average)
            files.write_record(files.metadata_path(path), kind="recovery", **asdict(order), **facts)
        except OSError as error:
            log.error("cannot write the recovery file %s: %s", path, error)
            return None
        text = f"no rank could save; the last average is in {path}. Pass it as ckpt_path."
        self._carry_out(c.Note("recovered", text))
        return str(path)
