"""Runs a cohort's ranks as threads of one process.

`Ranks` has only their reducers, and plays the coordinator's part by hand. `Run` has the real coordinator.
"""

import itertools
import os
import threading
from collections import defaultdict, deque
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from lightning_flodl.core.averaging import mass
from lightning_flodl.core.averaging.layout import lay_out
from lightning_flodl.core.averaging.outer import Lead
from lightning_flodl.core.cohort.commands import OpenRoot, Send
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.coordinator import Coordinator, Received
from lightning_flodl.core.options import OuterRule
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.rank.cohort import CohortHandle
from lightning_flodl.rank.group_reducer import GroupReducer
from lightning_flodl.rank.link import Halt, Link
from lightning_flodl.rank.shared_reducer import SharedReducer
from lightning_flodl.rank.tensors import Tensors, describe
from lightning_flodl.sidecar.relay import Relay
from lightning_flodl.sidecar.root import Root
from lightning_flodl.wire.shared import Memory
from tests.support.descriptors import paired

CPU, SECONDS = torch.device("cpu"), 20


class Group:
    """One rank's end of a process group. The first `failures` collectives spoil their tensor, and raise."""

    def __init__(self, member, tensors, barrier):
        self.failures, self._member, self._tensors, self._barrier = 0, member, tensors, barrier

    def run(self, reduce, name, start):
        start(self)

    def allreduce(self, tensors):
        self._combine(tensors[0], sum)

    def broadcast(self, tensors, options):
        self._combine(tensors[0], lambda all_of_them: all_of_them[options.rootRank])

    def close(self):
        pass

    def _combine(self, tensor, combine):
        if self.failures:
            self.failures -= 1
            tensor.fill_(99)
            raise RuntimeError("the connection was reset\nand a long trace")
        self._tensors[self._member] = tensor.clone()
        self._barrier.wait()
        tensor.copy_(combine(self._tensors))
        self._barrier.wait()


