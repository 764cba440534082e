"""The run folder: the record of windows and events, and copies of checkpoints written on other hosts."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from collections import deque
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TextIO

from ..core.cohort.commands import Note
from ..core.protocol.messages import Keep
from ..core.report import WindowReport
from ..core.version import RECORD_FORMAT
from ..wire.files import partial_path

RECENT_WINDOWS = 600
_FIELDS = [field.name for field in fields(WindowReport)]
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    """Seven digits are enough for a figure per rank, and cost a third as much to print as all of them."""
    if isinstance(value, tuple) and value and isinstance(value[0], float) and math.isfinite(sum(value)):
        return f"[{('%.7g,' * len(value) % value)[:-1]}]"
    return _ENCODER.encode(value)


class Records:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.windows: deque[dict[str, Any]] = deque(maxlen=RECENT_WINDOWS)
        self.events: deque[dict[str, Any]] = deque(maxlen=RECENT_WINDOWS)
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

    def note(self, note: Note) -> None:
        elapsed = round(time.monotonic() - self._started, 3)
        row = {"version": RECORD_FORMAT, "job": self._job, "time": elapsed, **asdict(note)}
        if note.kind not in ("host", "start"):
            self.events.append(row)
            self._append("events.jsonl", row)

    def keep(self, piece: Keep) -> str | None:
        """Store a piece of a checkpoint. Returns where the file goes, or None if it cannot be written."""
        assert self.folder is not None
        path = self.folder / ("" if piece.shutdown else "checkpoints") / Path(piece.name).name
        try:
            if piece.offset < 0:
                path.unlink(missing_ok=True)
                return str(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial_path(path), "ab" if piece.offset else "wb") as file:
                file.write(piece.data)
            if piece.last:
                os.replace(partial_path(path), path)
        except OSError as error:
            print(f"flodl: cannot keep a copy of {piece.name}: {error}", file=sys.stderr)
            return None
        return str(path)

    def close(self) -> None:
        files, self._files = self._files, {}
        for file in files.values():
            try:
                file.close()
            except OSError as error:
                self._complain(error)

    def _append(self, name: str, row: dict[str, Any]) -> None:
        if self.folder is None:
            return
        try:
            if name not in self._files:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._files[name] = (self.folder / name).open("a", buffering=1)
            self._files[name].write("{" + ",".join(f'"{key}":{_json(value)}' for key, value in row.items()) + "}\n")
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        if not self._failed:
            print(f"flodl: cannot write the run record in {self.folder}: {error}. Training goes on.", file=sys.stderr)
        self._failed = True
