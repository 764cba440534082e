"""Lines over real sockets that break, on a clock that the test turns; and what a dialer can say to a listener."""

import os
import random
import tempfile
from contextlib import closing
from types import SimpleNamespace

import pytest
import zmq
from hypothesis import given, settings, strategies as st

from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar.bulk_store import BulkStore
from lightning_flodl.sidecar.bulk_transfers import BulkTransfers
from lightning_flodl.sidecar.saves import Saves
from lightning_flodl.wire import bulk, line as lines
from lightning_flodl.wire.endpoint import Closed, Endpoint, Opened, poll
from lightning_flodl.wire.line import Dialer, Listener
from rig.processes import SECRET
from rig.proxy import Proxy

TIMEOUT = 30.0


class Pair:
    """`up` and `down` have what each end has got. Time passes ten times as fast as it really does."""

    def __init__(self, host="127.0.0.1"):
        self.context, self.now, self.up, self.down = zmq.Context(), 0.0, [], []
        self.listener = Listener(Endpoint(self.context, SECRET))
        self.proxy = Proxy(int(self.listener.endpoint.bind("tcp://127.0.0.1:0").rpartition(":")[2]))
        self.dialer = Dialer(self.context, SECRET, f"tcp://{host}:{self.proxy.port}", self.now)
        self.until(lambda: self.down)
        assert self.down.pop() == Opened()
        (self.token,) = self.listener.lines

    def turn(self):
        self.now += 0.001 if poll([self.listener.endpoint, self.dialer.endpoint], (), 0.005) else 0.05
        self.up += [event for _, event in (*self.listener.events(self.now), *self.listener.tick(self.now, TIMEOUT))]
        self.dialer.tick(self.now, TIMEOUT)
        self.down += self.dialer.events(self.now)

    def until(self, condition):
        deadline = self.now + 200
        while not condition():
            assert self.now < deadline, (self.up[-3:], self.down[-3:])
            self.turn()

    def close(self):
        self.proxy.close()
        self.context.destroy(0)


@pytest.fixture
def pair():
    with closing(Pair()) as made:
        yield made


@pytest.mark.parametrize("fault", ["cut", "forget"])
def test_each_message_comes_once_and_in_order_however_connections_break(pair, fault):
    rng = random.Random(0)
    sent = [m.Chunk(0, number, rng.randbytes(rng.choice((0, 99, 300_000)))) for number in range(120)]
    for number, message in enumerate(sent):
        pair.dialer.send(message)
        pair.listener.send(message, pair.token)
        pair.turn()
        if number % 40 == 20:
            before = pair.proxy.connections
            getattr(pair.proxy, fault)()
            pair.until(lambda before=before: pair.proxy.connections > before and pair.dialer.line.peer)
    pair.until(lambda: not pair.dialer.line.in_flight and not pair.listener.lines[pair.token].in_flight)
    assert pair.up == pair.down == sent and pair.proxy.connections >= 4


def test_an_idle_line_is_kept_alive_both_ways(pair):
    before, started = list(pair.proxy.carried), pair.now
    pair.until(lambda: pair.now > started + 2 * TIMEOUT)
    assert all(now - then > 20 * TIMEOUT for now, then in zip(pair.proxy.carried, before, strict=True))
    assert pair.up == pair.down == [] and pair.proxy.connections == 1


def test_a_line_that_cannot_be_dialled_again_ends_on_both_sides(pair):
    started = pair.now
    pair.proxy.close()
    pair.until(lambda: pair.up and pair.down)
    assert pair.up == pair.down == [Closed("the connection closed")] and pair.now - started < 2 * lines.GRACE_SECONDS


def test_a_line_that_carries_nothing_ends(pair):
    pair.dialer.tick = lambda *_: None
    pair.until(lambda: pair.up)
    assert pair.up == [Closed("nothing came for 45 s")]


