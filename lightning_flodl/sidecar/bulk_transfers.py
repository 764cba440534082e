"""Does an agent's part in bulk transfers: sends its ranks' files up and fetches files for them, while they train."""

import itertools
import tempfile
from collections.abc import Callable
from typing import BinaryIO

from ..core.protocol import messages as m
from ..wire.bulk import Incoming, Outgoing

# A member and the number of its request.
Asker = tuple[int, int]
# Who has asked, its file or None, and the place of a copy or the reason for a failure.
Tell = Callable[[Asker, BinaryIO | None, str], None]


class BulkTransfers:
    """Tracks one host's uploads and downloads, and tells each rank how its request has ended.

    Ranks that ask for one key at the same time share its transfer.
    """

    def __init__(self, send: Callable[[m.Message], None], tell: Tell) -> None:
        self.outgoing = Outgoing(send)
        self._send = send
        self._tell = tell
        self._numbers = itertools.count()
        self._senders: dict[int, Asker] = {}
        self._fetches: dict[int, tuple[str, list[Asker], Incoming]] = {}

    def put(self, member: int, put: m.Put, file: BinaryIO | None) -> None:
        number = next(self._numbers)
        self._send(m.Upload(number, put))
        self._senders[number] = (member, put.number)
        if file is None:
            self._send(m.Part(transfer=number, data=b"", last=True, error=put.error or "its sender has ended"))
        else:
            self.outgoing.add(number, file)

    def get(self, member: int, get: m.Get) -> None:
        for key, members, _ in self._fetches.values():
            if key == get.key:
                return members.append((member, get.number))
        number = next(self._numbers)
        self._fetches[number] = (get.key, [(member, get.number)], Incoming(tempfile.TemporaryFile))
        self._send(m.Download(number, get))

    def take(self, message: m.Part | m.Uploaded) -> None:
        if isinstance(message, m.Uploaded):
            return self._tell(self._senders.pop(message.transfer), None, message.place)
        _, members, incoming = self._fetches[message.transfer]
        incoming.write(message)
        if message.last:
            del self._fetches[message.transfer]
            for member in members:
                self._tell(member, None if incoming.error else incoming.file, incoming.error)
