"""Hands the state of a running fit to a rank that joins it.

That rank starts up alone, and gets the optimizers' state while the others train. They pause only for the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from ...core.protocol.messages import SENDER_LOST, Describe, Prepared
from ...core.training.phase import Phase
from ...rank import bulk
from ...rank.broadcasts import Contents, Replay
from ...rank.cohort import NO_HOOK, Record
from ...rank.outer_optimizer import State
from ..model.model import CohortModel
from ..progress import Extent, Progress
from .start_up import StartUp

_EARLY_NAME = "The optimizers' state for member {}"
_STATE_NAME = "The cohort's state for member {}"
_HANDED_OVER = "the state for the ranks that join"


class Arrival(NamedTuple):
    """Tells a joining rank where the cohort stands in its epoch, and holds the two parts of its driver's state."""

    progress: Progress
    extent: Extent
    early: Any
    rest: Any


class JoinState(Record):
    """Holds what a joining rank needs to take up the fit, apart from the cohort's weights and what was sent early."""

    progress: Progress
    extent: Extent
    broadcasts: Contents
    outer: State | None
    of_driver: object


class Joinable(Protocol):
    """The part of a driver that gives its state to a joining rank."""

    def signature(self) -> dict[str, str]:
        """What a joining rank must match."""

    def take_early(self) -> object:
        """The large state that may be somewhat stale, such as an optimizer's. It travels while the others train."""

    def take_rest(self) -> object:
        """The rest of the state, but for the weights. The others wait for it."""

    def agree_on_data(self) -> None:
        """Runs on all ranks after a join."""


class Handover:
    """Carries out both sides of a join during a fit: `admit` on the ranks that train, and `joining` on the new one."""

    def __init__(self, driver: Joinable, model: CohortModel, start_up: StartUp) -> None:
        self._driver = driver
        self._model = model
        self._start_up = start_up
        self._cohort = model.reducer.cohort

    def describe(self) -> None:
        """Tell the coordinator what a joining rank must match. It admits none before this."""
        self._start_up.publish()
        self._cohort.link.send(Describe(self._driver.signature(), call=self._start_up.call))

    def remember_anew(self) -> None:
        """Keep what is broadcast at this epoch's start, for the ranks that join in it."""
        self._cohort.broadcasts.begin_anew()
        self._cohort.remembering = True

    def admit(self, progress: Progress, extent: Extent) -> None:
        """Let go of the ranks that are leaving, and take in those that are ready."""
        cohort = self._cohort
        cohort.meet("before a segment", admit=True)
        if cohort.asking and cohort.leads:
            bulk.put(cohort.link, map(_EARLY_NAME.format, cohort.asking), self._driver.take_early())
        if cohort.fresh:
            cohort.share(_HANDED_OVER, lambda: self._publish(progress, extent))
            self._model.unify_trained()
            self._settle()

    @contextmanager
    def joining(self) -> Iterator[Arrival]:
        """Join the cohort. The block loads the state that has arrived, while the other ranks wait.

        It must call `get_model` once the module can take the cohort's weights.
        """
        cohort = self._cohort
        early = self._prepare()
        cohort.await_admission()
        cohort.share(_HANDED_OVER, lambda: None)
        state: JoinState = bulk.get(cohort.link, _STATE_NAME.format(cohort.member), last=True)
        with cohort.during(Phase.ALONE):  # The others have long been through these hooks and loaders.
            cohort.joining = True
            cohort.replay.rewind(but=NO_HOOK)
            cohort.replay.update(state.broadcasts)
            try:
                yield Arrival(state.progress, state.extent, early, state.of_driver)
            finally:
                cohort.joining = False
        self._model.starts.load_outer_state(state.outer)
        cohort.replay = Replay({})
        cohort.remembering = False
        cohort.broadcasts.replace(state.broadcasts)
        self._model.reducer.load()  # The cohort's model already has what those hooks do to it.
        self._settle()

    def get_model(self) -> None:
        with self._cohort.during(Phase.TOGETHER):
            self._model.unify_trained()

    def _prepare(self) -> object:
        link = self._cohort.link
        while True:  # This repeats only if the sending host is lost, so it ends.
            self.describe()
            try:
                early = bulk.get(link, _EARLY_NAME.format(self._cohort.member), last=True)
            except bulk.TransferFailed as error:
                if SENDER_LOST not in str(error):
                    raise
                continue
            link.send(Prepared())
            return early

    def _publish(self, progress: Progress, extent: Extent) -> None:
        cohort = self._cohort
        with cohort.during(Phase.ALONE):  # The script's code may gather, and no other rank is in it.
            rest = self._driver.take_rest()
        state = JoinState(progress, extent, cohort.broadcasts.contents(), self._model.starts.outer_state(), rest)
        bulk.put(cohort.link, map(_STATE_NAME.format, cohort.fresh), state)

    def _settle(self) -> None:
        """Agree on the epoch's list of batches and on the model after a join. Every rank, old and new, runs this."""
        self._driver.agree_on_data()
        self._model.unify_trained()
        self._cohort.fresh = ()
