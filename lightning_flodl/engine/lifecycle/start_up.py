"""Hands the broadcasts of a job's start-up to the ranks that join in that job or pass over it.

A start-up is all that a joining rank runs between two loops: the last job's teardown, the script, and this job's
set-up. In a `fit` it lasts until the first epoch has begun.
"""

from collections.abc import Callable

from ...rank import broadcasts
from .session import Session

_NAME = "What was broadcast at the start of the script's Trainer call {}"


class StartUp:
    """Records the broadcasts in the start-up of one job, or fetches them on a rank that joins.

    `call` is that job's number in the script.
    """

    def __init__(self, session: Session) -> None:
        self.call = 0
        self._session = session
        self._cohort = session.cohort
        self._is_published = False
        self._loop_is_over = False

    def begin(self) -> None:
        """Call this before any of the script's code runs in the job."""
        cohort = self._cohort
        self.call = self._session.jobs
        cohort.remembering = True
        cohort.broadcasts.any_size = self._session.can_be_joined
        self._is_published = cohort.joining  # The cohort has done that, or this rank would have no seat.
        self._fetch(self.call)

    def publish(self) -> None:
        """End the start-up, on all ranks together, and leave its broadcasts with the coordinator."""
        if not self._is_published and not self._cohort.alone:
            self._is_published = True
            self._cohort.share("the start-up's broadcasts", self._store)
            self._cohort.broadcasts.replace({})

    def _store(self) -> None:
        link = self._cohort.link
        name = _NAME.format(self.call)
        link.store("set", name, broadcasts.pack(link, name, self._cohort.broadcasts.contents()))

    def run_loop(self, loop: Callable[[], object], *, trains: bool) -> object:
        """Run the job's loop. Unless that `trains`, the start-up ends where the loop begins."""
        cohort = self._cohort
        if not trains:
            cohort.remembering = False
        result = loop()
        self.publish()
        self.begin_next()
        self._fetch(self.call + 1)
        return result

    def begin_next(self) -> None:
        """What follows the loop belongs to the next job's start-up."""
        if not self._loop_is_over:
            self._loop_is_over = True
            self._cohort.broadcasts.replace({})
            self._cohort.remembering = True

    def _fetch(self, call: int) -> None:
        cohort = self._cohort
        if cohort.joining and cohort.replay.call < call <= self._session.seat.call:
            packed = cohort.link.store("get", _NAME.format(call)) or b""
            cohort.replay = broadcasts.Replay(broadcasts.unpack(cohort.link, packed), call)
