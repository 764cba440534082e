"""How a rank joins a running cohort: it starts up alone, and gets the rest from rank 0 between two windows."""

import io
import pickle

import torch

from ...core.protocol.messages import Describe
from ...core.training.phase import Phase
from ...rank.cohort import Record
from ..clock.progress import Extent, Progress
from ..lightning import connectors
from ..loaders.data import TrainingData
from ..sync import held
from ..sync.model import CohortModel
from .tuning import Tuning

_KEY = "the state for joining ranks"


class SegmentStart(Record):
    """Ranks leave and join here."""


class Published(Record):
    """The state for joining ranks is in the store."""


class JoinState(Record):
    checkpoint: connectors.Checkpoint
    progress: Progress
    extent: Extent
    tuning: Tuning
    unsaved: list[dict[str, object]]
    loaded_in: int
    broadcasts: bytes


class Handover:
    """`signature` is what a joining rank must match, beside the data."""

    def __init__(self, data: TrainingData, model: CohortModel, signature: dict[str, str]) -> None:
        self._data, self._model, self._callbacks, self._signature = data, model, data.loop.callbacks, signature
        self._loop, self._trainer, self._cohort = data.loop, data.loop.trainer, model.reducer.cohort

    def describe(self) -> None:
        """Tell the coordinator what a joining rank must match. It admits none before this."""
        cohort, data = self._cohort, self._data
        broadcasts = b"" if cohort.joining else pickle.dumps(cohort.remembered)
        # Loaders that reload may depend on the epoch, so those are compared once the joining rank knows it.
        cohort.link.send(Describe(self._signature | ({} if data.reloads else data.signature), broadcasts))

    def remember_anew(self) -> None:
        """Keep what is broadcast at this epoch's start, for the ranks that join in it."""
        self._cohort.remembered, self._cohort.remembering = {}, True

    def admit(self, progress: Progress, extent: Extent) -> None:
        """Let go of the ranks that are leaving, and take in those that are ready."""
        self._cohort.exchange(SegmentStart(), admit=True)
        if self._cohort.fresh:
            self._cohort.share(Published, lambda: self._publish(progress, extent))
            self._settle()

    def join(self) -> tuple[Progress, Extent]:
        cohort = self._cohort
        self.describe()
        cohort.await_admission()
        cohort.share(Published, Published)
        # This came from an authenticated rank of the same run.
        state: JoinState = torch.load(io.BytesIO(cohort.link.store("get", _KEY) or b""), "cpu", weights_only=False)
        with cohort.during(Phase.ALONE):  # The others have long been through these hooks and loaders.
            cohort.joining, cohort.remembered = True, pickle.loads(state.broadcasts)
            try:
                self._catch_up(state)
            finally:
                cohort.joining = False
        self._settle()
        return state.progress, state.extent

    def _catch_up(self, state: JoinState) -> None:
        """The epoch's start runs on the cohort's state, and what it does to saved state is undone: that has it."""
        trainer, loop, data, progress = self._trainer, self._loop, self._data, state.progress
        with connectors.restoring(trainer, loop.flavor, held.complete(state.checkpoint, self._model.module)) as undo:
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
        self._callbacks.load_unsaved_state(state.unsaved)
        trainer.accumulate_grad_batches = progress.accumulate
        data.join(progress, state.extent)

    def _publish(self, progress: Progress, extent: Extent) -> Published:
        trainer, buffer = self._trainer, io.BytesIO()
        with self._cohort.during(Phase.ALONE):  # `on_save_checkpoint` may gather, and no other rank is in it.
            checkpoint = connectors.dump(trainer)
        # The model follows as a seed, with any frozen tensor in which the joining rank differs.
        checkpoint = held.without(checkpoint, held.keys_of(checkpoint, self._model.frozen.tensors()))
        unsaved, broadcasts = self._callbacks.unsaved_state(), pickle.dumps(self._cohort.remembered)
        state = JoinState(checkpoint, progress, extent, Tuning.of(trainer), unsaved, self._data.loaded_in, broadcasts)
        torch.save(state, buffer)
        self._cohort.link.store("set", _KEY, buffer.getvalue())
        return Published()

    def _settle(self) -> None:
        """Every rank, old and new, runs this."""
        self._data.agree_on_list()
        self._model.unify_trained()
        self._cohort.fresh = ()
        if self._cohort.leads:
            self._cohort.link.store("set", _KEY)
