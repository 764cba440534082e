"""Passes open files and shared memory between two processes of a host, beside the messages that name them.

A descriptor is sent before its message, so it is there when that arrives. No process opens another's `/proc` entry.
"""

import errno
import os
import secrets
import socket
from contextlib import suppress

from ..core.protocol.messages import Handle
from . import linux

_TOKEN_BYTES = 16
_MOST_WAITING = 512
_SECONDS = 10.0


class DescriptorSocket:
    """Sends and receives file descriptors over one Unix socket."""

    def __init__(self, connection: socket.socket | None = None) -> None:
        """Without a connection it carries nothing."""
        self._connection = connection
        if connection is not None:
            connection.setblocking(False)

    @classmethod
    def dial(cls, address: str) -> tuple["DescriptorSocket", bytes]:
        """Connect to the `Desk` at this address. Returns the socket and a token.

        The token, sent over an authenticated channel, tells the other side which connection is this one's.
        """
        connection = linux.packet_socket()
        token = secrets.token_bytes(_TOKEN_BYTES)
        connection.settimeout(_SECONDS)
        try:
            connection.connect(linux.address_beside(address))
            connection.send(token)
        except OSError:
            connection.close()
            raise
        return cls(connection), token

    def send(self, fd: int) -> Handle:
        """Pass a descriptor, and return the handle by which a message names it.

        If the other side is gone, nothing is raised: whoever waits for that side learns it in another way.
        """
        with suppress(OSError):
            if self._connection is not None:
                socket.send_fds(self._connection, [b"."], [fd])
        status = os.fstat(fd)
        return Handle(status.st_ino, status.st_size)

    def receive(self, handle: Handle) -> int:
        """The descriptor that `handle` names. Earlier ones, whose messages were never acted on, are closed."""
        while self._connection is not None:
            try:
                data, fds, flags, _ = socket.recv_fds(self._connection, 1, 1)
            except BlockingIOError:
                break
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, "Too many open files: raise `ulimit -n`")
            if not data:
                break
            for fd in fds:
                if os.fstat(fd).st_ino == handle.inode:
                    os.set_inheritable(fd, False)
                    return fd
                os.close(fd)
        raise FileNotFoundError("the other process has not passed it")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()


class Desk:
    """Accepts descriptor sockets. Anyone on the host can connect, and gets nothing without an authenticated token."""

    def __init__(self, address: str) -> None:
        self._listener = linux.packet_socket()
        self._listener.bind(linux.address_beside(address))
        self._listener.listen(_MOST_WAITING)
        self._listener.setblocking(False)
        self._waiting: list[socket.socket] = []

    def claim(self, token: bytes) -> DescriptorSocket:
        while True:
            for connection in self._waiting:
                with suppress(OSError):
                    if token and connection.recv(_TOKEN_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT) == token:
                        connection.recv(_TOKEN_BYTES)
                        self._waiting.remove(connection)
                        return DescriptorSocket(connection)
            try:
                self._waiting.append(self._listener.accept()[0])
            except OSError:
                return DescriptorSocket()
            if len(self._waiting) > _MOST_WAITING:
                self._waiting.pop(0).close()

    def close(self) -> None:
        for each in (self._listener, *self._waiting):
            each.close()