class Ranks:
    """`way` is "one host", "hosts" with a rank each, or "group". `told` has what the coordinator has heard."""

    def __init__(self, way, modules, rule="mean", *, in_place=False):
        self.modules, self.members, self.told = modules, tuple(range(len(modules))), []
        self._way, self._rule, self._round, self._inbox = way, OuterRule(rule, 1.0, 0.5), 0, deque()
        self._barrier = threading.Barrier(len(modules), self._coordinate, SECONDS)
        self._hosts = [self.members] if way == "one host" else [(member,) for member in self.members]
        self._root = Root(lambda host, chunk: self._inbox.append(partial(self._relays[host].chunk, chunk)))
        self._relays = [Relay(self.told.append, partial(self._up, host)) for host in range(len(self._hosts))]
        meeting = [None] * len(modules), threading.Barrier(len(modules), timeout=SECONDS)
        self.groups = [Group(member, *meeting) for member in self.members]
        self._descriptor_sockets = {}
        self.reducers = [self._reducer(member, in_place) for member in self.members]
        self._lead = None
        self.seed()

    def seed(self, source=0, momentum=None, keeps_start=False):
        self._layout = lay_out(describe(self.modules[source], None), momentum=self._rule.has_momentum)
        self._order = {"weights": mass.weigh({source: 1}), "seed": True, "keeps_start": keeps_start}
        self._lead = None
        self._each(
            lambda reducer, module: reducer.seed(
                Tensors(module, self._layout, CPU), source, momentum, keeps_start=keeps_start
            )
        )

    def snapshot(self):
        for reducer in self.reducers:
            reducer.snapshot()

    def reduce(self, steps, **options):
        self._order = {"weights": mass.weigh(dict(enumerate(steps))), **options}
        self._each(lambda reducer, _: reducer.accept(reducer.wait()))

    def average(self, steps, **options):
        self.snapshot()
        self.reduce(steps, **options)
        for reducer in self.reducers:
            reducer.load()

    def extrapolate(self, steps, stretch, momentum, flatten=0.0):
        """Leaves the modules as they are."""
        for reducer in self.reducers:
            reducer.extrapolates = True
        self.snapshot()
        bounds = tuple(map(min, zip(*(each.ranges() for each in self.reducers), strict=True)))
        self._lead = Lead(stretch, momentum, flatten, bounds)
        self.reduce(steps, rule=OuterRule("extrapolate"))
        lead, self._lead = self._lead, None
        return lead

    def spoiled(self):
        """The members whose snapshots would be rejected."""
        self.snapshot()
        if self._way == "group":
            return [member for member in self.members if not self.reducers[member].finite]
        self._order = {"weights": mass.weigh(dict.fromkeys(self.members, 1))}
        self._relay(self._open())
        return [member for each in self.told if isinstance(each, m.Spoiled) for member in each.members]

    def _reducer(self, member, in_place):
        own, self._descriptor_sockets[member] = paired()
        link = SimpleNamespace(
            send=partial(self._hear, member), wait=partial(self._wait, member), descriptor_socket=own
        )
        view = m.View(self.members, ("host",) * len(self.members), self.members)
        cohort = CohortHandle(link, m.Seat(member=member, slot=0, view=view))
        if self._way == "group":
            return GroupReducer(cohort, CPU, self.groups[member])
        return SharedReducer(cohort, CPU, in_place=in_place)

    def _each(self, work):
        with ThreadPoolExecutor(len(self.members)) as pool:
            list(pool.map(work, self.reducers, self.modules))

    def _hear(self, member, message):
        if isinstance(message, m.Share):
            receive = partial(Memory.receive, self._descriptor_sockets[member])
            memories = receive(message.slot), message.start and receive(message.start)
            self._relays[member % len(self._relays)].share(member, message.layout, *memories)
        elif not isinstance(message, m.Seed):
            self.told.append(message)

    def _wait(self, member, state):
        self._barrier.wait()
        answer = self._answers[member % len(self._answers)]
        assert state.accepts(answer)
        if isinstance(answer, m.Commit) and answer.average:
            self._descriptor_sockets[member].send(self._relays[member % len(self._relays)].memory(answer.average).fd)
        return answer

    def _up(self, host, chunk):
        self._inbox.append(partial(self._root.chunk, host, chunk))

    def _open(self):
        self._round += 1
        self.told.clear()
        hosts = len(self._hosts) * (self._way == "hosts")
        return m.Reduce(round=self._round, hosts=hosts, group=self.members, **{"rule": self._rule} | self._order)

    def _relay(self, reduce):
        self._root.open(OpenRoot(reduce, self._layout, tuple(range(len(self._hosts)))))
        for relay, members in zip(self._relays, self._hosts, strict=True):
            relay.reduce(replace(reduce, weights={k: weight for k, weight in reduce.weights.items() if k in members}))
        while self._inbox:
            self._inbox.popleft()()

    def _coordinate(self):
        if self._way != "group":
            self._relay(self._open())
            commit = self._commit()
            self._answers = [relay.commit(commit) for relay in self._relays]
        elif self.told and all(isinstance(each, m.Staged) for each in self.told):
            self._answers = [self._commit()]
        else:
            self.broken = list(self.told)
            self._answers = [self._open()]

    def _commit(self):
        products = {member: each for staged in self.told for member, each in staged.ranks.items()}
        scale = mass.step_scale(self._rule, products, self.told[0].mean)
        self.products = products, self.told[0].mean
        self.told.clear()
        return m.Commit(round=self._round, scale=scale, lead=self._lead)


class MemoryLink(Link):
    """A rank's link to a `Run`, whose messages need no socket."""

    def __init__(self, run, seat):
        self.seat = seat
        self.inbox = deque()
        self.is_waiting = False
        self.descriptor_socket, self.far_socket = paired()
        self._run = run
        self._transfers = itertools.count()

    def send(self, message):
        self._run.hear(self, message)

    def wait(self, state):
        with self._run.changed:
            self.is_waiting = True
            self._run.changed.notify_all()
            assert self._run.changed.wait_for(lambda: self.inbox, SECONDS), "no answer has come"
            self.is_waiting = False
            message = self.inbox.popleft()
        if isinstance(message, m.Abort):
            raise Halt(message)
        assert state.accepts(message)
        return message

    def close(self):
        self.descriptor_socket.close()
        self.far_socket.close()


