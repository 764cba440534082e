"""Hands the state of a running fit to a rank that joins it.

That rank starts up alone, and gets the optimizers' state while the others train. They pause only for the model.
"""

from typing import Any

from ...core.protocol.messages import SENDER_LOST, Describe, Prepared
from ...core.training.phase import Phase
from ...rank import bulk
from ...rank.broadcasts import Contents, Replay
from ...rank.cohort import NO_HOOK, Record
from ..clock.progress import Extent, Progress
from ..clock.schedulers import Schedulers
from ..lightning import connectors
from ..loaders.data import TrainingData
from ..sync import held
from ..sync.kernel_flags import KernelFlags
from ..sync.model import CohortModel
from .start_up import StartUp
from .tuning import Tuning

_OPTIMIZERS = "The optimizers' state for member {}"
_REST = "The cohort's state for member {}"


class SegmentStart(Record):
    """Marks the meeting before each segment, at which ranks leave and join."""


class Published(Record):
    """Tells the ranks that the state for those that join is on its way."""


class Moments(Record):
    """Holds each optimizer's state for a joining rank, by the names of its parameters.

    It is sent ahead, and so is somewhat stale by the time that it is used.
    """

    optimizers: list[dict[str, object]]


class JoinState(Record):
    """Holds what a joining rank needs to take up the fit, apart from the `Moments` and the cohort's weights."""

    checkpoint: connectors.Checkpoint
    progress: Progress
    extent: Extent
    tuning: Tuning
    unsaved: list[dict[str, object]]
    loaded_in: int
    broadcasts: Contents
    schedulers: dict[str, dict[str, Any]]
    outer: dict[str, Any] | None


def _named(saved: dict[str, Any], groups: list[list[str | None]]) -> dict[int, str]:
    """The names of the module's parameters in an optimizer's `state_dict`, by their numbers there.

    The result is empty unless the `state_dict` has torch's form.
    """
    numbers = [group["params"] for group in saved.get("param_groups", ())] if "state" in saved else []
    if list(map(len, numbers)) != list(map(len, groups)):
        return {}
    return {at: name for pair in zip(numbers, groups, strict=True) for at, name in zip(*pair, strict=True) if name}


