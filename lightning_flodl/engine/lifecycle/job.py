"""Opens and closes one job, such as a fit or a test, at the coordinator."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from ...core.cohort.fits import Fit
from ...core.options import Settings
from ...core.protocol import states
from ...core.protocol.messages import Configure, Identity, JobDone, RunPlace
from ...core.training.phase import Phase
from ...wire import files
from ..checkpoint import copies
from ..checkpoint.types import FilePath
from ..progress import Basis, FitState
from . import alone
from .session import Session

# Numbers the fits of this process, whichever front end runs them.
FITS = itertools.count(1)


class Target(NamedTuple):
    """Says where a stopped run saves its checkpoint, and which run and fit that belongs to."""

    save_path: FilePath | None
    folder: Path
    place: RunPlace
    fit: Fit

    def places(self, rank: int) -> Iterator[str]:
        """The paths to try for the checkpoint.

        Hosts that have lost each other may all save, perhaps to one file system, so each names its `rank` in them.
        """
        return files.places(self.save_path, self.folder, self.place.mark + f".rank{rank}" * bool(rank))


class Job:
    """One job of this rank, from its opening at the coordinator to its end. `kind` is "fit" for one that trains.

    Once it is open, it has its `place` in the run and the run's `folder`. Under `launch --resume`, `resume` is the path
    of the state to go on from.
    """

    def __init__(self, session: Session, settings: Settings, state: FitState, kind: str, folder: Path) -> None:
        self.place = RunPlace()
        self.folder = folder
        self.resume = ""
        self.identity = Identity()
        self.loggers: tuple[dict[str, str], ...] = ()
        self._session = session
        self._cohort = session.cohort
        self._settings = settings
        self._state = state
        self._kind = kind
        session.begin_job()
        self._cohort.link.heartbeat_timeout = settings.resilience.heartbeat_timeout

    @property
    def is_passed_over(self) -> bool:
        """Whether this rank is on its way to join a later job, so that the cohort has long finished this one."""
        return self._cohort.joining and self._session.jobs < self._session.seat.call

    def open(self, say: Callable[[str], None], *, is_folder_chosen: bool, sampler_seed: int) -> None:
        """Meet the other ranks, and agree on the run's folder and seeds. `say` prints a line."""
        cohort = self._cohort
        if self._kind == "fit":
            alone.stop_counting()
        self._state.restart = None
        self._state.at_boundary = False
        if not cohort.joining:
            cohort.phase = Phase.TOGETHER
            cohort.noted = set()
            fit = self._state.number if self._kind == "fit" else 0
            cohort.link.send(
                Configure(self._settings, str(self.folder), is_folder_chosen, fit, self._kind, self.identity)
            )
            configured = cohort.link.wait(states.CONFIGURING)
            cohort.adopt(configured.view)
            if configured.line and cohort.leads:
                say(configured.line)
            self._take(configured.place)
            self.resume = configured.resume
        self._take(cohort.agree("the run's name and folders", self.place))
        self._state.basis = cohort.agree(
            "the run's seeds", Basis(cohort.size, torch.initial_seed() % 2**32, sampler_seed)
        )

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Wait until all ranks have finished, run the block, and tell the coordinator that the job is done."""
        self._cohort.meet("at a job's end", regroup=True, may_stop=True)
        yield
        self._cohort.link.send(JobDone())

    def fetch_state(self, files_in_use: ExitStack) -> str:
        """The path on this host of the state that `--resume` has chosen, or "" if there is none.

        A host that lacks the file gets a copy, which lasts until `files_in_use` is closed.
        """
        if not self.resume or self._session.local or not files.local_path(self.resume):
            return self.resume
        copy = Path(files_in_use.enter_context(tempfile.TemporaryDirectory())) / "resume.ckpt"
        copies.fetch(self._cohort.link, self.resume, copy)
        return str(copy)

    def target(self) -> Target:
        fit = Fit(self.place.fit, self.identity, self.loggers)
        return Target(self._settings.resilience.save_path, self.folder, self.place, fit)

    def _take(self, place: RunPlace) -> None:
        self.place = place
        self._state.run = place.run
        self._state.fit = place.fit or self._state.fit
        self._state.runs_again = bool(place.mark)
        if self._session.local and place.folder:
            self.folder = Path(place.folder)