def test_a_line_whose_messages_never_get_through_ends(pair):
    """As on a path that drops only large packets."""
    stock = Endpoint.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Endpoint, "write", lambda self, data, peer: len(data) > 999 or stock(self, data, peer))
        pair.dialer.send(m.Chunk(0, 0, bytes(9999)))
        for _ in range(lines.MOST_FRUITLESS):
            before = pair.proxy.connections
            pair.proxy.forget()
            pair.until(lambda before=before: pair.down or (pair.proxy.connections > before and pair.dialer.line.peer))
        pair.until(lambda: pair.down)
    assert "MTU" in pair.down[0].cause


def test_each_address_of_a_name_is_tried(monkeypatch):
    found = [(0, 0, 0, "", (host, 0)) for host in ("::1", "127.0.0.1")]
    monkeypatch.setattr(lines, "socket", SimpleNamespace(getaddrinfo=lambda *_, **__: found, SOCK_STREAM=1))
    with closing(Pair("both.test")) as pair:
        assert pair.now > lines.ADDRESS_SECONDS


NUMBERS = st.integers(-2, 5)
EVENTS = st.one_of(
    st.builds(
        m.Connect,
        token=st.sampled_from([b"", b"a", b"b"]),
        received=NUMBERS,
        is_new=st.booleans(),
        is_near=st.booleans(),
    ),
    st.builds(m.Confirm, NUMBERS),
    st.sampled_from([m.Hangup(), m.Leave(), Opened(), Closed("closed"), m.Chunk(0, 0, b"data")]),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.lists(st.tuples(st.sampled_from([b"1", b"2", b"3"]), EVENTS), max_size=12))
def test_no_order_of_words_confuses_a_listener(events):
    quiet = dict.fromkeys(("send", "write", "hang_up"), lambda *_: None)
    listener = Listener(SimpleNamespace(events=lambda: events, encode=lambda _: b"word", take_heard=set, **quiet))
    for token, event in listener.events(0.0):
        assert isinstance(event, Closed) or token in listener.lines
        listener.send(m.Leave(), token)
    assert listener._tokens == {line.peer: token for token, line in listener.lines.items() if line.peer}
    list(listener.tick(99.0, TIMEOUT))
    assert not listener.lines and not listener._tokens


def test_a_file_goes_up_and_down_in_bounded_parts_through_a_break(pair):
    told, content, most = [], os.urandom(3 * bulk.IN_FLIGHT_BYTES + 5), 0
    bulk_store = BulkStore(Saves(), lambda _, message: pair.listener.send(message, pair.token))
    bulk_transfers = BulkTransfers(pair.dialer.send, lambda asker, file, text: told.append((asker[0], file, text)))

    def carried():
        nonlocal most
        while pair.up:
            bulk_store.take(0, pair.up.pop(0))
        while pair.down:
            bulk_transfers.take(pair.down.pop(0))
        bulk_transfers.outgoing.pump(pair.dialer.line)
        bulk_store.pump(lambda _: pair.listener.lines[pair.token])
        most = max(most, pair.dialer.line.in_flight, pair.listener.lines[pair.token].in_flight)
        if pair.proxy.connections == 1 and pair.proxy.carried[0] > bulk.IN_FLIGHT_BYTES:
            pair.proxy.cut()
        return len(told) == 3

    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        for member in (1, 2):
            bulk_transfers.get(member, m.Get("state"))
        bulk_transfers.put(0, m.Put(keys=("state",)), file)
        pair.until(carried)
    assert [member for member, _, _ in told] == [0, 1, 2] and told[1][1] is told[2][1]
    assert os.pread(told[1][1].fileno(), 2**30, 0) == content and pair.proxy.connections > 1
    assert most < bulk.IN_FLIGHT_BYTES + 2 * bulk.PART_BYTES and pair.proxy.carried[1] < 1.1 * len(content)


def test_who_waits_for_a_lost_hosts_file_is_told():
    sent = []
    bulk_store = BulkStore(None, lambda host, message: sent.append((host, message)))
    bulk_store.take(0, m.Upload(0, m.Put(keys=("state",))))
    bulk_store.take(1, m.Download(7, m.Get("state")))
    bulk_store.lose(0)
    assert sent[-1] == (1, m.Part(transfer=7, data=b"", last=True, error=m.SENDER_LOST))