class Handover:
    """Carries out both sides of a join during a fit: `admit` on the ranks that train, and `join` on the new one.

    `signature` is what a joining rank must match, beside the data.
    """

    def __init__(self, data: TrainingData, model: CohortModel, signature: dict[str, str], start_up: StartUp) -> None:
        self._start_up = start_up
        self._data = data
        self._model = model
        self._callbacks = data.loop.callbacks
        self._signature = signature
        self._loop = data.loop
        self._trainer = data.loop.trainer
        self._cohort = model.reducer.cohort
        self.schedulers = Schedulers(self._callbacks, self._cohort)

    def describe(self) -> None:
        """Tell the coordinator what a joining rank must match. It admits none before this."""
        data = self._data
        # Loaders that reload may depend on the epoch, so those are compared once the joining rank knows it.
        signature = self._signature | ({} if data.reloads else data.signature)
        self._start_up.publish()
        self._cohort.link.send(Describe(signature, call=self._start_up.call))

    def remember_anew(self) -> None:
        """Keep what is broadcast at this epoch's start, for the ranks that join in it."""
        self._cohort.broadcasts.begin_anew()
        self._cohort.remembering = True

    def admit(self, progress: Progress, extent: Extent) -> None:
        """Let go of the ranks that are leaving, and take in those that are ready."""
        cohort = self._cohort
        cohort.exchange(SegmentStart(), admit=True)
        if cohort.asking and cohort.leads:
            bulk.put(cohort.link, map(_OPTIMIZERS.format, cohort.asking), self._moments())
        if cohort.fresh:
            cohort.share(Published, lambda: self._publish(progress, extent))
            self._model.unify_trained()
            self._settle()

    def join(self) -> tuple[Progress, Extent]:
        cohort = self._cohort
        moments = self._prepare()
        cohort.await_admission()
        cohort.share(Published, Published)
        state: JoinState = bulk.get(cohort.link, _REST.format(cohort.member), last=True)
        for saved, groups, own in zip(
            state.checkpoint["optimizer_states"], state.tuning.groups, moments.optimizers, strict=False
        ):
            saved.get("state", {}).update({at: own[name] for at, name in _named(saved, groups).items() if name in own})
        with cohort.during(Phase.ALONE):  # The others have long been through these hooks and loaders.
            cohort.joining = True
            cohort.replay.rewind(but=NO_HOOK)
            cohort.replay.update(state.broadcasts)
            try:
                self._catch_up(state)
            finally:
                cohort.joining = False
        cohort.replay = Replay({})
        cohort.remembering = False
        cohort.broadcasts.replace(state.broadcasts)
        self._model.reducer.load()  # The cohort's model already has what those hooks do to it.
        self._settle()
        return state.progress, state.extent

    def _get_model(self) -> None:
        with self._cohort.during(Phase.TOGETHER):
            self._model.unify_trained()

    def _prepare(self) -> Moments:
        link = self._cohort.link
        while True:  # This repeats only if the sending host is lost, so it ends.
            self.describe()
            try:
                moments: Moments = bulk.get(link, _OPTIMIZERS.format(self._cohort.member), last=True)
            except bulk.TransferFailed as error:
                if SENDER_LOST not in str(error):
                    raise
                continue
            link.send(Prepared())
            return moments

    def _moments(self) -> Moments:
        saved = [self._trainer.strategy.optimizer_state(each) for each in self._trainer.optimizers]
        pairs = zip(saved, Tuning.of(self._trainer).groups, strict=True)
        return Moments(
            [
                {name: each["state"][at] for at, name in _named(each, groups).items() if at in each["state"]}
                for each, groups in pairs
            ]
        )

    def _catch_up(self, state: JoinState) -> None:
        """Load the cohort's state on a joining rank, and run the hooks of the epoch's start on it.

        What those hooks do to saved state is undone, because the cohort's state has their effects already.
        """
        trainer = self._trainer
        loop = self._loop
        data = self._data
        progress = state.progress
        own_flags = KernelFlags(trainer.optimizers)
        with connectors.restoring(trainer, loop.flavor, held.complete(state.checkpoint, self._model.module)) as undo:
            self._get_model()  # `on_load_checkpoint` may have reshaped the module, and the next hooks may read it.
            loop.set_steps(0, progress.first_step)
            if data.reloads and state.loaded_in:
                loop.set_epoch(state.loaded_in, within=True)
                data.load_as_for(progress)
                loop.drop_data()
                trainer.fit_loop.setup_data()
            loop.set_epoch(progress.epoch, within=True)
            connectors.start_epoch(trainer, loop.flavor)
            undo()
            self._callbacks.call("on_fit_start", "BaseFinetuning")
            state.tuning.apply(trainer)
        own_flags.restore()
        self.schedulers.take_over(state.schedulers)
        self._model.starts.load_outer_state(state.outer)
        self._callbacks.load_unsaved_state(state.unsaved)
        trainer.accumulate_grad_batches = progress.accumulate
        data.join(progress, state.extent)

    def _publish(self, progress: Progress, extent: Extent) -> Published:
        trainer = self._trainer
        cohort = self._cohort
        tuning = Tuning.of(self._trainer)
        with cohort.during(Phase.ALONE):  # `on_save_checkpoint` may gather, and no other rank is in it.
            checkpoint = connectors.dump(trainer)
        # The model follows as a seed, with any frozen tensor in which the joining rank differs.
        checkpoint = held.without(checkpoint, held.keys_of(checkpoint, self._model.shared_tensors()))
        for saved, groups in zip(checkpoint["optimizer_states"], tuning.groups, strict=False):
            if named := _named(saved, groups):
                saved["state"] = {at: each for at, each in saved["state"].items() if at not in named}
        unsaved = self._callbacks.unsaved_state()
        broadcasts = cohort.broadcasts.contents()
        loaded_in = self._data.loaded_in
        schedulers = self.schedulers.states()
        outer_state = self._model.starts.outer_state()
        state = JoinState(checkpoint, progress, extent, tuning, unsaved, loaded_in, broadcasts, schedulers, outer_state)
        bulk.put(cohort.link, map(_REST.format, cohort.fresh), state)
        return Published()

    def _settle(self) -> None:
        """Agree on the epoch's list of batches and on the model after a join. Every rank, old and new, runs this."""
        self._data.agree_on_list()
        self._model.unify_trained()
        self._cohort.fresh = ()
