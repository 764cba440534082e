"""Provides lines, which deliver each message once and in order over connections that may break and be dialled again.

Each side keeps what it has sent until the other confirms it, and sends the rest again on a new connection.
Confirmations also keep an idle connection alive.
"""

import secrets
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from urllib.parse import urlsplit

import zmq

from ..core.options import heartbeat_interval
from ..core.protocol.messages import Chunk, Confirm, Connect, Hangup, Message, Part
from .endpoint import Closed, Context, Endpoint, Event, Opened

# The time to dial again after a connection has closed. Within a host there is none: only a death closes one there.
GRACE_SECONDS = 4.0
# A name's next address is tried after this long without a connection.
ADDRESS_SECONDS = 1.0
# A line ends after so many connections in a row over which nothing that it sent was confirmed.
MOST_FRUITLESS = 4
_FRUITLESS = "connections open, and carry no large message: check the MTU of the link"
_CONFIRM_BYTES = 2**18


class Line:
    """Keeps the account at one end of a line: what it has received, and what it has sent that is not confirmed yet.

    `in_flight` counts the bytes that are not confirmed, and `heard` is when a byte last came.
    """

    def __init__(self, now: float) -> None:
        self.received = 0
        self.in_flight = 0
        self.fruitless = 0
        self._confirmed = 0
        self._owed = 0
        self.heard = now
        self._told = now
        self.closed_at: float | None = None
        self._unconfirmed: deque[bytes] = deque()
        self._connection: tuple[Endpoint, bytes] | None = None

    @property
    def peer(self) -> bytes | None:
        return self._connection[1] if self._connection else None

    def send(self, payload: bytes) -> None:
        self._unconfirmed.append(payload)
        self.in_flight += len(payload)
        if self._connection:
            self._connection[0].write(payload, self._connection[1])

    def connect(self, endpoint: Endpoint, peer: bytes, received: int) -> None:
        """Go on over a new connection, and send again all but the messages that the other end has `received`."""
        self._connection = (endpoint, peer)
        self.closed_at = None
        self._drop_up_to(received)
        self.fruitless += bool(self._unconfirmed)
        self.confirm()
        for payload in self._unconfirmed:
            endpoint.write(payload, peer)

    def disconnect(self) -> None:
        self._connection = None

    def take(self, message: Message) -> bool:
        """Account for a message that has come. Returns False for a confirmation, which is not for the line's user."""
        if isinstance(message, Confirm):
            self._drop_up_to(message.received)
            return False
        self.received += 1
        self._owed += len(message.data) if isinstance(message, Chunk | Part) else 0
        if self._owed >= _CONFIRM_BYTES:
            self.confirm()
        return True

    def confirm(self) -> None:
        self._owed = 0
        if self._connection:
            self._connection[0].send(Confirm(self.received), self._connection[1])

    def keep_alive(self, now: float, timeout: float, *, unasked: bool) -> None:
        """Send a confirmation if one is due as a sign of life. Only a dialer sends one `unasked`.

        A listener only answers, so that the dialer's silence tells it of a break in either direction.
        """
        if now - self._told >= heartbeat_interval(timeout) and (unasked or self.heard >= self._told):
            self._told = now
            self.confirm()

    def _drop_up_to(self, received: int) -> None:
        while self._confirmed < received and self._unconfirmed:
            self._confirmed = self._confirmed + 1
            self.fruitless = 0
            self.in_flight -= len(self._unconfirmed.popleft())


