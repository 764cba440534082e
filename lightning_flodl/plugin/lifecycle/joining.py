"""Takes the state of a Trainer for a rank that joins its fit, and loads that state on the new rank."""

from collections.abc import Callable

from ...core.protocol.messages import Struct
from ...engine.checkpoint import held
from ...engine.checkpoint.types import Checkpoint, StateDict
from ...engine.lifecycle.handover import Arrival
from ...engine.model import moments
from ...engine.model.kernel_flags import KernelFlags
from ...engine.model.model import CohortModel
from ...engine.model.tuning import Tuning
from ..clock.schedulers import Schedulers
from ..lightning import connectors
from ..loaders.data import TrainingData
from ..patches.trainer.callbacks import start_epoch

_OPTIMIZERS = "optimizer_states"


class Saved(Struct):
    """Holds a Trainer's state for a joining rank, apart from the optimizers' moments and the cohort's weights."""

    checkpoint: Checkpoint
    tuning: Tuning
    unsaved: list[dict[str, object]]
    loaded_in: int
    schedulers: dict[str, StateDict]


class TrainerState:
    """The `Joinable` of `engine.lifecycle.handover` for one fit of a Trainer.

    `signature` is what a joining rank must match, beside the data.
    """

    def __init__(self, data: TrainingData, model: CohortModel, signature: dict[str, str]) -> None:
        self._data = data
        self._model = model
        self._signature = signature
        self._loop = data.loop
        self._callbacks = data.loop.callbacks
        self._trainer = data.loop.trainer
        self.schedulers = Schedulers(self._callbacks, model.reducer.cohort)

    def signature(self) -> dict[str, str]:
        """Loaders that reload may depend on the epoch, so those are compared once the joining rank knows it."""
        return self._signature | ({} if self._data.reloads else self._data.signature)

    def take_early(self) -> list[moments.Moments]:
        saved = [self._trainer.strategy.optimizer_state(each) for each in self._trainer.optimizers]
        return list(map(moments.of, saved, self._tuning().groups))

    def take_rest(self) -> Saved:
        tuning = self._tuning()
        checkpoint = connectors.dump(self._trainer)
        # The model follows as a seed, with any frozen tensor in which the joining rank differs.
        checkpoint = held.without(checkpoint, held.keys_of(checkpoint, self._model.shared_tensors()))
        checkpoint[_OPTIMIZERS] = list(map(moments.without, checkpoint[_OPTIMIZERS], tuning.groups))
        unsaved = self._callbacks.unsaved_state()
        return Saved(checkpoint, tuning, unsaved, self._data.loaded_in, self.schedulers.states())

    def catch_up(self, arrival: Arrival, get_model: Callable[[], None]) -> None:
        """Load the cohort's state on a joining rank, and run the hooks of the epoch's start on it.

        What those hooks do to saved state is undone, because the cohort's state has their effects already.
        """
        trainer = self._trainer
        loop = self._loop
        data = self._data
        progress = arrival.progress
        rest: Saved = arrival.rest
        saved = rest.checkpoint[_OPTIMIZERS]
        early: list[moments.Moments] = [*arrival.early, *[{}] * len(saved)]  # An optimizer may have been added since.
        rest.checkpoint[_OPTIMIZERS] = list(map(moments.put_into, saved, rest.tuning.groups, early))
        own_flags = KernelFlags(trainer.optimizers)
        with connectors.restoring(trainer, loop.flavor, held.complete(rest.checkpoint, self._model.module)) as undo:
            get_model()  # `on_load_checkpoint` may have reshaped the module, and the next hooks may read it.
            loop.set_steps(0, progress.first_step)
            if data.reloads and rest.loaded_in:
                loop.set_epoch(rest.loaded_in, within=True)
                data.load_as_for(progress)
                loop.drop_data()
                trainer.fit_loop.setup_data()
            loop.set_epoch(progress.epoch, within=True)
            start_epoch(trainer, loop.flavor)
            undo()
            self._callbacks.call("on_fit_start", "BaseFinetuning")
            rest.tuning.apply(trainer.lightning_module, trainer.optimizers)
        own_flags.restore()
        self.schedulers.take_over(rest.schedulers)
        self._callbacks.load_unsaved_state(rest.unsaved)
        trainer.accumulate_grad_batches = progress.accumulate
        data.join(progress, arrival.extent)

    def agree_on_data(self) -> None:
        self._data.agree_on_list()

    def _tuning(self) -> Tuning:
        return Tuning.of(self._trainer.lightning_module, self._trainer.optimizers)
