"""Runs the coordinator: the sockets and files around the state machine in `core.coordinator`."""

import errno
import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import zmq

from ..core.cohort import commands as c
from ..core.cohort.fits import Fit
from ..core.cohort.membership import Admission, Member
from ..core.coordinator import Coordinator, Event, Lost, Received, Tick
from ..core.errors import UsageError
from ..core.protocol import messages as m, states
from ..views import text
from ..wire import endpoint, files
from ..wire.clock import TICK_SECONDS, AwakeClock
from ..wire.descriptors import DescriptorSocket, Desk
from ..wire.endpoint import Closed, Endpoint, poll
from ..wire.line import LateEnd, Listener
from ..wire.output import encoded
from ..wire.shared import SharedMemoryShortage
from ..wire.states import State
from .bulk_store import BulkStore
from .disk_waits import POLL_SECONDS, DiskWaits
from .folders import Folders, OpenedFit
from .other_hosts import OtherHosts
from .records import Records
from .root import Root
from .saves import Saves
from .status import Status

# A script shows warnings, and the command line shows these notes too. The reason for an abort is the run's verdict.
_LEVELS = {
    "host": logging.INFO,
    "start": logging.INFO,
    "saved": logging.INFO,
    "abort": logging.DEBUG,
    "guard": logging.DEBUG,
}
PAUSE_SECONDS = 7 * 24 * 3600.0
log = logging.getLogger(__name__)


def _resuming(state: State | None) -> str:
    return f"resuming at step {state.step} from {state.path}" if state else "nothing to resume: starting afresh"