class Listener:
    """Accepts lines at one endpoint, and knows each by the token that its dialer chose."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.lines: dict[bytes, Line] = {}
        self._tokens: dict[bytes, bytes] = {}
        self._near: set[bytes] = set()

    def send(self, message: Message, token: bytes) -> None:
        if line := self.lines.get(token):
            line.send(self.endpoint.encode(message))

    def hang_up(self, token: bytes) -> None:
        """End a line for good. A dialer that misses the `Hangup` dials again, and gets it then."""
        self._near.discard(token)
        if (line := self.lines.pop(token, None)) and (peer := line.peer):
            del self._tokens[peer]
            self.endpoint.send(Hangup(), peer)
            self.endpoint.hang_up(peer)

    def events(self, now: float) -> Iterator[tuple[bytes, Event]]:
        for peer, event in self.endpoint.events():
            token = self._tokens.get(peer, b"")
            if (line := self.lines.get(token)) is None:
                self._on_unknown(peer, event, now)
            elif isinstance(event, Hangup) or (isinstance(event, Closed) and token in self._near):
                self.hang_up(token)
                yield token, Closed("the connection closed")
            elif isinstance(event, Closed):
                del self._tokens[peer]
                line.closed_at = now
                line.disconnect()
            elif isinstance(event, Message) and line.take(event):
                yield token, event

    def tick(self, now: float, timeout: float) -> Iterator[tuple[bytes, Closed]]:
        """Keep the lines alive, and yield those that have ended. A silent one gets 1.5 times the heartbeat timeout."""
        for peer in self.endpoint.take_heard():
            if line := self.lines.get(self._tokens.get(peer, b"")):
                line.heard = now
        for token, line in list(self.lines.items()):
            line.keep_alive(now, timeout, unasked=False)
            closed = line.closed_at is not None and now - line.closed_at > GRACE_SECONDS
            cause = "the connection closed" if closed else _FRUITLESS * (line.fruitless >= MOST_FRUITLESS)
            if cause or now - line.heard > 1.5 * timeout:
                self.hang_up(token)
                yield token, Closed(cause or f"nothing came for {1.5 * timeout:g} s")

    def _on_unknown(self, peer: bytes, event: Event, now: float) -> None:
        if isinstance(event, Connect) and (event.token in self.lines or event.is_new):
            line = self.lines.setdefault(event.token, Line(now))
            if broken := line.peer:
                del self._tokens[broken]
                self.endpoint.hang_up(broken)
            self._tokens[peer] = event.token
            self._near |= {event.token} if event.is_near else set()
            line.connect(self.endpoint, peer, event.received)
        elif isinstance(event, Connect):
            self.endpoint.send(Hangup(), peer)
        elif isinstance(event, Message):
            self.endpoint.hang_up(peer)


class LateEnd:
    """Notes that a data line has ended, which counts as a loss only after a grace period.

    A side that exits ends both of its lines, and the end of the data line may overtake its last control messages.
    """

    def __init__(self, cause: str, now: float) -> None:
        self.cause = cause
        self._counts_at = now + GRACE_SECONDS

    def counts(self, now: float) -> bool:
        return now >= self._counts_at


def addresses_of(address: str) -> list[str]:
    """Resolve a host's name to all its addresses, since ZeroMQ would try only the first, in one family.

    A name that does not resolve yet is left to ZeroMQ.
    """
    parts = urlsplit(address)
    with suppress(OSError, UnicodeError):
        if parts.scheme == "tcp":
            hosts = (str(each[4][0]) for each in socket.getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM))
            return [f"tcp://{f'[{host}]' if ':' in host else host}:{parts.port}" for host in dict.fromkeys(hosts)]
    return [address]


class Dialer:
    """Opens a line to one address, and dials again when its connection breaks.

    Its events are `Opened`, once, then messages, and `Closed` when the line has ended for good.
    """

    def __init__(self, context: Context, secret: str, address: str, now: float) -> None:
        self.line = Line(now)
        self._context = context
        self._secret = secret
        self._token = secrets.token_bytes(16)
        self._is_near = address.startswith("ipc:")
        self._is_new = True
        self._has_ended = False
        self._several = len(addresses := addresses_of(address)) > 1
        self._addresses = cycle(addresses)
        self._ready = deque[Event]()
        self._address = next(self._addresses)
        self._dialed_at = now
        self.endpoint = Endpoint(context, secret).dial(self._address)

    def send(self, message: Message) -> None:
        self.line.send(self.endpoint.encode(message))

    def close(self) -> None:
        self.endpoint.send(Hangup())
        self.endpoint.socket.close()

    def events(self, now: float) -> Iterator[Event]:
        for peer, event in () if self._ready else self.endpoint.events():
            self._on_event(peer, event, now)
        while self._ready:
            yield self._ready.popleft()

    def tick(self, now: float, timeout: float) -> None:
        line = self.line
        line.heard = now if self.endpoint.take_heard() else line.heard
        line.keep_alive(now, timeout, unasked=True)
        if line.closed_at is not None and now - line.closed_at > GRACE_SECONDS:
            self._end("the connection closed")
        elif line.fruitless >= MOST_FRUITLESS:
            self._end(_FRUITLESS)
        elif self._is_new and self._several and not self.endpoint.is_connected:
            if now - self._dialed_at > ADDRESS_SECONDS:
                self._address = next(self._addresses)
                self._dial_again(now)
        elif not (self._is_near or self._is_new) and now - max(line.heard, self._dialed_at) > max(1.0, timeout / 3):
            self._dial_again(now)

    def _on_event(self, peer: bytes, event: Event, now: float) -> None:
        line = self.line
        if isinstance(event, Opened):
            dial = Connect(token=self._token, received=line.received, is_new=self._is_new, is_near=self._is_near)
            self.endpoint.send(dial, peer)
        elif isinstance(event, Hangup):
            self._end("the connection closed")
        elif isinstance(event, Closed):  # ZeroMQ dials again by itself.
            line.disconnect()
            line.closed_at = line.closed_at or now
            if self._is_near or self._is_new:
                self._end(event.cause)
        elif line.peer is None and isinstance(event, Confirm):
            line.connect(self.endpoint, peer, event.received)
            self._ready += [Opened()] * self._is_new
            self._is_new = False
        elif line.take(event):
            self._ready.append(event)

    def _dial_again(self, now: float) -> None:
        self.line.disconnect()
        self.endpoint.socket.setsockopt(zmq.LINGER, 0)
        self.endpoint.socket.close()
        self.endpoint = Endpoint(self._context, self._secret).dial(self._address)
        self._dialed_at = now

    def _end(self, cause: str) -> None:
        self._ready += [] if self._has_ended else [Closed(cause)]
        self._has_ended = True
