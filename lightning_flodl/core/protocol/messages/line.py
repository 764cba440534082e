"""The messages that keep a line going over connections that may break. They are not counted among its own."""

from .base import Message


class Connect(Message, kw_only=True):
    """The first on each connection. `token` names the line, of which the dialer has `received` so many messages."""

    token: bytes
    received: int
    is_new: bool
    is_near: bool


class Confirm(Message):
    received: int


class Hangup(Message):
    pass
