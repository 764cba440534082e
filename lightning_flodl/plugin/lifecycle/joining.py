"""Takes the state of a Trainer for a rank that joins its fit, and loads that state on the new rank."""

from collections.abc import Callable

from ...core.protocol.messages import Struct
from ...engine.checkpoint import held
from ...engine.checkpoint.types import Checkpoint, StateDict
from ...engine.lifecycle.handover import Place
from ...engine.model.kernel_flags import KernelFlags
from ...engine.model.model import CohortModel
from ...engine.model.tuning import Tuning
from ..clock.schedulers import Schedulers
from ..lightning import connectors
from ..loaders.data import TrainingData


class Moments(Struct):
    """Holds each optimizer's state for a joining rank, by the names of its parameters.

    It is sent ahead, and so is somewhat stale by the time that it is used.
    """

    optimizers: list[dict[str, object]]


def _named(saved: StateDict, groups: list[list[str | None]]) -> dict[int, str]:
    """The names of the module's parameters in an optimizer's `state_dict`, by their numbers there.

    The result is empty unless the `state_dict` has torch's form.
    """
    numbers = [group["params"] for group in saved.get("param_groups", ())] if "state" in saved else []
    if list(map(len, numbers)) != list(map(len, groups)):
        return {}
    return {at: name for pair in zip(numbers, groups, strict=True) for at, name in zip(*pair, strict=True) if name}


class Saved(Struct):
    """Holds a Trainer's state for a joining rank, apart from the `Moments` and the cohort's weights."""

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

    def take_early(self) -> Moments:
        saved = [self._trainer.strategy.optimizer_state(each) for each in self._trainer.optimizers]
        pairs = zip(saved, self._tuning().groups, strict=True)
        return Moments(
            [
                {name: each["state"][at] for at, name in _named(each, groups).items() if at in each["state"]}
                for each, groups in pairs
            ]
        )

    def take_rest(self) -> Saved:
        tuning = self._tuning()
        checkpoint = connectors.dump(self._trainer)
        # The model follows as a seed, with any frozen tensor in which the joining rank differs.
        checkpoint = held.without(checkpoint, held.keys_of(checkpoint, self._model.shared_tensors()))
        for saved, groups in zip(checkpoint["optimizer_states"], tuning.groups, strict=False):
            if named := _named(saved, groups):
                saved["state"] = {at: each for at, each in saved["state"].items() if at not in named}
        unsaved = self._callbacks.unsaved_state()
        return Saved(checkpoint, tuning, unsaved, self._data.loaded_in, self.schedulers.states())

    def catch_up(self, early: Moments, rest: Saved, place: Place, get_model: Callable[[], None]) -> None:
        """Load the cohort's state on a joining rank, and run the hooks of the epoch's start on it.

        What those hooks do to saved state is undone, because the cohort's state has their effects already.
        """
        trainer = self._trainer
        loop = self._loop
        data = self._data
        progress = place.progress
        optimizers = zip(rest.checkpoint["optimizer_states"], rest.tuning.groups, early.optimizers, strict=False)
        for saved, groups, own in optimizers:
            saved.get("state", {}).update({at: own[name] for at, name in _named(saved, groups).items() if name in own})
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
            connectors.start_epoch(trainer, loop.flavor)
            undo()
            self._callbacks.call("on_fit_start", "BaseFinetuning")
            rest.tuning.apply(trainer.lightning_module, trainer.optimizers)
        own_flags.restore()
        self.schedulers.take_over(rest.schedulers)
        self._callbacks.load_unsaved_state(rest.unsaved)
        trainer.accumulate_grad_batches = progress.accumulate
        data.join(progress, place.extent)

    def agree_on_data(self) -> None:
        self._data.agree_on_list()

    def _tuning(self) -> Tuning:
        return Tuning.of(self._trainer.lightning_module, self._trainer.optimizers)
