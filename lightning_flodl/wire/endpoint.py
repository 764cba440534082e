"""Carries encrypted channels over a ZeroMQ STREAM socket.

STREAM hands over raw bytes. So one port also serves HTTP, a closed connection is seen at once, and a stranger can make
us hold no more than a greeting. A ROUTER would buffer a whole multipart message before we could check it.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import zmq

from ..core.protocol.messages import Message, Struct
from . import linux
from .channel import Channel, Denied, OtherVersion
from .codec import Encoder, ProtocolError, decode

MAX_STRANGERS = 256
STRANGER_SECONDS = 10.0
MAX_REQUEST = 8192
_READS_PER_CALL = 128
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_DONTWAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE)
# pyzmq's own `send` spends most of its time on enum flags.
_Raw: Any = zmq.backend.Socket
_send = _Raw.send
_recv = _Raw.recv
_get = _Raw.get


class Opened(Struct):
    """The event that a peer has proved the secret, so that messages can flow."""


class Closed(Struct):
    """The event that a connection or a line has ended, or that a dial was refused."""

    cause: str


Event = Message | Opened | Closed
Context = zmq.Context[zmq.Socket[bytes]]


class Endpoint:
    """Owns one socket, with a channel for each peer, and turns the bytes that arrive into events.

    It listens, or dials one address until that answers. `http` turns the head of an HTTP request into a response.
    """

    def __init__(self, context: Context, secret: str, http: Callable[[bytes], bytes] | None = None) -> None:
        self.socket = context.socket(zmq.STREAM)
        # Flow control is the protocol's own, so a send neither blocks nor drops.
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.setsockopt(zmq.RCVHWM, 128)
        self.socket.setsockopt(zmq.LINGER, 1000)
        self.socket.setsockopt(zmq.RECONNECT_IVL, 10)
        self.socket.setsockopt(zmq.RECONNECT_IVL_MAX, 500)
        self.socket.setsockopt(zmq.CONNECT_TIMEOUT, 3000)
        self.peer: bytes | None = None
        self._heard: set[bytes] = set()
        # Strangers must leave descriptors for the hosts and the record.
        self._most_strangers = min(MAX_STRANGERS, linux.allow_open_files(4 * MAX_STRANGERS) // 4)
        self._secret = secret
        self._http = http
        self._dialer = False
        self._encoder = Encoder()
        self._channels: dict[bytes, Channel] = {}
        self._strangers: dict[bytes, float] = {}
        self._requests: dict[bytes, bytes] = {}
        self._ignored: set[bytes] = set()
        self._ready: deque[tuple[bytes, Event]] = deque()

    def bind(self, address: str) -> str:
        self.socket.setsockopt(zmq.IPV6, address.startswith(("tcp://[", "tcp://*")))
        self.socket.bind(address)
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def dial(self, address: str) -> "Endpoint":
        self._dialer = True
        self.socket.setsockopt(zmq.IPV6, address.startswith("tcp://["))
        self.socket.connect(address)
        return self

    def send(self, message: Message, peer: bytes | None = None) -> None:
        """Send to `peer`, or to the dialed one. A peer that is gone is skipped: its `Closed` tells of that."""
        if peer := peer or self.peer:
            self.write(self.encode(message), peer)

    def encode(self, message: Message) -> bytes:
        return self._encoder.encode(message)

    def write(self, payload: bytes, peer: bytes) -> None:
        if (channel := self._channels.get(peer)) and channel.open:
            for record in channel.seal(payload):
                self._write(peer, record)

    @property
    def is_connected(self) -> bool:
        return bool(self._channels)

    def take_heard(self) -> set[bytes]:
        """The authenticated peers from which any byte has come since the last call."""
        heard = self._heard
        self._heard = set()
        return heard

    def hang_up(self, peer: bytes) -> None:
        self._write(peer, b"")
        self._forget(peer)

    def events(self) -> Iterator[tuple[bytes, Event]]:
        """What has arrived: `Opened`, messages and `Closed`, only ever for authenticated peers or a failed dial."""
        ready = self._ready
        for peer, pieces in () if ready else self._read():
            events = self._on_data(peer, b"".join(pieces)) if pieces else self._on_notice(peer)
            ready += [(peer, event) for event in events]
        while ready:
            yield ready.popleft()
        if self._strangers:
            self._turn_away_strangers()

    def next_event(self, timeout: float = 0.0) -> Event | None:
        """For a dialer: one event, or None if there is none within `timeout` seconds."""
        if timeout and not self._ready:
            poll([self], (), timeout)
        return next(self.events(), (None, None))[1]

    def _read(self) -> list[tuple[bytes, list[bytes]]]:
        """ZeroMQ reads 8 KiB at a time, so each peer's pieces are taken together. No pieces stand for a notice."""
        socket = self.socket
        runs = []
        latest: dict[bytes, list[bytes]] = {}
        for _ in range(_READS_PER_CALL):
            if not _get(socket, _EVENTS) & _POLLIN:
                break
            peer = _recv(socket, _DONTWAIT)
            data = _recv(socket, _DONTWAIT)
            if not data:
                latest.pop(peer, None)
                runs.append((peer, list[bytes]()))
            elif peer in latest:
                latest[peer].append(data)
            else:
                latest[peer] = [data]
                runs.append((peer, latest[peer]))
        return runs

    def _write(self, peer: bytes, data: bytes) -> None:
        try:
            _send(self.socket, peer, _MORE | _DONTWAIT)
            _send(self.socket, data, _DONTWAIT)
        except zmq.ZMQError:
            return

    def _forget(self, peer: bytes) -> None:
        for table in (self._channels, self._strangers, self._requests):
            table.pop(peer, None)
        self._ignored.discard(peer)
        self._heard.discard(peer)

    def _on_notice(self, peer: bytes) -> list[Event]:
        """An empty frame marks both ends of a connection's life."""
        channel = self._channels.get(peer)
        if channel is not None:
            self._forget(peer)
            return [Closed("the connection closed")] if channel.open else []
        self._channels[peer] = channel = Channel(self._secret, dialer=self._dialer)
        if self._dialer:
            self._write(peer, channel.reply())
        else:
            self._strangers[peer] = time.monotonic()
        return []

    def _on_data(self, peer: bytes, data: bytes) -> list[Event]:
        channel = self._channels.get(peer)
        if channel is None or peer in self._ignored:
            return []
        was_open = channel.open
        if not was_open and self._http and (peer in self._requests or (channel.silent and data[:1].isalpha())):
            self._on_request(peer, data, self._http)
            return []
        try:
            events: list[Event] = [decode(payload) for payload in channel.feed(data)]
        except ProtocolError as error:
            told = isinstance(error, (Denied, OtherVersion)) and not self._dialer
            if told and (reply := channel.reply()):
                self._write(peer, reply)
                self._ignored.add(peer)  # Hanging up now could cut the answer off.
            else:
                self.hang_up(peer)
            return [Closed(str(error))] if was_open or self._dialer else []
        if was_open:
            self._heard.add(peer)
            return events
        if reply := channel.reply():
            self._write(peer, reply)
        if not channel.open:
            return []
        self._strangers.pop(peer, None)
        if self._dialer:
            self.peer = peer
        return [Opened(), *events]

    def _on_request(self, peer: bytes, data: bytes, http: Callable[[bytes], bytes]) -> None:
        request = self._requests[peer] = self._requests.get(peer, b"") + data
        if len(request) > MAX_REQUEST:
            self.hang_up(peer)
        elif b"\r\n\r\n" in request or b"\n\n" in request:
            self._write(peer, http(request))
            self._ignored.add(peer)  # The client hangs up once it has read Content-Length bytes.

    def _turn_away_strangers(self) -> None:
        now = time.monotonic()
        for peer, since in list(self._strangers.items()):
            if len(self._strangers) <= self._most_strangers and now - since < STRANGER_SECONDS:
                return
            self.hang_up(peer)


def poll(endpoints: Iterable[Endpoint], descriptors: Iterable[int], seconds: float) -> set[object]:
    """Wait until one of them has something to read, and return the descriptors and sockets that have."""
    waited: list[Any] = [*[endpoint.socket for endpoint in endpoints], *descriptors]
    return {ready for ready, _ in zmq.zmq_poll([(each, _POLLIN) for each in waited], int(seconds * 1000))}
