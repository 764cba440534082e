"""Passes a rank's output on to the agent's own streams, with a prefix on each line."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from ..wire import linux, output

_TAIL_BYTES = 2000
_READ_BYTES = 2**16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
# What moves the cursor, erases or switches a mode: any control sequence but those for colour.
_MOVES = re.compile(rb"(?:\x1b\[[0-9;?]*[A-Za-ln-z])*")
_UP = re.compile(rb"\x1b\[[0-9]*A")
_HIDE_CURSOR = b"\x1b[?25l"
_SHOW_CURSOR = b"\x1b[?25h"
_LEAST_COLUMNS = 20


class Output:
    """Reads one of a rank's streams from a pipe, and writes it line by line to the agent's stream `target`."""

    def __init__(self, fd: int, target: int, prefix: Callable[[], bytes]) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self._target = target
        self._prefix = prefix
        self.tail = b""
        self._rest = b""
        self.ended = False

    def pump(self) -> int:
        """Returns how many bytes came."""
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # That is how a terminal ends.
            data = b""
        self.ended = not data
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        text = self._rest + data
        end = self._ready(text)
        self._rest = text[end:]
        text = text[:end]
        if self._rest and (not data or len(self._rest) > _READ_BYTES):
            text = text + self._rest + b"\n"
            self._rest = b""
        output.outlet(self._target).write(b"".join(map(self._marked, _LINE.findall(text))))
        return len(data)

    def close(self) -> None:
        """Pass on a limited amount more, and close: a process that has outlived the rank may write without end.

        The launcher tells of the rank's end next, from another process. So the rank's last words are flushed here, or
        they could come after that line or be erased by it.
        """
        left = 2 * _READ_BYTES
        while left > 0 and (count := self.pump()):
            left -= count
        os.close(self.fd)
        outlet = output.outlet(self._target)
        outlet.write(self._ending())
        outlet.flush()

    def _ending(self) -> bytes:
        """What leaves the agent's stream in order after the rank's last byte."""
        return b""

    def _ready(self, text: bytes) -> int:
        """How many bytes can go out now. A line waits for its end, so that no other rank's comes in its middle."""
        return max(text.rfind(b"\n"), text.rfind(b"\r")) + 1

    def _marked(self, line: bytes) -> bytes:
        return self._prefix() + line if line.strip() else line


class Terminal(Output):
    """Reads one of a rank's streams from a pseudo-terminal, since Rich draws its progress bars on nothing else.

    That terminal is narrower than the agent's own by the width of the prefix.
    """

    _unfinished = b""
    _cursor_hidden = False

    def fit(self) -> None:
        if size := output.terminal(self._target):
            columns = max(_LEAST_COLUMNS, size.columns - len(self._prefix()))
            with suppress(OSError):
                linux.resize_terminal(self.fd, size.lines, columns)

    def pump(self) -> int:
        self.fit()
        return super().pump()

    def _ending(self) -> bytes:
        """End the last line and show the cursor again, which a killed rank's progress bar has not done."""
        return b"\n" * bool(self._unfinished) + _SHOW_CURSOR * self._cursor_hidden

    def _ready(self, text: bytes) -> int:
        """A bar that is drawn again, or a mere move of the cursor, goes out at once: no line end may ever follow."""
        end = super()._ready(text)
        at_once = re.search(rb"\r(?!\n)", text) or _MOVES.fullmatch(text, end)
        return len(text) if at_once else end

    def _marked(self, line: bytes) -> bytes:
        """Text begins on a clean line, since a bar may stand there, and its prefix comes after the cursor's moves."""
        if _HIDE_CURSOR in line or _SHOW_CURSOR in line:
            self._cursor_hidden = line.rfind(_HIDE_CURSOR) > line.rfind(_SHOW_CURSOR)
        moves = _MOVES.match(line)
        assert moves is not None
        text = line[moves.end() :]
        before = self._unfinished
        self._unfinished = b""
        if not moves[0] and text != b"\r":
            text = before + text  # Another rank's line may have taken its place meanwhile.
        if not text.strip(b"\r\n"):
            return line
        if not text.endswith((b"\r", b"\n")) and not _UP.search(text) and len(text) < _READ_BYTES:
            self._unfinished = text
        return moves[0] + output.CLEAN_LINE + (self._prefix() if _MOVES.sub(b"", text).strip() else b"") + text


def connect(target: int, prefix: Callable[[], bytes]) -> tuple[Output, int]:
    """Returns the reader for one of a rank's streams, and the descriptor for the rank, which the caller closes."""
    if output.terminal(target):
        with suppress(OSError):  # The host has no terminal to spare.
            near, far = linux.open_terminal()
            (terminal := Terminal(near, target, prefix)).fit()
            return terminal, far
    near, far = os.pipe()
    return Output(near, target, prefix), far
