"""The Trainer's module as the cohort's one model, also when a hook, a lazy module or a new rank changes it."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.averaging.layout import TRAINED, Layout, TensorSpec, lay_out
from ...core.options import Settings
from ...data.pieces import weighted_mean
from ...rank.cohort import Cohort, Record
from ...rank.frozen import Frozen, candidates, is_opaque
from ...rank.group_reducer import GroupReducer
from ...rank.peer_group import PeerGroup
from ...rank.reducer import Reducer
from ...rank.shared_reducer import SharedReducer
from ...rank.tensors import Tensors, describe, transient_names, walk
from ..lightning.types import Trainer
from .optimizers import OptimizerCheck

# What this script's earlier fits have trained. Its next run may end those elsewhere, so such tensors are never frozen.
_TRAINED_SHAPES: set[tuple[int, ...]] = set()


class ModelCheck(Record):
    """`local` names the tensors that stay with their ranks. Unless `retrained`, the trained ones are the average's.

    `frozen` has fingerprints. The tensors that are `unfrozen` have taken `steps` since, outside the average.
    """

    changed: bool
    retrained: bool
    grown: bool
    local: set[str]
    frozen: dict[str, str]
    unfrozen: set[str]
    steps: int


class Unfrozen(Record):
    values: Tensor | None
    steps: int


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
        self.frozen = Frozen(self.module, ())
        self._local: set[str] = set()
        self._moving: set[int] = set()
        self.seeds = 0  # How often one rank's model has been made the average.
        self.optimizer_check, self.is_remote = OptimizerCheck(cohort), bool(far_address)

    def momentum(self) -> Tensor | None:
        return self.reducer.momentum() if self.loaded_momentum is None else self.loaded_momentum

    def find_frozen(self, loaded: Collection[str]) -> dict[str, str]:
        """Any tensor may be that the script would build again, so none that a checkpoint has `loaded`.

        Returns what all ranks must have alike, since it cannot be sent.
        """
        fits, tensors = self._trainer.state.fn == "fit", {name: tensor for name, tensor, *_ in walk(self.module)}
        moved = {name for name, each in tensors.items() if fits and (name in loaded or each.shape in _TRAINED_SHAPES)}
        self.frozen = Frozen(self.module, candidates(self.module) - {n for n in moved if not is_opaque(tensors[n])})
        return {f"the quantized tensor {name}": f"hash {self.frozen.prints[name]}" for name in self.frozen.opaque}

    def shared_tensors(self) -> list[Tensor]:
        """Those in which `unify` makes ranks alike."""
        return [tensor for name, tensor, *_ in walk(self.module) if name not in self._local]

    @property
    def outgrown(self) -> bool:
        return self.reducer.tensors.outgrown or bool(self.frozen.thawed)

    def snapshot(self, steps: int) -> None:
        self.frozen.after_window(steps)
        self.reducer.snapshot()

    def is_outgrown_after(self, steps: int) -> bool:
        """At a segment's end, where promise 2 is checked on every value."""
        self.frozen.check()
        self.frozen.steps = self.frozen.steps or (steps if self.frozen.thawed else 0)
        return self.outgrown

    def close(self) -> None:
        if self.reducer.seeded and self._trainer.state.fn == "fit":
            _TRAINED_SHAPES.update(spec.shape for spec in self.reducer.layout.tensors if spec.kind == TRAINED)
        self.reducer.close()
        self.frozen.keep(())

    def unify(self, stepped: Collection[int] | None) -> None:
        """If any rank's model is no longer the average, give all of them one rank's model.

        That is rank 0's, or that of the first rank on which tensors have appeared or thawed in a window.
        """
        reducer, cohort = self.reducer, self.reducer.cohort
        known = reducer.layout if reducer.seeded else None
        states = cohort.exchange(own := self._check(known, stepped))
        self._agree_on_frozen(states, stepped)
        if not any(each.changed or each.grown or each.frozen != own.frozen for each in states.values()):
            return
        self._local = set().union(*(each.local for each in states.values()))
        layouts = cohort.exchange(ModelLayout(self._layout(stepped)))
        able = [member for member in layouts if member not in cohort.fresh] or list(layouts)
        source = next((member for member in able if states[member].grown), able[0])
        momentum = self.loaded_momentum
        if momentum is None and known is not None and known.regions == layouts[source].layout.regions:
            momentum = reducer.momentum()
        tensors = Tensors(self.module, layouts[source].layout, reducer.device)
        reducer.seed(tensors, source, momentum, keeps_start=not any(each.retrained for each in states.values()))
        self.loaded_momentum = None
        self.seeds += 1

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

    def _check(self, known: Layout | None, stepped: Collection[int] | None) -> ModelCheck:
        reducer, frozen = self.reducer, self.frozen
        if known is not None or reducer.cohort.fresh:
            frozen.check()
        thawed = {name: each for name in frozen.thawed if (each := frozen.tensor(name)) is not None}
        steps = 0 if any(each.isnan().any() for each in thawed.values() if each.is_floating_point()) else frozen.steps
        unfrozen = {name for name, each in thawed.items() if steps and each.requires_grad}
        # Until the optimizers are there, any tensor may turn out to be frozen.
        frozen.keep(frozen.prints.keys() - (set() if stepped is None else self._trained(stepped)))
        before = set() if known is None else _forms(known.tensors) | set(frozen.shapes.items())
        if known is not None:
            # A cache that a module rebuilds as it needs belongs to its rank, with the attributes that describe it.
            reshaped = _forms(self._layout(stepped).tensors) - before
            self._local |= {name for name, _ in reshaped} & transient_names(self.module)
        layout = self._layout(stepped)
        stale = layout != known or not reducer.tensors.is_bound_to(self.module)
        kinds = {TRAINED} if stale else reducer.changed_kinds() if reducer.cohort.size > 1 else set()
        changed, forms = bool(kinds) or self.loaded_momentum is not None, _forms(layout.tensors)
        grown = known is not None and (
            reducer.tensors.outgrown or steps > 0 or not _forms(known.tensors) <= forms <= before
        )
        return ModelCheck(changed, grown or TRAINED in kinds, grown, self._local, frozen.prints, unfrozen, steps)

    def _agree_on_frozen(self, states: Mapping[int, ModelCheck], stepped: Collection[int] | None) -> None:
        """A tensor that differs between ranks gets a place, and so is sent, and is in a recovery file."""
        frozen, ranks = self.frozen, states.values()
        alike = {name for name, own in frozen.prints.items() if all(each.frozen.get(name) == own for each in ranks)}
        if stepped is None and (trainable := self._trained(None)) - alike:  # Else they would be sent twice.
            alike -= trainable
        frozen.keep(alike)
        for name in sorted(set().union(*(each.unfrozen for each in ranks))):
            self._average_unfrozen(frozen.tensor(name), states[self.reducer.cohort.member].steps)

    @torch.no_grad()
    def _average_unfrozen(self, tensor: Tensor | None, steps: int) -> None:
        """It was unfrozen inside a window, whose average had no place for it."""
        own = Unfrozen(tensor.detach().cpu() if tensor is not None and steps else None, steps)
        parts = [(e.values, e.steps) for e in self.reducer.cohort.exchange(own).values() if e.values is not None]
        if parts and tensor is not None:
            wide = torch.promote_types(tensor.dtype, torch.float32)
            tensor.copy_(weighted_mean([values.to(wide) for values, _ in parts], [count for _, count in parts]))

    def _trained(self, stepped: Collection[int] | None) -> set[str]:
        return {spec.name for spec in describe(self.module, stepped, self.frozen.opaque) if spec.kind == TRAINED}

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def _layout(self, stepped: Collection[int] | None) -> Layout:
        momentum = self._trainer.state.fn == "fit" and self.settings.outer.has_momentum
        return lay_out(describe(self.module, stepped, self._local | self.frozen.prints.keys()), momentum=momentum)