class Run:
    """Opens a fit for `size` ranks on one host, at the real coordinator, and plays the part of that host's agent.

    `cohorts` has each first rank's view of the cohort. If `upload_error` is set, the next upload ends with it.
    """

    def __init__(self, size, settings):
        self.changed = threading.Condition()
        self.upload_error = ""
        self._coordinator = Coordinator(Admission(size), "run", 0.0)
        self._links = {}
        self._up = deque()
        self._relays = defaultdict(partial(Relay, self._up.append, None))
        self._uploads = {}
        self._downloads = []
        self._threads = ThreadPoolExecutor(8)
        self._tell(m.Hello(name="host", devices=("cpu",) * size, local=True))
        self.cohorts = [CohortHandle(link, link.seat) for link in self._links.values()]
        for cohort in self.cohorts:
            cohort.link.send(m.Configure(settings, "run", fit=1))

    def start(self, work, *arguments):
        """Begin some work on a thread of its own, and return its future."""
        future = self._threads.submit(work, *arguments)
        future.add_done_callback(lambda _: self._tell())
        return future

    def each(self, work, ranks):
        """Do the same work for all of these ranks at once, and return their results."""
        futures = [self.start(work, rank) for rank in ranks]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
        return [future.result() for future in futures]

    def let_run(self, cohort, future):
        """Return when that rank has done its work, or can get no further without the others."""
        link = cohort.link
        with self.changed:
            assert self.changed.wait_for(lambda: future.done() or (link.is_waiting and not link.inbox), SECONDS)

    def seat_another(self):
        """The cohort as a rank sees it that is about to join."""
        self._tell(m.Vacancy(len(self._links)))
        link = self._links[max(self._links)]
        assert link.seat.joining, "the coordinator has given no seat"
        return CohortHandle(link, link.seat)

    def kill(self, cohort):
        with self.changed:
            for relay in self._relays.values():
                relay.forget(cohort.member)
            self._tell(m.Exited(member=cohort.member, cause="it was killed", code=-9))

    def close(self):
        with self.changed:
            for link in self._links.values():
                link.inbox.extend([m.Abort(reason="test", text="The test is over.")] * 2)
            self.changed.notify_all()
        self._threads.shutdown()
        for link in self._links.values():
            link.close()
        for key in list(self._uploads):
            self._discard(key)

    def hear(self, link, message):
        member = link.seat.member
        with self.changed:
            match message:
                case m.Share(slot=None):
                    self._relays[message.lane].release(member)
                case m.Share():
                    self._relays[message.lane].share(
                        member, message.layout, Memory.receive(link.far_socket, message.slot)
                    )
                case m.Put():
                    self._upload(link, message)
                case m.Get():
                    self._downloads.append((link, message))
                case m.Discard(key):
                    self._discard(key)
                case _:
                    self._up.append(m.FromRanks(((member, message),)))
            self._deliver_downloads()
            self._tell()

    def _upload(self, link, put):
        fd = link.far_socket.receive(put.file)
        for key in put.keys:
            self._discard(key)
            self._uploads[key] = (os.dup(fd), self.upload_error)
        os.close(fd)
        self.upload_error = ""
        link.inbox.append(m.Delivery(put.number, None, ""))

    def _discard(self, key):
        if key in self._uploads:
            fd, _ = self._uploads.pop(key)
            os.close(fd)

    def _deliver_downloads(self):
        for link, get in list(self._downloads):
            if get.key in self._uploads:
                self._downloads.remove((link, get))
                fd, error = self._uploads[get.key]
                link.inbox.append(m.Delivery(get.number, None if error else link.far_socket.send(fd), error))

    def _tell(self, *messages):
        """Give the coordinator these messages and all that follow from them, and wake whoever waits."""
        with self.changed:
            self._up.extend(messages)
            while self._up:
                for command in self._coordinator.handle(Received(0, self._up.popleft()), 0.0):
                    if isinstance(command, Send):
                        self._obey(command.message)
            self.changed.notify_all()

    def _obey(self, message):
        match message:
            case m.Seat():
                self._links[message.member] = MemoryLink(self, message)
            case m.ToRanks(members, item):
                for member in members:
                    self._links[member].inbox.append(item)
            case m.Reduce():
                self._relays[message.lane].reduce(message)
            case m.Commit():
                relay = self._relays[message.lane]
                commit = relay.commit(message)
                for member in commit.plans:
                    if commit.average:
                        self._links[member].far_socket.send(relay.memory(commit.average).fd)
                    self._links[member].inbox.append(commit)
