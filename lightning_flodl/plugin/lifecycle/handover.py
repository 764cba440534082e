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
from ..loaders.sources import Dealt
from ..sync.model import CohortModel

_KEY = "the state for joining ranks"


class SegmentStart(Record):
    """Ranks leave and join here."""


class Published(Record):
    """The state for joining ranks is in the store."""


class JoinState(Record):
    checkpoint: connectors.Checkpoint
    progress: Progress
    extent: Extent
    trainable: dict[str, bool]
    unsaved: list[dict[str, object]]


class Handover:
    """`signature` is what a joining rank must match, beside the data."""

    def __init__(self, data: TrainingData, model: CohortModel, signature: dict[str, str]) -> None:
        self._data, self._model, self._callbacks, self._signature = data, model, data.loop.callbacks, signature
        self._loop, self._trainer, self._cohort = data.loop, data.loop.trainer, model.reducer.cohort

    def describe(self) -> None:
        """Tell the coordinator what a joining rank must match. It admits none before this."""
        cohort, self._cohort.remembering = self._cohort, False
        broadcasts = b"" if cohort.joining else pickle.dumps(cohort.remembered)
        cohort.link.send(Describe(self._signature | self._data.signature, broadcasts))

    def admit(self, progress: Progress, extent: Extent) -> None:
        """Let go of the ranks that are leaving, and take in those that are ready."""
        self._cohort.exchange(SegmentStart(), admit=True)
        if self._cohort.fresh:
            self._cohort.share(Published, lambda: self._publish(progress, extent))
            self._settle()

    def join(self) -> tuple[Progress, Extent]:
        cohort, trainer, loop, callbacks = self._cohort, self._trainer, self._loop, self._callbacks
        self.describe()
        cohort.await_admission()
        cohort.share(Published, Published)
        # This came from an authenticated rank of the same run.
        state: JoinState = torch.load(io.BytesIO(cohort.link.store("get", _KEY) or b""), "cpu", weights_only=False)
        with cohort.during(Phase.ALONE):  # The others have long been through these hooks and loaders.
            loop.set_epoch(state.progress.epoch, within=True)
            for name, parameter in trainer.lightning_module.named_parameters():
                parameter.requires_grad_(state.trainable.get(name, parameter.requires_grad))
            connectors.restore(trainer, state.checkpoint, lambda: callbacks.call("on_fit_start", "BaseFinetuning"))
            callbacks.catch_up_on_epoch()
            if trainer.reload_dataloaders_every_n_epochs:
                loop.drop_data()
                trainer.fit_loop.setup_data()
            callbacks.load_unsaved_state(state.unsaved)
            trainer.accumulate_grad_batches = state.progress.accumulate
            self._data.open(state.progress, resumed=True, joining=True)
        self._settle()
        return state.progress, state.extent

    def _publish(self, progress: Progress, extent: Extent) -> Published:
        trainer, buffer = self._trainer, io.BytesIO()
        trainable = {name: each.requires_grad for name, each in trainer.lightning_module.named_parameters()}
        state = JoinState(connectors.dump(trainer), progress, extent, trainable, self._callbacks.unsaved_state())
        torch.save(state, buffer)
        self._cohort.link.store("set", _KEY, buffer.getvalue())
        return Published()

    def _settle(self) -> None:
        """Every rank, old and new, runs this."""
        if isinstance(self._data.source, Dealt):
            self._data.agree_on_list(self._data.source)
        self._model.unify_trained()
        self._cohort.fresh = ()
        if self._cohort.leads:
            self._cohort.link.store("set", _KEY)
