"""A run's folders, each of which it has to itself while it lives."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ..core.errors import UsageError
from ..wire import files
from ..wire.states import State, States, run_of


def is_in_place(file: BinaryIO) -> bool:
    """Whether an open file's name still leads to it."""
    try:
        return os.path.samestat(os.stat(file.name), os.fstat(file.fileno()))
    except OSError:
        return False


class Folders:
    """`own` is the one that `launch` gave. The record goes to the script's `run_dir` instead, unless `own` is fixed."""

    def __init__(self, run: str) -> None:
        self.own: Path | None = None
        self.resume: State | None = None
        self.states = States(Path(), run)
        self._run, self._fixed = run, False
        self._claims: dict[Path, BinaryIO | None] = {}

    def open_own(self, folder: Path, script: Sequence[str], *, fixed: bool, resume: bool) -> None:
        self._claim(folder)
        self.own, self._fixed = folder, fixed
        self.states = States.read(folder) if resume else States(folder, self._run)
        self.resume = self.states.newest() if resume else None
        self.states.script = list(script)
        self.states.run = self.states.run or (self.resume and run_of(self.resume.path)) or self._run
        if self.resume is not None:
            self.states.add(self.resume.path, self.resume.fit, self.resume.step, whole=self.resume.whole)

    def open_job(self, asked: Path, *, chosen: bool, fits: bool = True) -> Path:
        """Returns the record's folder. The script has `chosen` it, or only suggests it. Only a fit writes there."""
        folder = asked if self.own is None or (chosen and not self._fixed) else self.own
        if fits:
            self._claim(folder)
        if self.own is None and self.states.folder != folder:
            self.states = States(folder, self._run)
        return folder

    def take_resume(self, fit: int) -> str:
        if self.resume is None or self.resume.fit != fit:
            return ""
        state, self.resume = self.resume, None
        return state.path

    def mark(self, fit: int) -> str:
        """A fit that runs again, before the one to be resumed, must not save over that one's state."""
        return f".fit{fit}" if self.resume else ""

    def holds(self, folder: Path) -> bool:
        return folder.resolve() in self._claims

    def claim_again(self, folder: Path) -> None:
        """After it was deleted. Raises BlockingIOError if another run has taken it meanwhile."""
        if (lock := self._claims.get(real := folder.resolve())) and not is_in_place(lock):
            self._claims[real] = files.claim(real)
            lock.close()

    def close(self) -> None:
        for lock in filter(None, self._claims.values()):
            lock.close()

    def _claim(self, folder: Path) -> None:
        if (real := folder.resolve()) in self._claims:
            return
        try:
            self._claims[real] = files.claim(real)
        except BlockingIOError:
            raise UsageError(f"Another run is using the folder {folder}. Stop it, or give this one another.") from None
