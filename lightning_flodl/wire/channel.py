"""Turns a stream of bytes into an authenticated, encrypted stream of messages, with no I/O of its own.

Each side sends a greeting with a fresh X25519 key. The record keys come from the exchange and the run's secret, so a
record is good for one connection, in one direction, at one place in its order.
"""

import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ..core.version import PROTOCOL
from .codec import ProtocolError

MAGIC = b"\xf1odl"
MAX_RECORD = 2**20
_GREETING = struct.Struct("!4sH32s")
_HEADER = struct.Struct("!I")
_MORE = 1 << 31
_TAG = 16
DENIED = _HEADER.pack(0)


class Denied(ProtocolError):
    """The two sides hold different secrets."""


class OtherVersion(ProtocolError):
    """The two sides speak different versions of the protocol."""


class Channel:
    """Does the handshake at one end of a connection, and then encrypts and decrypts its messages.

    The dialer proves the secret first, so that a stranger who connects gets nothing to guess against.
    """

    def __init__(self, secret: str, *, dialer: bool) -> None:
        self.open = False
        self._secret = secret.encode()
        self._dialer = dialer
        self._key: X25519PrivateKey | None = None
        self._greeting = b""
        self._ciphers: tuple[AESGCM, AESGCM] | None = None
        self._sent = 0
        self._received = 0
        self._buffer = bytearray()
        self._parts: list[bytes] = []
        self._reply = self._greet() if dialer else b""

    @property
    def silent(self) -> bool:
        """Whether the peer has sent nothing yet."""
        return self._ciphers is None and not self._buffer

    def reply(self) -> bytes:
        """Handshake bytes that are due to the peer."""
        reply = self._reply
        self._reply = b""
        return reply

    def seal(self, payload: bytes) -> list[bytes]:
        assert self._ciphers is not None
        records = []
        view = memoryview(payload)
        for start in range(0, max(len(payload), 1), MAX_RECORD):
            part = view[start : start + MAX_RECORD]
            header = _HEADER.pack(len(part) + _TAG | (_MORE if start + MAX_RECORD < len(payload) else 0))
            records.append(header + self._ciphers[0].encrypt(self._sent.to_bytes(12, "big"), part, header))
            self._sent += 1
        return records

    def feed(self, data: bytes) -> list[bytes]:
        """The messages that `data` completes. Raises ProtocolError, after which the channel is of no use."""
        buffer = self._buffer
        buffer += data
        if self._ciphers is None:
            if not MAGIC.startswith(buffer[: len(MAGIC)]):
                raise ProtocolError("the peer does not speak the lightning-flodl protocol")
            if len(buffer) < _GREETING.size:
                return []
            self._agree(bytes(buffer[: _GREETING.size]))
            del buffer[: _GREETING.size]
        messages = []
        while len(buffer) >= _HEADER.size:
            (word,) = _HEADER.unpack_from(buffer)
            size = word & ~_MORE
            if not self.open and word != _TAG:
                raise Denied("the secret was refused")
            if not _TAG <= size <= MAX_RECORD + _TAG:
                raise ProtocolError(f"a record of {size} bytes is out of bounds")
            if len(buffer) < _HEADER.size + size:
                break
            plain = self._unseal(_HEADER.size + size)
            if not self.open:
                self.open = True
                if not self._dialer:
                    self._reply += self.seal(b"")[0]
                continue
            self._parts.append(plain)
            if not word & _MORE:
                messages.append(b"".join(self._parts))
                self._parts = []
        return messages

    def _greet(self) -> bytes:
        self._key = X25519PrivateKey.generate()
        self._greeting = _GREETING.pack(MAGIC, PROTOCOL, self._key.public_key().public_bytes_raw())
        return self._greeting

    def _agree(self, greeting: bytes) -> None:
        _, version, public = _GREETING.unpack(greeting)
        if not self._dialer:
            self._reply += self._greet()
        if version != PROTOCOL:
            raise OtherVersion(
                f"the peer speaks protocol {version} and this host speaks {PROTOCOL}: "
                "install the same release of lightning-flodl on both"
            )
        assert self._key is not None
        try:
            shared = self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError as error:
            raise ProtocolError("the peer's key is not valid") from error
        transcript = self._greeting + greeting if self._dialer else greeting + self._greeting
        keys = HKDF(SHA256(), 64, salt=shared, info=transcript).derive(self._secret)
        up = AESGCM(keys[:32])
        down = AESGCM(keys[32:])
        self._ciphers = (up, down) if self._dialer else (down, up)
        if self._dialer:
            self._reply += self.seal(b"")[0]

    def _unseal(self, end: int) -> bytes:
        assert self._ciphers is not None
        nonce = self._received.to_bytes(12, "big")
        self._received += 1
        try:
            with memoryview(self._buffer) as whole, whole[_HEADER.size : end] as body:
                plain = self._ciphers[1].decrypt(nonce, body, bytes(whole[: _HEADER.size]))
        except InvalidTag:
            if self.open:
                raise ProtocolError("a record failed authentication") from None
            self._reply += DENIED
            raise Denied("the secret was refused") from None
        del self._buffer[:end]
        return plain
