"""The Trainer's module as the cohort's one model, also when a hook, a lazy module or a new rank changes it."""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...core.averaging.layout import TRAINED, Layout, TensorSpec, lay_out
from ...core.options import Settings
from ...rank.cohort import Cohort, Record
from ...rank.group_reducer import GroupReducer
from ...rank.peer_group import PeerGroup
from ...rank.reducer import Reducer
from ...rank.shared_reducer import SharedReducer
from ...rank.tensors import Tensors, describe, transient_names
from ..lightning.types import Trainer
from .optimizers import OptimizerCheck


class ModelCheck(Record):
    """`local` names the tensors that stay with their ranks. Unless `retrained`, the trained ones are the average's."""

    changed: bool
    retrained: bool
    grown: bool
    local: set[str]


class ModelLayout(Record):
    layout: Layout


class MovingAverage(Record):
    state: dict[str, Tensor]


def _forms(specs: Collection[TensorSpec]) -> set[tuple[str, tuple[int, ...]]]:
    return {(spec.name, spec.shape) for spec in specs}


def _moving_average(module: nn.Module) -> MovingAverage:
    return MovingAverage({name: tensor.cpu() for name, tensor in module.state_dict().items()})


class CohortModel:
    def __init__(self, trainer: Trainer, cohort: Cohort, settings: Settings, far_address: str) -> None:
        device = trainer.strategy.root_device
        if settings.nccl:
            timeouts = (max(20.0, 1.5 * settings.resilience.heartbeat_timeout), settings.stall_timeout)
            self.reducer: Reducer = GroupReducer(cohort, device, PeerGroup(cohort, device, far_address, timeouts))
        else:
            self.reducer = SharedReducer(cohort, device, in_place=not settings.asynchronous)
        self.settings, self._trainer, self.module = settings, trainer, trainer.lightning_module
        self.loaded_momentum: Tensor | None = None
        self._local: set[str] = set()
        self._moving: set[int] = set()
        self.optimizer_check, self.is_remote = OptimizerCheck(cohort), bool(far_address)

    def momentum(self) -> Tensor | None:
        return self.reducer.momentum() if self.loaded_momentum is None else self.loaded_momentum

    def unify(self, stepped: Collection[int] | None) -> None:
        """If any rank's model is no longer the average, give all of them one rank's model.

        That is rank 0's, or that of the first rank on which tensors have appeared.
        """
        reducer, cohort = self.reducer, self.reducer.cohort
        known = reducer.layout if reducer.seeded else None
        if known is not None:
            # A cache that a module rebuilds as it needs belongs to its rank, with the attributes that describe it.
            reshaped = _forms(describe(self.module, stepped, self._local)) - _forms(known.tensors)
            self._local |= {name for name, _ in reshaped} & transient_names(self.module)
        layout = self._layout(stepped)
        kinds = {TRAINED} if layout != known else reducer.changed_kinds() if cohort.size > 1 else set()
        changed = bool(kinds) or self.loaded_momentum is not None
        grown = known is not None and (reducer.tensors.outgrown or _forms(layout.tensors) != _forms(known.tensors))
        states = cohort.exchange(ModelCheck(changed, grown or TRAINED in kinds, grown, self._local))
        if not any(each.changed or each.grown for each in states.values()):
            return
        self._local = set().union(*(each.local for each in states.values()))
        layouts = cohort.exchange(ModelLayout(self._layout(stepped)))
        able = [member for member in layouts if member not in cohort.fresh]
        source = next((member for member in able if states[member].grown), able[0])
        momentum = self.loaded_momentum
        if momentum is None and known is not None and known.regions == layouts[source].layout.regions:
            momentum = reducer.momentum()
        tensors = Tensors(self.module, layouts[source].layout, reducer.device)
        reducer.seed(tensors, source, momentum, keeps_start=not any(each.retrained for each in states.values()))
        self.loaded_momentum, cohort.fresh = None, ()

    def unify_trained(self) -> None:
        self.unify({id(parameter) for group in self._groups() for parameter in group["params"]})

    def choose_rule(self) -> bool:
        """Say whether this segment extrapolates. An adaptive optimizer is known by its options."""
        adaptive = all("eps" in group or "betas" in group for group in self._groups())
        self.reducer.extrapolates = self.settings.extrapolates(adaptive=adaptive)
        return self.reducer.extrapolates

    def go_ahead(self) -> bool:
        """Move from the average to the start, unless that would undo a hook's change, or move what it has frozen."""
        reducer = self.reducer
        if not reducer.extrapolates or reducer.cohort.size == 1:
            return True
        stepped = (each for group in self._groups() if group.get("lr") != 0 for each in group["params"])
        before, self._moving = self._moving, {id(each) for each in stepped if each.requires_grad}
        if before - self._moving or TRAINED in reducer.changed_kinds():
            return False
        if reducer.start is not None:
            reducer.load_trained()
        return True

    def share_moving_averages(self, moving_averages: list[nn.Module]) -> None:
        cohort = self.reducer.cohort
        for module in moving_averages if not self.settings.sync and cohort.size > 1 else ():
            module.load_state_dict(cohort.share(MovingAverage, partial(_moving_average, module)).state)

    def forget_optimizer_state(self) -> None:
        for optimizer in self._trainer.optimizers:
            optimizer.state.clear()
            optimizer.zero_grad()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def _layout(self, stepped: Collection[int] | None) -> Layout:
        momentum = self._trainer.state.fn == "fit" and self.settings.outer.has_momentum
        return lay_out(describe(self.module, stepped, self._local), momentum=momentum)
