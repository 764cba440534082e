"""Chooses and locks the folders that a run writes to, and finds the state from which a fit resumes."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..core.cohort import fits
from ..core.cohort.fits import Fit
from ..core.errors import UsageError
from ..core.protocol.messages import Identity
from ..wire import files
from ..wire.states import State, States, run_of
from ..wire.writer import BackgroundWriter

log = logging.getLogger(__name__)


class OpenedFit(NamedTuple):
    """Says which of the run's fits is beginning, and where it goes on from.

    A fit `continues` if an earlier start has begun it. It goes on from the file `resume`, unless that is empty.
    """

    fit: Fit
    continues: bool = False
    resume: str = ""


def is_in_place(file: BinaryIO) -> bool:
    """Whether an open file's name still leads to it."""
    try:
        return os.path.samestat(os.stat(file.name), os.fstat(file.fileno()))
    except OSError:
        return False


class Folders:
    """Holds a run's folders, each locked against other runs, and the list of its saved states.

    `own` is the folder that `launch` gave. If the script chooses a `run_dir`, the record goes there instead, unless
    `own` is fixed.
    """

    def __init__(self, run: str) -> None:
        self.own: Path | None = None
        self.resume: State | None = None
        self.is_resumed = False
        self._last_fit = 0
        self._writer = BackgroundWriter()
        self.states = States(Path(), run, writer=self._writer)
        self._run = run
        self._fixed = False
        self._claims: dict[Path, BinaryIO | None] = {}

    def open_own(self, folder: Path, script: Sequence[str], *, fixed: bool, resume: bool) -> None:
        self._claim(folder)
        self.own = folder
        self._fixed = fixed
        self.is_resumed = resume
        if not resume:
            self._warn_of_earlier_run(folder)
        self.states = States.read(folder, self._writer) if resume else States(folder, self._run, writer=self._writer)
        self.states.put_back()
        newest = self.states.newest() if resume else None
        self.states.script = list(script)
        self.states.run = self.states.run or (newest and run_of(newest.path)) or self._run
        if newest is not None:
            self.resume_from(newest)

    def resume_from(self, state: State) -> None:
        self.resume = state
        for number in range(1, state.fit + 1):
            self.states.fits.setdefault(number, Fit(number))
        self.states.add(state.path, state.fit, state.step, whole=state.whole)

    def _warn_of_earlier_run(self, folder: Path) -> None:
        with suppress(UsageError):
            if state := States.read(folder).newest():
                log.warning(
                    f"an earlier run in this folder saved step {state.step} in {state.path}. That file is kept, but "
                    "without --resume this run starts afresh."
                )

    def open_job(self, asked: Path, *, chosen: bool, fits: bool = True) -> Path:
        """Returns the folder for a job's record. Only a job that `fits` writes there, and so locks it.

        The script has `chosen` the folder `asked`, or only suggests it.
        """
        folder = asked if self.own is None or (chosen and not self._fixed) else self.own
        if fits:
            self._claim(folder)
        if self.own is None and self.states.folder != folder:
            known = self.states.fits
            self.states = States(folder, self._run, writer=self._writer)
            self.states.fits = known
        return folder

    def open_fit(self, count: int, identity: Identity) -> OpenedFit:
        """Match the script's fit number `count` with one that the run knows, or add it as a new one.

        Raises UsageError if an unknown fit stands in the place of the one to resume.
        """
        known = self.states.fits
        state = self.resume
        fit = fits.recognize(sorted(known.values(), key=lambda each: each.number), self._last_fit, identity)
        if fit is None and state is not None:
            self._pass_over(state, identity)
        is_saved = fit is not None and state is not None and fit.number == state.fit
        continues = fit is not None and (is_saved or not fit.finished) and bool(is_saved or fit.identity.kind)
        if fit is None:
            number = max(count, max(known, default=0) + 1)
            fit = known[number] = Fit(number)
        fit.identity = identity
        self._last_fit = fit.number
        if not is_saved or state is None:
            return OpenedFit(fit, continues)
        self.resume = None
        self.states.put_back()
        return OpenedFit(fit, continues, state.path)

    def _pass_over(self, state: State, identity: Identity) -> None:
        """The script has come to a fit that the run does not know, and the state has not been taken."""
        saved = self.states.fits[state.fit]
        difference = fits.difference(saved.identity, identity)
        if not saved.finished:
            raise UsageError(
                f"Cannot resume: {state.path} is the state of another fit. {difference}\nRun the script as it was. "
                f"To go on from that state with a change, pass it as ckpt_path or to cohort.load, and leave out "
                f"--resume. For a hyperparameter that changes with every start, pass Resilience(may_differ=[...])."
            )
        log.warning(f"this fit starts afresh, since {state.path} is of another one, which has finished. {difference}")
        self.resume = None

    def mark(self, fit: int) -> str:
        """A suffix for the name of this fit's shutdown checkpoint, which is empty unless a state waits to be resumed.

        A fit that runs again, before the one to be resumed, must not save over that one's state.
        """
        return f".fit{fit}" if self.resume else ""

    def holds(self, folder: Path) -> bool:
        return folder.resolve() in self._claims

    def claim_again(self, folder: Path) -> None:
        """Lock a folder anew after it was deleted. Raises BlockingIOError if another run has taken it meanwhile."""
        if (lock := self._claims.get(real := folder.resolve())) and not is_in_place(lock):
            self._claims[real] = files.claim(real)
            lock.close()

    def close(self) -> None:
        """Finish what is being written, and only then let other runs have the folders."""
        self._writer.close()
        for lock in filter(None, self._claims.values()):
            lock.close()

    def _claim(self, folder: Path) -> None:
        if (real := folder.resolve()) in self._claims:
            return
        try:
            self._claims[real] = files.claim(real)
        except BlockingIOError:
            raise UsageError(f"Another run is using the folder {folder}. Stop it, or give this one another.") from None
