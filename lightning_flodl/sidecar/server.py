"""The coordinator's shell: sockets and files around `core.coordinator`."""

from __future__ import annotations

import errno
import itertools
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq

from ..core.cohort import commands as c
from ..core.cohort.membership import Admission
from ..core.coordinator import Coordinator
from ..core.errors import UsageError
from ..core.protocol import messages as m
from ..wire import files, recovery
from ..wire.endpoint import Closed, Endpoint, Opened
from ..wire.shared import SharedMemoryShortage
from .clock import AwakeClock
from .records import Records
from .root import Root
from .status import Status

TICK_SECONDS = 0.05
_ALWAYS_SHOWN = ("death", "join", "left", "rejected", "refused", "warning", "recovered")


def say(text: str) -> None:
    with suppress(OSError):
        print(f"flodl: {text}", file=sys.stderr, flush=True)


class Server:
    """Without a `folder`, each job brings its own. One that is not `fixed` yields to the script's `run_dir`."""

    def __init__(
        self,
        secret: str,
        admission: Admission,
        run: str,
        *,
        supervised: bool,
        folder: Path | None = None,
        fixed: bool = False,
    ) -> None:
        self._clock = AwakeClock()
        self.core = Coordinator(admission, run, self._clock.now(), supervised=supervised)
        self.records = Records(folder)
        self._folder, self._fixed, self._supervised = folder, fixed, supervised
        self._context = zmq.Context()
        self._endpoint = Endpoint(self._context, secret, Status(self.core, self.records, run).respond)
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

    def serve(self, watch: Callable[[], c.Event | None]) -> bool:
        """Serve until the run is over, and say whether it finished. `watch` is asked for an event on every tick."""
        waited, due = [(self._endpoint.socket, int(zmq.POLLIN))], 0.0
        while not self.core.over:
            zmq.zmq_poll(waited, int(TICK_SECONDS * 1000))
            for peer, message in self._endpoint.events():
                self._on_message(peer, message)
            if time.monotonic() >= due:
                due = time.monotonic() + TICK_SECONDS
                self.handle(watch() or c.Tick())
        return self.core.phase == "done"

    def close(self) -> None:
        self.records.close()
        self._endpoint.close()
        self._context.term()

    def handle(self, event: c.Event) -> None:
        for command in self.core.handle(event, self._clock.now()):
            try:
                self._carry_out(command)
            except SharedMemoryShortage as error:
                self.handle(c.StopAsked("memory", f"On the coordinator's host: {error}"))

    def _send(self, peers: dict[int, bytes], host: int, message: Any) -> None:
        if host in peers:
            self._endpoint.send(message, peers[host])

    def _tell(self, members: tuple[int, ...], item: Any) -> None:
        roster = self.core.roster
        for host, group in roster.by_host(member for member in members if member in roster.members).items():
            self._send(self._control, host, m.ToRanks(tuple(group), item))

    def _on_message(self, peer: bytes, message: Any) -> None:
        host = self._hosts.get(peer)
        if host is None:
            self._on_newcomer(peer, message)
        elif isinstance(message, m.Chunk):
            self.core.heard(host, self._clock.now())
            self._root.chunk(host, message)
        elif isinstance(message, Closed):
            self.handle(c.Lost(host, f"the link to its host ended ({message.cause})"))
        elif isinstance(message, m.FromRanks) and isinstance(message.items[-1][1], m.Keep):
            self.handle(c.Received(host, message))
            member, piece = message.items[-1]
            path = self.records.keep(piece)
            self._tell((member,), m.Answer(None if path is None else path.encode()))
        else:
            if isinstance(message, m.Staged) and message.handle and self.core.roster.hosts[host].hello.local:
                self._root.borrow(message.handle)
            self.handle(c.Received(host, message))

    def _on_newcomer(self, peer: bytes, message: Any) -> None:
        match message:
            case m.Hello():
                host = self._hosts[peer] = next(self._host_numbers)
                self._control[host] = peer
                self.handle(c.Arrived(host, message))
            case m.DataHello(host) if host in self._control:
                self._hosts[peer], self._data[host] = host, peer
                self._endpoint.send(message, peer)
            case m.Control(verb):
                self._endpoint.send(self._obey(verb), peer)
            case Opened() | Closed():
                pass
            case _:
                self._endpoint.hang_up(peer)

    def _obey(self, verb: str) -> m.Finish:
        core = self.core
        if verb == "stop":
            self.handle(c.StopAsked("stop", "`flodl-lightning stop` asked the run to end."))
            return m.Finish(True, "The run is stopping.")
        if not core.gathering:
            return m.Finish(False, f"The run is already {core.phase}.")
        ranks = sum(len(host.hello.devices) for host in core.roster.hosts.values())
        if ranks < core.admission.min_ranks:
            return m.Finish(
                False, f"Only {ranks} of at least {core.admission.min_ranks} rank(s) have joined: add more."
            )
        self.handle(c.StartAsked())
        return m.Finish(True, f"Starting with {ranks} rank(s).")

    def _carry_out(self, command: c.Command) -> None:
        match command:
            case c.Send(host, message):
                self._send(self._control, host, message)
            case c.Record(report):
                self.records.window(report)
            case c.OpenRoot():
                self._root.open(command)
            case c.Committed():
                self._root.commit(command)
            case c.Note():
                self.records.note(command)
                if command.kind in _ALWAYS_SHOWN or (self._supervised and command.kind != "abort"):
                    say(command.text)
            case c.Disconnect(host):
                for peers in (self._control, self._data):
                    if peer := peers.pop(host, None):
                        del self._hosts[peer]
                        self._endpoint.hang_up(peer)
            case c.OpenJob(configure, local, members):
                from_script = self._folder is None or (local and configure.run_dir_chosen and not self._fixed)
                folder = Path(configure.run_dir) if from_script or self._folder is None else self._folder
                self.records.open_job(folder)
                self._root.forget()
                self._tell(members, m.Configured(self.core.roster.view(), str(folder)))
            case c.Recover():
                self._tell(command.members, m.Released(self._recover(command)))

    def _recover(self, order: c.Recover) -> str | None:
        last = self._root.last_average()
        if last is None or self.records.folder is None:
            return None
        layout, progress, average = last
        path = Path(self.core.settings.resilience.save_path or self.records.folder / "shutdown.ckpt").absolute()
        facts = {"epoch": progress["epoch"], "step": progress["global_step"], "ranks": progress["ranks"]}
        try:
            recovery.write(path, layout, progress, average)
            files.write_record(
                files.metadata_path(path), kind="recovery", reason=order.reason, text=order.text, **facts
            )
        except OSError as error:
            say(f"cannot write the recovery file {path}: {error}")
            return None
        self._carry_out(
            c.Note("recovered", f"no rank could save; the last average is in {path}. Pass it as ckpt_path.")
        )
        return str(path)
