"""The run folder: the record of windows, epochs and events."""

import json
import logging
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import TextIO

from ..core.cohort.commands import Note
from ..core.protocol.messages import Account
from ..core.report import WindowReport
from ..core.version import RECORD_FORMAT
from ..views.record import Row

RECENT_WINDOWS = 600
_FIELDS = [field.name for field in fields(WindowReport)]
log = logging.getLogger(__name__)


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Records:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.windows: deque[Row] = deque(maxlen=RECENT_WINDOWS)
        self.events: deque[Row] = deque(maxlen=RECENT_WINDOWS)
        self._files: dict[str, TextIO] = {}
        self._started = time.monotonic()
        self._job = ""
        self._failed = False

    def open_job(self, folder: Path) -> None:
        if folder != self.folder:
            self.close()
            self.folder = folder
        self._started, self._job = time.monotonic(), f"{time.time():.3f}"

    def window(self, report: WindowReport) -> None:
        if report.window == 1:
            self.windows.clear()
            self.events = deque((row for row in self.events if row["job"] == self._job), RECENT_WINDOWS)
        row = {"version": RECORD_FORMAT, "job": self._job} | {name: _finite(getattr(report, name)) for name in _FIELDS}
        self.windows.append(row)
        self._append("windows.jsonl", row)

    def epoch(self, account: Account) -> None:
        self._append("epochs.jsonl", {"version": RECORD_FORMAT, "job": self._job, **asdict(account)})

    def note(self, note: Note) -> None:
        elapsed = round(time.monotonic() - self._started, 3)
        row = {"version": RECORD_FORMAT, "job": self._job, "time": elapsed, **asdict(note)}
        if note.kind not in ("host", "start"):
            self.events.append(row)
            self._append("events.jsonl", row)

    def close(self) -> None:
        while self._files:
            with suppress(OSError):  # Each line was flushed as it was written, and `_append` has told of any failure.
                self._files.popitem()[1].close()

    def _append(self, name: str, row: Row) -> None:
        if self.folder is None:
            return
        try:
            if name not in self._files:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._files[name] = (self.folder / name).open("a", buffering=1)
            self._files[name].write(json.dumps(row, separators=(",", ":")) + "\n")
        except OSError as error:
            if not self._failed:
                log.warning("cannot write the run record in %s: %s. Training goes on.", self.folder, error)
            self._failed = True
