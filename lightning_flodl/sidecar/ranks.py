"""A host's rank processes: starting them, passing on their output, and noticing how they end."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from ..core.protocol.messages import PATIENT, Seat
from ..wire import linux
from ..wire.shared import Pulse

_TAIL_BYTES = 2000
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
# Lightning raises these while it builds the Trainer, before the strategy has a say.
_DEVICE_ERRORS = (
    b"You requested gpu",
    b"can not run on your system",
    b"No supported gpu backend",
    b"`devices` selected",
)


class Output:
    """Passes a pipe on to one of our streams, with a prefix on each line."""

    def __init__(self, fd: int, target: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.tail = b""
        self.ended = False
        self._target = target
        self._rest = b""

    def pump(self, prefix: bytes) -> None:
        try:
            data = os.read(self.fd, 2**16)
        except BlockingIOError:
            return
        self.ended = not data
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        text = self._rest + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self._rest = _LINE.findall(text[:end]), text[end:]
        if self._rest and (not data or len(self._rest) > 2**16):
            lines, self._rest = [*lines, self._rest + b"\n"], b""
        # A closed terminal must not end the run.
        with suppress(OSError), open(self._target, "wb", closefd=False) as target:
            target.write(b"".join(prefix + line if line.strip() else line for line in lines))


class Rank:
    """One process in a slot. The agent is its parent, or only watches it."""

    def __init__(self, seat: Seat, now: float) -> None:
        self.seat = seat
        self.rank = seat.view.members.index(seat.member)
        self.pid: int | None = None
        self.peer: bytes | None = None
        self.pulse: Pulse | None = None
        self.process: subprocess.Popen | None = None
        self.outputs: list[Output] = []
        self.backlog: list[Any] = []
        self.dismissed = False
        self.kill_at: float | None = None
        self._beats = -1
        self._progressed = self._running = now

    def start(self, command: list[str], cwd: str | None, env: dict[str, str], *, capture: bool) -> None:
        stream = subprocess.PIPE if capture else None
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
            preexec_fn=linux.dying_with_parent(),
        )
        self.pid = self.process.pid
        for pipe, target in ((self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr)):
            if pipe is not None:
                self.outputs.append(Output(pipe.fileno(), target.fileno()))

    def activity(self, now: float) -> tuple[int, float]:
        """What the rank is doing, and for how many seconds it has made no progress."""
        beats, activity, _ = self.pulse.read() if self.pulse else (-1, PATIENT, -1)
        if beats != self._beats:
            self._beats, self._progressed = beats, now
        return activity, now - self._progressed

    @property
    def position(self) -> int:
        return self.pulse.read()[2] if self.pulse else -1

    def frozen_for(self, now: float) -> float:
        if self.pid is None or linux.process_state(self.pid) != "stopped":
            self._running = now
        return now - self._running

    def ending(self) -> tuple[str, int | None] | None:
        """How the process ended and its exit code, or None while it lives."""
        if self.process is None:
            gone = self.pid is not None and linux.process_state(self.pid) == "gone"
            return ("its process ended", None) if gone else None
        code = self.process.poll()
        if code is None:
            return None
        self.signal(signal.SIGKILL)  # Its DataLoader workers.
        if code < 0:
            return f"its process was killed by signal {-code} ({signal.strsignal(-code)})", code
        return f"its process exited with code {code}", code

    def hint(self) -> str:
        if self.pulse is None and any(error in output.tail for output in self.outputs for error in _DEVICE_ERRORS):
            return '. --devices decides a host\'s ranks: use Trainer(accelerator="auto", devices="auto")'
        return ""

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self.process is not None:
                os.killpg(self.process.pid, number)
            elif self.pid is not None:
                os.kill(self.pid, number)
