"""Writes to stdout and stderr without ever blocking, since a process that falls silent is taken for dead."""

import atexit
import functools
import logging
import os
import re
import select
import threading
from collections import deque
from contextlib import suppress

from ..core.errors import harmless

STDOUT = 1
STDERR = 2
TERMINALS = "FLODL_TERMINALS"
CLEAN_LINE = b"\r\x1b[K"
MOST_BYTES = 2**26
# At the exit, a reader that takes nothing for this long loses the rest.
PATIENCE = 30.0
FLUSH_SECONDS = 0.5
_PIECE_BYTES = 2**12
_GAP = b"\nflodl: output is missing here, since more than %d MiB of it went unread\n" % (MOST_BYTES >> 20)


class Outlet:
    """Queues bytes for one file descriptor, to which a thread of its own writes them.

    If the reader is blocked, what exceeds MOST_BYTES is lost. If the reader has closed its end, everything is.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._held = 0
        self._dropping = False
        self._queue: deque[bytes] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._pass_on, name="flodl-output", daemon=True).start()
        atexit.register(self.drain)

    def write(self, data: bytes) -> None:
        with self._changed:
            dropped = self._dropping
            self._dropping = self._held > MOST_BYTES // (1 + self._dropping)
            data = data if not self._dropping else b"" if dropped else _GAP
            self._queue += [data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)]
            self._held += len(data)
            self._changed.notify_all()

    def drain(self) -> None:
        with suppress(KeyboardInterrupt), self._changed:
            while self._held and self._changed.wait(PATIENCE):
                pass

    def flush(self) -> None:
        """Wait a moment for what is queued to be written, but not for a reader that takes nothing."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held or _would_block(self._fd), FLUSH_SECONDS)

    def _pass_on(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                piece = self._queue.popleft()
            with suppress(OSError):
                select.select([], [self._fd], [])  # Another program may have made the stream non-blocking.
                with open(self._fd, "wb", closefd=False) as stream:
                    stream.write(piece)
            with self._changed:
                self._held -= len(piece)
                self._changed.notify_all()


@functools.cache
def outlet(fd: int) -> Outlet:
    """Two streams to one place share an outlet, which keeps their lines whole and in order."""
    with suppress(OSError):
        if fd == STDERR and os.path.sameopenfile(STDOUT, STDERR):
            return outlet(STDOUT)
    return Outlet(fd)


def is_blocked() -> bool:
    """Whether a write to this process's streams would wait for their reader."""
    return _would_block(STDOUT) or _would_block(STDERR)


def _would_block(fd: int) -> bool:
    with suppress(OSError):
        return not select.select([], [fd], [], 0)[1]
    return False


def terminal(fd: int) -> os.terminal_size | None:
    """The size of the terminal at which a stream ends, if that is one on which a line can be drawn again."""
    if far := re.search(rf"\b{fd}=([0-9]{{1,4}})x([0-9]{{1,4}})", os.environ.get(TERMINALS, "")):
        return os.terminal_size((int(far[1]), int(far[2])))
    with suppress(OSError):
        columns, lines = os.get_terminal_size(fd)
        return None if os.environ.get("TERM") == "dumb" else os.terminal_size((columns or 80, lines or 24))
    return None


def terminal_variables() -> dict[str, str]:
    """The environment variables that describe our terminal to a process whose output comes to us through pipes."""
    sizes = [f"{fd}={size.columns}x{size.lines}" for fd in (STDOUT, STDERR) if (size := terminal(fd))]
    named = {name: os.environ[name] for name in ("TERM", "COLORTERM", "NO_COLOR") if name in os.environ}
    return {TERMINALS: ",".join(sizes), **named} if sizes else {}


class LogHandler(logging.Handler):
    """Writes log records to stderr through its outlet, so that logging never blocks."""

    def emit(self, record: logging.LogRecord) -> None:
        start = CLEAN_LINE if terminal(STDERR) else b""  # A progress bar may stand there.
        outlet(STDERR).write(start + encoded(harmless(self.format(record)) + "\n"))


def encoded(text: str) -> bytes:
    """The text as UTF-8, with escapes for what cannot be encoded: a file's name need not be valid text."""
    return text.encode(errors="backslashreplace")
