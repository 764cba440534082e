"""Defines the messages that keep a line going, which delivers messages in order over connections that may break.

These three are not counted among the messages that a line has received.
"""

from .base import Message


class Connect(Message, kw_only=True):
    """Opens each connection. `token` names the line, of which the dialer has `received` so many messages."""

    token: bytes
    received: int
    is_new: bool
    is_near: bool


class Confirm(Message):
    """Says how many of a line's messages have come, so that their sender need not keep them."""

    received: int


class Hangup(Message):
    """Ends a line for good."""
