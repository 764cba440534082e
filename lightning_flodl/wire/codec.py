"""Messages to msgpack and back. Only the types of `core.messages` can be built from bytes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from operator import attrgetter
from typing import Any

import msgpack

from ..core.protocol.messages import TYPES, Outcome

_TYPE_KEY = "@"
_BY_NAME = {kind.__name__: kind for kind in TYPES}
_NESTED = 1


def _reader(kind: type) -> Callable[[Any], tuple[Any, ...]]:
    """Gives the type's name and then its fields, in one call."""
    names = [field.name for field in fields(kind)]
    return attrgetter("__class__.__name__", *names) if names else lambda _: (kind.__name__,)


_READERS = {kind: _reader(kind) for kind in TYPES}


class ProtocolError(Exception):
    pass


class Encoder:
    """An outcome goes to every host and grows with the cohort, so it is packed once."""

    def __init__(self) -> None:
        self._outcome: tuple[Outcome | None, Any] = (None, None)

    def encode(self, message: Any) -> bytes:
        return msgpack.packb(message, default=self._flatten)

    def _flatten(self, value: Any) -> Any:
        if value is self._outcome[0]:
            return self._outcome[1]
        kind = type(value)
        if kind not in _READERS:
            raise TypeError(f"{kind.__name__} is not part of the protocol")
        flat = {_TYPE_KEY: _READERS[kind](value)}
        if kind is Outcome:
            self._outcome = (value, msgpack.ExtType(_NESTED, self.encode(flat)))
            return self._outcome[1]
        return flat


def _build(flat: dict[Any, Any]) -> Any:
    values = flat.get(_TYPE_KEY)
    return flat if values is None else _BY_NAME[values[0]](*values[1:])


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(
        data, use_list=False, strict_map_key=False, object_hook=_build, ext_hook=lambda _, nested: _unpack(nested)
    )


def decode(data: bytes) -> Any:
    try:
        message = _unpack(data)
    except (ValueError, TypeError, LookupError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a message could not be read ({error!r})") from error
    if type(message) not in _READERS:
        raise ProtocolError(f"{type(message).__name__} is not a message")
    return message
