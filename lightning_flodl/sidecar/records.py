"""Writes the run's record: a file of JSON lines each for calls, windows, epochs and events."""

import json
import logging
import math
import shutil
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import BinaryIO

from ..core.cohort.commands import Note
from ..core.protocol import messages as m
from ..core.report import WindowCauses, WindowReport
from ..core.version import RECORD_FORMAT
from ..views.history import History
from ..views.record import CALLS, EPOCHS, EVENTS, WINDOWS, Row
from .folders import is_in_place

# The seconds between checks that the record's files are still in the folder.
CHECK_SECONDS = 1.0
MOST_HELD = 10_000
_FIELDS: dict[type, list[str]] = {kind: [field.name for field in fields(kind)] for kind in (WindowReport, WindowCauses)}
log = logging.getLogger(__name__)


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Records:
    """Appends rows to the record's files, and keeps a `history` of them for `status` and the live page.

    The history also gets the rows that could not be written, after which `failed` is set. If the folder is deleted
    during the run, `claim` is called to lock it anew.
    """

    def __init__(
        self,
        folder: Path | None,
        clock: Callable[[], float] = time.monotonic,
        claim: Callable[[Path], object] = bool,
    ) -> None:
        self.folder = folder
        self.history = History(of_one_run=True)
        self.failed = False
        self._clock = clock
        self._claim = claim
        self._files: dict[str, BinaryIO] = {}
        self._held: deque[Row] = deque(maxlen=MOST_HELD)
        self._holding = False
        self._started = self._checked = clock()
        self._job = f"{time.time():.3f}"

    @property
    def elapsed(self) -> float:
        """The seconds since the last Trainer call began."""
        return self._clock() - self._started

    def open_job(
        self, folder: Path, call: m.Configure, view: m.View, overrides: Sequence[str], *, ours: bool, after: str = ""
    ) -> str:
        """Returns the job's name. A resumed fit goes on `after` the job that began it.

        Until a fit has made the folder `ours`, the calls before it are held back.
        """
        if folder != self.folder:
            self.close()
            self._held.clear()
            self.folder = folder
            self.failed = False
        self._started = self._clock()
        # Jobs sort by name, and the job that this one continues may have been named by another host's clock.
        latest = max(float(self._job), float(after or 0))
        self._job = f"{max(time.time(), latest + 0.001):.3f}"
        self._holding = not ours
        while self._held and ours:
            self._append(CALLS, self._held.popleft())
        cohort = {"members": view.members, "hosts": view.hosts}
        continued = {"continues": after} if after else {}
        self._tell("call", call=call.call, settings=asdict(call.settings), set=list(overrides), **cohort, **continued)
        return self._job

    def close_job(self) -> None:
        """Every rank has finished the call."""
        self._tell("end")
        self.check()

    def window(self, report: WindowReport, causes: WindowCauses | None = None) -> None:
        row: Row = {"version": RECORD_FORMAT, "job": self._job}
        for part in filter(None, (report, causes)):
            row |= {name: _finite(getattr(part, name)) for name in _FIELDS[type(part)]}
        self.history.add(row)
        self._append(WINDOWS, row)

    def told(self, message: m.ForRecord, member: int, rank: int, host: str) -> None:
        match message:
            case m.Device():
                self._tell("device", member=member, rank=rank, host=host, **asdict(message))
            case m.Doing(activity):
                self._tell("doing", activity=activity)
            case m.Evaluated(values):
                self._tell("evaluated", values={name: _finite(value) for name, value in values.items()})
            case m.WillValidate(every):
                self._tell("will_validate", every=_finite(every))
            case m.ValidationCost():
                self._tell("validation_cost", member=member, **asdict(message))

    def epoch(self, account: m.Account) -> None:
        self._append(EPOCHS, {"version": RECORD_FORMAT, "job": self._job, **asdict(account)})

    def note(self, note: Note) -> None:
        if note.kind not in ("host", "start"):
            self.history.add(row := self._row(**asdict(note)))
            self._append(EVENTS, row)

    def check(self) -> None:
        """Write again any file of the record that has been deleted. It is still open here, so nothing of it is lost."""
        self._checked = self._clock()
        try:
            if self.folder and (missing := [name for name, file in self._files.items() if not is_in_place(file)]):
                self._claim(self.folder)
                for name in missing:
                    (self.folder / name).unlink(missing_ok=True)
                    old = self._files[name]
                    new = self._open(self.folder, name)
                    with old:
                        old.seek(0)
                        shutil.copyfileobj(old, new)
                    new.flush()
                log.warning("the run record in %s had gone missing, and is written again.", self.folder)
        except BlockingIOError:
            self._complain("it was deleted, and another run has taken the folder")
            self.folder = None
        except OSError as error:
            self._complain(error)

    def close(self) -> None:
        self.check()
        while self._files:
            with suppress(OSError):  # Each line was flushed as it was written, and `_append` has told of any failure.
                self._files.popitem()[1].close()

    def _row(self, **facts: object) -> Row:
        return {"version": RECORD_FORMAT, "job": self._job, "time": self.elapsed, **facts}

    def _tell(self, kind: str, **facts: object) -> None:
        self.history.add(row := self._row(kind=kind, **facts))
        if self._holding:
            self._held.append(row)
        else:
            self._append(CALLS, row)

    def _open(self, folder: Path, name: str) -> BinaryIO:
        folder.mkdir(parents=True, exist_ok=True)
        self._files[name] = (folder / name).open("a+b")
        return self._files[name]

    def _append(self, name: str, row: Row) -> None:
        if self._clock() - self._checked > CHECK_SECONDS:
            self.check()
        if self.folder is None:
            return
        try:
            file = self._files.get(name) or self._open(self.folder, name)
            file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")
            file.flush()
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError | str) -> None:
        if not self.failed:
            log.warning("cannot write the run record in %s: %s. Training goes on.", self.folder, error)
        self.failed = True
