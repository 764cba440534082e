"""Sends files of any size over a line, a part at a time, with no more parts under way than a long link needs."""

import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from ..core.protocol.messages import Message, Part
from .line import Line

PART_BYTES = 2**18
IN_FLIGHT_BYTES = 2**23


@dataclass
class _Sending:
    """A file that is being sent, with the offset of its next part."""

    number: int
    file: BinaryIO
    size: int
    offset: int = 0


class Outgoing:
    """Queues the files to send over one line, and sends their parts as the line has room.

    Several transfers may read one file, which closes with the last reference to it.
    """

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._queue: deque[_Sending] = deque()

    def add(self, number: int, file: BinaryIO) -> None:
        self._queue.append(_Sending(number, file, os.fstat(file.fileno()).st_size))

    def pump(self, line: Line) -> None:
        """Send parts until the line is full. Files take turns, so that a small one does not wait for a large one."""
        while self._queue and line.in_flight < IN_FLIGHT_BYTES:
            sending = self._queue.popleft()
            try:
                data = os.pread(sending.file.fileno(), min(PART_BYTES, sending.size - sending.offset), sending.offset)
                error = "" if data or not sending.size else "the file was cut short while it was being sent"
            except OSError as failure:
                data = b""
                error = str(failure)
            sending.offset += len(data)
            last = bool(error) or sending.offset == sending.size
            self._send(Part(transfer=sending.number, data=data, last=last, error=error))
            self._queue += [] if last else [sending]


class Incoming:
    """Writes the parts of one transfer to a file as they arrive. After an `error`, the rest is thrown away."""

    def __init__(self, open_file: Callable[[], BinaryIO]) -> None:
        self.file: BinaryIO | None = None
        self.error = ""
        self._open_file = open_file

    def write(self, part: Part) -> None:
        self.error = self.error or part.error
        try:
            if not self.error:
                self.file = self.file or self._open_file()
                self.file.write(part.data)
                self.file.flush()
        except OSError as error:
            self.error = f"{error}. Free some space, or set TMPDIR to a place that has more"