class Server:
    """Feeds the hosts' messages to the coordinator's state machine, and carries out the commands that it returns.

    `launch` passes `folders` that it has opened. Without those, each job brings its own folder.
    """

    def __init__(
        self, secret: str, admission: Admission, run: str, folders: Folders | None = None, resume_timeout: float = 0.0
    ) -> None:
        self._clock = AwakeClock()
        self.core = Coordinator(admission, run, self._clock.now(), supervised=folders is not None)
        self.folders = folders or Folders(run)
        self.records = Records(self.folders.own, self._clock.now, self.folders.claim_again)
        self._saves = Saves()
        self._disk = DiskWaits()
        self._fit: Fit | None = None
        self.has_saved = False
        if self.folders.own is not None:
            self._saves.use(self.folders.own, self.folders.states)
        self._other_hosts = OtherHosts(self.folders, resume_timeout, self._clock.now)
        self.core.is_held_back = self._other_hosts.are_awaited
        self._announced: tuple[str, Path] | None = None
        self._context = zmq.Context()
        self.status = Status(self.core, self.records)
        self._listener = Listener(Endpoint(self._context, secret, self.status.respond))
        self._desk: Desk | None = None
        self._descriptor_socket = DescriptorSocket()
        self._bulk_store = BulkStore(self._saves, self._send_for_bulk_store)
        # One for each lane. The model has lane 0.
        self._roots = defaultdict[int, Root](lambda: Root(lambda host, chunk: self._send(self._data, host, chunk)))
        self._host_numbers = itertools.count()
        self._hosts: dict[bytes, int] = {}
        self._control: dict[int, bytes] = {}
        self._data: dict[int, bytes] = {}
        self._ended_data: dict[int, LateEnd] = {}

    def listen(self, address: str) -> str:
        try:
            bound = self._listener.endpoint.bind(address)
            self._desk = Desk(address) if address.startswith("ipc:") else self._desk
            return bound
        except zmq.ZMQError as error:
            fix = "Stop what uses it, or pass another --port" if error.errno == errno.EADDRINUSE else "Check --bind"
            raise UsageError(f"Cannot listen on {address.removeprefix('tcp://')}: {error}. {fix}.") from error

    def serve(self, watch: Callable[[], Event | None]) -> bool:
        """Serve until the run is over, and say whether it finished. `watch` is asked for an event on every tick."""
        while not self.core.over:
            poll([self._listener.endpoint], (), POLL_SECONDS if self._disk.is_waiting else TICK_SECONDS)
            self._disk.run_due()
            self._on_events(self._listener.events(self._clock.now()))
            self._bulk_store.pump(lambda host: self._listener.lines.get(self._data.get(host, b"")))
            if self._clock.tick_is_due():
                self._on_events(self._listener.tick(self._clock.now(), self.core.settings.resilience.heartbeat_timeout))
                self._lose_hosts_without_data()
                for host in self.core.roster.hosts.values():  # Part of a message is a sign of life too.
                    if line := self._listener.lines.get(self._control[host.id]):
                        host.heard = max(host.heard, line.heard)
                self.handle(watch() or Tick())
        self._disk.finish()
        return self.core.phase == "done"

    def announce_pause(self) -> None:
        """Have the hosts wait up to PAUSE_SECONDS for the next heartbeat, which gives them their usual timeout back."""
        for host in self._control:
            self._send(self._control, host, m.Beat(PAUSE_SECONDS))

    def close(self) -> None:
        self.records.close()
        self.folders.close()
        self._descriptor_socket.close()
        if self._desk is not None:
            self._desk.close()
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

    def _on_events(self, events: Iterable[tuple[bytes, endpoint.Event]]) -> None:
        for peer, event in events:
            if isinstance(event, m.Message):
                self._on_message(peer, event)
            elif isinstance(event, Closed) and peer in self._hosts:
                host = self._hosts[peer]
                cause = f"the link to its host ended ({event.cause})"
                if peer == self._control[host]:
                    self.handle(Lost(host, cause))
                else:
                    self._ended_data[host] = LateEnd(cause, self._clock.now())

    def _lose_hosts_without_data(self) -> None:
        for host, end in list(self._ended_data.items()):
            if end.counts(self._clock.now()):
                del self._ended_data[host]
                self.handle(Lost(host, end.cause))

    def _send(self, peers: dict[int, bytes], host: int, message: m.Message) -> None:
        if host in peers:
            self._listener.send(message, peers[host])

    def _send_for_bulk_store(self, host: int, message: m.Message) -> None:
        if isinstance(message, m.Uploaded):
            self._other_hosts.on_uploaded(host, message.place)
        self._send(self._data, host, message)

    def _on_message(self, peer: bytes, message: m.Message) -> None:
        if (host := self._hosts.get(peer)) is None:
            return self._on_newcomer(peer, message)
        sender = self.core.roster.hosts[host]
        if isinstance(message, m.Chunk | m.Part):
            self.core.survival.standstill.note_progress()
        if isinstance(message, m.Chunk):
            return self._roots[message.lane].chunk(host, message)
        if isinstance(message, m.Holds):
            if self.core.gathering and (wanted := self._other_hosts.on_holds(host, message)):
                self._send(self._data, host, wanted)
            return self.handle(Tick())
        if isinstance(message, m.Upload | m.Download | m.Part):
            return self._bulk_store.take(host, message)
        if isinstance(message, m.Staged) and message.handle and sender.hello.local:
            with suppress(OSError):
                self._roots[0].borrow(self._descriptor_socket.receive(message.handle), message.handle)
        self.handle(Received(host, message))

    def _on_newcomer(self, peer: bytes, message: m.Message) -> None:
        match message:
            case m.Hello() if not self.core.over:
                host = self._hosts[peer] = next(self._host_numbers)
                self._control[host] = peer
                self._other_hosts.on_hello(host, message)
                self._descriptor_socket = (
                    self._desk.claim(message.descriptor_socket)
                    if message.local and self._desk
                    else self._descriptor_socket
                )
                self.handle(Received(host, message))
            case m.DataHello(host) if host in self._control:
                self._hosts[peer] = host
                self._data[host] = peer
                self._listener.send(message, peer)
            case m.Control(verb):
                self._listener.send(self._obey(verb), peer)
            case _:
                states.NEWCOMER.ignore(message)
                self._listener.hang_up(peer)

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
            return m.Finish(False, f"The run is already {core.shown_phase}.")
        ranks = core.roster.slots
        least = core.admission.min_ranks
        if ranks < least:
            return m.Finish(False, f"Only {ranks} of at least {least} rank(s) have joined: add more.")
        core.start_asked = True
        self.handle(Tick())
        return m.Finish(True, f"Starting with {ranks} rank(s).")

    def _carry_out(self, command: c.Command) -> None:
        roster = self.core.roster
        outbox = self.core.outbox
        match command:
            case c.Send(host, m.Beat() as beat):
                self._send(self._control, host, beat)
            case c.Send(host, message):
                self._disk.in_turn(partial(self._send, self._control, host, message))
            case c.OpenRoot():
                self._roots[command.reduce.lane].open(command)
            case c.CloseRoot():
                self._disk.finish()
                self._roots.clear()
                self._bulk_store.clear()
                self.records.close_job()
                self._close_fit()
            case c.Committed(commit):
                self._roots[commit.lane].commit(command)
                if commit.outcome is not None:
                    self.records.window(commit.outcome.report, command.causes)
                    self._note_hosts(self._remote_hosts())
            case c.Note():
                self.records.note(command)
                if command.kind == "saved":
                    self._note_hosts([])
                if command.kind == "start" and self.folders.is_resumed:
                    log.info(_resuming(self.folders.resume))
                log.log(_LEVELS.get(command.kind, logging.WARNING), command.text)
            case m.Account():
                self.records.epoch(command)
            case c.Disconnect(host):
                self._disk.finish()  # The host's last messages may be among those that wait.
                for peers in (self._control, self._data):
                    if peer := peers.pop(host, None):
                        del self._hosts[peer]
                        self._listener.hang_up(peer)
                self._bulk_store.lose(host)
                self._other_hosts.on_lost(host)
            case m.Configure() as configure:
                self._open_job(configure)
            case c.FileWork(member, request):
                self._on_file(member, request)
            case c.RecordWork(member, m.SumUp()):
                outbox.tell({member} & roster.members.keys(), m.Answer(encoded(self.status.sum_up())))
            case c.RecordWork(member, told) if isinstance(told, m.ForRecord) and member in roster.active:
                self.records.told(told, member, roster.active.index(member), roster.host_of(member).name)
            case c.Recover():
                self._recover(command)

    def _open_job(self, configure: m.Configure) -> None:
        roster = self.core.roster
        folders = self.folders
        chosen = configure.run_dir_chosen and roster.host_of(roster.active[0]).hello.local
        self._roots.clear()
        try:
            folder = folders.open_job(Path(configure.run_dir), chosen=chosen, fits=configure.fit > 0)
        except UsageError as error:
            return self.handle(m.Stop("run_dir", str(error)))
        try:
            opened = folders.open_fit(configure.fit, configure.identity) if configure.fit else OpenedFit(Fit(0))
        except UsageError as error:
            return self.handle(m.Stop("resume", str(error)))
        fit, continues, resume = opened
        view = roster.view()
        overrides = self.core.admission.overrides
        earlier_job = fit.job if continues else ""
        job = self.records.open_job(folder, configure, view, overrides, ours=folders.holds(folder), after=earlier_job)
        states = folders.states
        self._saves.use(folder, states, fit.number)
        self._fit = fit if configure.fit else None
        if configure.fit:
            fit.job = earlier_job or job
            fit.finished = fit.finished and not continues
            target = files.local_path(configure.settings.resilience.save_path)
            states.look_in(folder, *[target.parent] if target else [])
        if resume:
            self._saves.offer(resume)
        place = m.RunPlace(
            run=states.run,
            folder=str(folder),
            states_dir=str(states.folder),
            mark=folders.mark(fit.number),
            fit=fit.number,
            is_resumed=folders.is_resumed,
            continues=continues,
            loggers=tuple(fit.loggers) if continues else (),
        )
        line = self._announce(configure.settings.mode, view, folder)
        self.core.outbox.tell(roster.active, m.Configured(view=view, place=place, resume=resume, line=line))

    def _close_fit(self) -> None:
        if self._fit is not None:
            self._fit.finished = True
            self.folders.states.hosts = []
            self.folders.states.write()

    def _remote_hosts(self) -> list[str]:
        return [host.hello.name for host in self.core.roster.hosts.values() if not host.hello.local]

    def _note_hosts(self, names: list[str]) -> None:
        """Record the hosts that would save on their own if this machine were lost, so that a resume waits for them."""
        states = self.folders.states
        if names != states.hosts:
            states.hosts = names
            states.write()

    def _announce(self, mode: str, view: m.View, folder: Path) -> str:
        """The start-up line for rank 0 to print, unless it was said before. `launch` prints it itself."""
        said = self._announced
        self._announced = (mode, folder)
        if said == self._announced:
            return ""
        line = text.start_line(mode, view.hosts, str(folder), self.core.admission.overrides)
        if self.folders.own is None:
            return line
        log.info(line)
        return ""

    def _on_file(self, member: Member, request: m.OnFile) -> None:
        roster = self.core.roster
        local = member.host in roster.hosts and roster.hosts[member.host].hello.local
        match request:
            case m.Wrote():
                self.has_saved |= request.fit > 0
                self._saves.wrote(request, local=local)
                if request.fit:  # Once the ranks go on, they may delete the state before. A resume must know this one.
                    self._disk.after(self.folders.states.writer.so_far())
            case m.Restart() if self._fit is not None:
                self._saves.restart(request, self._fit.number)
                self._roots[0].move_on(request.progress)
            case m.Logging(places) if self._fit is not None:
                self._fit.loggers = places
                self.folders.states.write()
            case m.Dropped(path):
                self._saves.drop(path, local=local)
            case m.Discard(key):
                self._bulk_store.discard(key)

    def _recover(self, order: c.Recover) -> None:
        """Write the last average, since no rank could save, and then release the ranks."""
        if (last := self._roots[0].last_average()) is None or self._fit is None:
            return self._release(None)
        number = self._fit.number
        step = last[1]["global_step"]
        save_path = self.core.settings.resilience.save_path

        def written(path: str | None) -> None:
            if path:
                self.has_saved = True
                self.folders.states.add(path, number, step, whole=False)
                self._disk.after(self.folders.states.writer.so_far())
                words = f"no rank could save; the last average is in {path}. Pass it as ckpt_path, or to cohort.load."
                self._carry_out(c.Note("recovered", words))
            self._release(path)

        self._disk.after(self._saves.recover(save_path, *last, order, number, self.folders.mark(number)), written)

    def _release(self, path: str | None) -> None:
        self.core.outbox.tell(self.core.roster.active, m.Released(path))
        for command in self.core.outbox.take():
            self._carry_out(command)
