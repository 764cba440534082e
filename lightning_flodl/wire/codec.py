"""Turns messages into msgpack and back. Only the types of `core.protocol.messages` can be built from bytes."""

from dataclasses import fields
from operator import attrgetter
from typing import cast

import msgpack

from ..core.protocol.messages import TYPES, Message, Outcome
from ..core.values import JsonObject

_TYPE_KEY = "@"
_BY_NAME = {kind.__name__: kind for kind in TYPES}
_NESTED = 1
_ERRORS = "surrogatepass"  # A file's name need not be valid text.
_NAMES = {kind: [field.name for field in fields(kind)] for kind in TYPES}
# Each gives a type's name and then its fields, in one call.
_READERS = {kind: attrgetter("__class__.__name__", *names) for kind, names in _NAMES.items() if names}


class ProtocolError(Exception):
    """A peer has sent bytes that the protocol does not allow."""


class Encoder:
    """Packs messages as msgpack.

    A window's `Outcome` goes to every host and grows with the cohort, so the last one is kept and packed only once.
    """

    def __init__(self) -> None:
        self._outcome: tuple[Outcome | None, msgpack.ExtType] = (None, None)

    def encode(self, message: Message) -> bytes:
        return self._pack(message)

    def _pack(self, value: object) -> bytes:
        return cast(bytes, msgpack.packb(value, default=self._flatten, unicode_errors=_ERRORS))

    def _flatten(self, value: object) -> object:
        if value is self._outcome[0]:
            return self._outcome[1]
        kind = type(value)
        if kind not in _NAMES:
            raise TypeError(f"{kind.__name__} is not part of the protocol")
        flat = {_TYPE_KEY: _READERS[kind](value) if kind in _READERS else (kind.__name__,)}
        if isinstance(value, Outcome):
            self._outcome = (value, msgpack.ExtType(_NESTED, self._pack(flat)))
            return self._outcome[1]
        return flat


def _build(flat: JsonObject) -> object:
    values = flat.get(_TYPE_KEY)
    return flat if values is None else _BY_NAME[values[0]](*values[1:])


def _unpack(data: bytes) -> object:
    return msgpack.unpackb(
        data,
        use_list=False,
        strict_map_key=False,
        object_hook=_build,
        unicode_errors=_ERRORS,
        ext_hook=lambda _, nested: _unpack(nested),
    )


def decode(data: bytes) -> Message:
    try:
        message = _unpack(data)
    except (ValueError, TypeError, LookupError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a message could not be read ({error!r})") from error
    if not isinstance(message, Message):
        raise ProtocolError(f"{type(message).__name__} is not a message")
    return message
