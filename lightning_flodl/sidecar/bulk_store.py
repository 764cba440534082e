"""Does the coordinator's part in bulk transfers, which take large files to other ranks or to the run's folder."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from ..core.protocol import messages as m
from ..wire.bulk import Incoming, Outgoing
from ..wire.line import Line
from .saves import Saves


class BulkStore:
    """Receives the files that hosts upload, and sends them to the hosts that ask for them.

    What ranks leave for each other waits here, in files with no name. A copy of a checkpoint goes to `saves`.
    """

    def __init__(self, saves: Saves, send: Callable[[int, m.Message], None]) -> None:
        self._saves = saves
        self._send = send
        self._arriving: dict[tuple[int, int], tuple[m.Put, Incoming]] = {}
        self._stored: dict[str, Incoming] = {}
        self._lasting: set[str] = set()
        self._wanted: list[tuple[int, m.Download]] = []
        self._outgoing: dict[int, Outgoing] = {}

    def take(self, host: int, message: m.Upload | m.Download | m.Part) -> None:
        match message:
            case m.Upload(transfer, put):
                open_file = partial(self._saves.open_copy, put) if put.copy else tempfile.TemporaryFile
                self._arriving[host, transfer] = (put, Incoming(open_file))
                self._lasting |= set(put.keys if put.outlasts_job else ())
                if not put.copy:
                    self._send(host, m.Uploaded(transfer, ""))
            case m.Download(transfer, m.Get(path, copy=True)):
                self._deliver(host, transfer, self._saves.open(path), "the launcher's host does not have it")
            case m.Download():
                self._wanted.append((host, message))
            case m.Part(transfer=transfer, last=last):
                put, incoming = self._arriving.pop((host, transfer)) if last else self._arriving[host, transfer]
                incoming.write(message)
                if last and put.copy:
                    self._saves.keep(put, incoming.file, incoming.error, partial(self._tell_place, host, transfer))
                elif last:
                    self._stored |= dict.fromkeys(put.keys, incoming)
        for each in [each for each in self._wanted if each[1].get.key in self._stored]:
            self._wanted.remove(each)
            stored = self._stored[each[1].get.key]
            self._deliver(each[0], each[1].transfer, None if stored.error else stored.file, stored.error)

    def pump(self, line_to: Callable[[int], Line | None]) -> None:
        """Answer for the copies that have reached the disk, and send what the lines have room for."""
        self._saves.finish_copies()
        for host, outgoing in self._outgoing.items():
            if line := line_to(host):
                outgoing.pump(line)

    def discard(self, key: str) -> None:
        """Drop a file. If it was to outlast its job, a note takes its place, so that nobody waits for it."""
        self._stored.pop(key, None)
        if key in self._lasting:
            gone = self._stored[key] = Incoming(tempfile.TemporaryFile)
            gone.error = "it is no longer kept"

    def lose(self, host: int) -> None:
        """End the transfers of a lost host. Whoever waits for a file that it was sending gets an error."""
        self._outgoing.pop(host, None)
        self._wanted = [each for each in self._wanted if each[0] != host]
        for transfer in [transfer for sender, transfer in self._arriving if sender == host]:
            self.take(host, m.Part(transfer=transfer, data=b"", last=True, error=m.SENDER_LOST))

    def clear(self) -> None:
        """At the end of a job, drop all files but those that are to outlast it."""
        self._stored = {key: each for key, each in self._stored.items() if key in self._lasting}

    def _tell_place(self, host: int, transfer: int, place: str) -> None:
        self._send(host, m.Uploaded(transfer, place))

    def _deliver(self, host: int, transfer: int, file: BinaryIO | None, error: str) -> None:
        if file is None:
            self._send(host, m.Part(transfer=transfer, data=b"", last=True, error=error))
        else:
            self._outgoing.setdefault(host, Outgoing(partial(self._send, host))).add(transfer, file)
