"""Two channels paired in memory, and what a third party can do between them."""

import msgpack
import pytest
from hypothesis import given, settings, strategies as st

from lightning_flodl.core.options import Pacing, Settings
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.version import PROTOCOL
from lightning_flodl.wire import channel as channels
from lightning_flodl.wire.channel import MAGIC, MAX_RECORD, Channel, Denied, OtherVersion
from lightning_flodl.wire.codec import Encoder, ProtocolError, decode

OPENING = MAGIC + PROTOCOL.to_bytes(2, "big")
fuzzed = settings(derandomize=True, deadline=None, database=None, max_examples=500)


def paired(secret="one"):
    dialer, listener, heard = Channel(secret, dialer=True), Channel("one", dialer=False), b""
    for _ in range(2):
        heard += (sent := dialer.reply())
        listener.feed(sent)
        dialer.feed(listener.reply())
    assert dialer.open and listener.open
    return dialer, listener, heard


def test_messages_arrive_whole_and_unreadable_however_they_are_cut():
    dialer, listener, _ = paired()
    payloads = [b"", b"plain words", bytes(2 * MAX_RECORD + 5), bytes(MAX_RECORD)]
    stream = b"".join(record for payload in payloads for record in dialer.seal(payload))
    assert b"plain words" not in stream
    assert [each for at in range(0, len(stream), 4099) for each in listener.feed(stream[at : at + 4099])] == payloads


def test_another_secret_or_version_is_refused(monkeypatch):
    with pytest.raises(Denied):
        paired("two")
    greeting = Channel("one", dialer=True).reply()
    monkeypatch.setattr(channels, "PROTOCOL", PROTOCOL + 1)
    with pytest.raises(OtherVersion, match=f"speaks protocol {PROTOCOL}"):
        Channel("one", dialer=False).feed(greeting)


def test_no_replay_reordering_or_reflection():
    dialer, listener, handshake = paired()
    (first,), (second,) = dialer.seal(b"first"), dialer.seal(b"second")
    assert listener.feed(first) == [b"first"]
    for victim, data in (
        (listener, first),
        (dialer, second),
        (paired()[1], first),
        (Channel("one", dialer=False), handshake + first),
    ):
        with pytest.raises(ProtocolError):
            victim.feed(data)


def test_every_flipped_bit_is_noticed():
    for bit in range(8 * (4 + 6 + 16)):
        dialer, listener, _ = paired()
        record = bytearray(dialer.seal(b"tensor")[0])
        record[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ProtocolError):
            listener.feed(bytes(record) + bytes(2 * MAX_RECORD))


@fuzzed
@given(
    st.sampled_from([b"", MAGIC, OPENING, OPENING + bytes(range(32))]),
    st.lists(st.binary(max_size=200)),
)
def test_a_stranger_gets_nothing_in_and_little_held(opening, pieces):
    listener = Channel("one", dialer=False)
    try:
        for piece in (opening, *pieces):
            assert listener.feed(piece) == [] and not listener.open and len(listener._buffer) < 64
    except ProtocolError:
        assert not listener.open


VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.sampled_from(["Plan", "Leave", "eval", "@"]),
    lambda inner: st.lists(inner, max_size=4) | st.fixed_dictionaries({"@": inner}),
)


@fuzzed
@given(st.binary(max_size=60) | VALUES.map(msgpack.packb))
def test_only_messages_come_out_of_the_codec(data):
    try:
        assert type(decode(data)) in m.TYPES
    except ProtocolError as error:
        assert "message" in str(error)


def test_nested_messages_round_trip():
    message = m.FromRanks(((3, m.Configure(Settings("cpu_async", Pacing(ratios=[2, 1])), "run")),))
    assert decode(Encoder().encode(message)) == message
