"""Keeps the module the same on all ranks, also when a hook, a lazy module or a new rank changes it."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.averaging.layout import CARRIED, TRAINED, Layout, TensorSpec, lay_out
from ...core.options import OuterFactory, Settings
from ...core.training.phase import Caller
from ...rank import lanes
from ...rank.cohort import CohortHandle, Record
from ...rank.frozen import Frozen, candidates, is_opaque
from ...rank.group_reducer import GroupReducer
from ...rank.peer_group import PeerGroup
from ...rank.reducer import Reducer
from ...rank.shared_reducer import SharedReducer
from ...rank.tensors import Tensors, describe, transient_names, walk
from ..checkpoint.types import MOMENTUM, OUTER_OPTIMIZER, StateDict
from .optimizers import OptimizerCheck
from .starts import Starts
from .trained import Trained

# The shapes that this script's earlier fits have trained. A tensor of such a shape never counts as frozen, because
# another run of the script may end those fits with other values.
_TRAINED_SHAPES: set[tuple[int, ...]] = set()


class ModelCheck(Record):
    """What one rank tells the others about how its model differs from the last average.

    `local` names the tensors that stay with their ranks. Unless `retrained`, the trained ones are the average's.

    `frozen` has the fingerprints of the frozen tensors. Those that are `unfrozen` have taken `steps` since they thawed,
    outside the average.
    """

    changed: bool
    retrained: bool
    grown: bool
    local: set[str]
    frozen: dict[str, str]
    unfrozen: set[str]
    steps: int


def _forms(specs: Collection[TensorSpec]) -> set[tuple[str, tuple[int, ...]]]:
    return {(spec.name, spec.shape) for spec in specs}


def _states_of(modules: list[nn.Module]) -> list[dict[str, Tensor]]:
    return [{name: each.to("cpu", copy=True) for name, each in module.state_dict().items()} for module in modules]


class CohortModel:
    """Owns what averages the module during one job, and makes the ranks' models alike when they differ.

    That is the model's `reducer`, the `lanes` for other tensors, the watch on `frozen` tensors, and the windows'
    `starts`.
    """

    def __init__(
        self, trained: Trained, cohort: CohortHandle, settings: Settings, outer: OuterFactory | None, far_address: str
    ) -> None:
        device = trained.device
        timeouts = (max(20.0, 1.5 * settings.resilience.heartbeat_timeout), settings.stall_timeout)
        group = PeerGroup(cohort, device, far_address, timeouts) if settings.nccl else None

        def reducer_for(lane: int) -> Reducer:
            if group is not None:
                return GroupReducer(cohort, device, group, lane)
            return SharedReducer(cohort, device, lane, in_place=lane > 0 or not settings.asynchronous)

        self.reducer = reducer_for(0)
        self.lanes = lanes.Lanes(cohort, settings, reducer_for)
        self.settings = settings
        self.optimizers = trained.optimizers
        self._learns = trained.learns
        self.module = trained.module
        self.loaded_momentum: Tensor | None = None
        self.frozen = Frozen(self.module, ())
        self._local: set[str] = set()
        self.starts = Starts(trained, self.reducer, settings, outer)
        self.steps = 0  # How many steps this rank has taken on it.
        self.seeds = 0  # How often one rank's model has been made the average.
        self.optimizer_check = OptimizerCheck(cohort)
        self.is_remote = bool(far_address)

    def outer_state(self) -> dict[str, object]:
        """The state of the outer rule or optimizer, as entries for a checkpoint."""
        momentum = self.reducer.momentum() if self.loaded_momentum is None else self.loaded_momentum
        entries = {MOMENTUM: momentum, OUTER_OPTIMIZER: self.starts.outer_state()}
        return {key: state for key, state in entries.items() if state is not None}

    def load_outer_state(self, entries: StateDict) -> None:
        self.loaded_momentum = entries.get(MOMENTUM)
        self.starts.load_outer_state(entries.get(OUTER_OPTIMIZER))

    def find_frozen(self, loaded: Collection[str]) -> dict[str, str]:
        """Choose the tensors that may count as frozen, and begin to watch them.

        Only a tensor that the script would build again can be frozen, so in a fit none that a checkpoint has `loaded`.
        Returns the hashes of the quantized tensors, which all ranks must have alike, since they cannot be sent.
        """
        fits = self._learns
        tensors = {name: tensor for name, tensor, *_ in walk(self.module)}
        moved = {name for name, each in tensors.items() if fits and (name in loaded or each.shape in _TRAINED_SHAPES)}
        self.frozen = Frozen(self.module, candidates(self.module) - {n for n in moved if not is_opaque(tensors[n])})
        return {f"the quantized tensor {name}": f"hash {self.frozen.prints[name]}" for name in self.frozen.opaque}

    def shared_tensors(self) -> list[Tensor]:
        """The tensors in which `unify` makes ranks alike."""
        return [tensor for name, tensor, *_ in walk(self.module) if name not in self._local]

    @property
    def outgrown(self) -> bool:
        return self.reducer.tensors.outgrown or bool(self.frozen.thawed)

    def snapshot(self, steps: int) -> None:
        self.starts.call_off()
        self.frozen.after_window(steps)
        self.reducer.snapshot()

    def is_outgrown_after(self, steps: int) -> bool:
        """Whether the model needs a new layout at a segment's end.

        All ranks must hold the same bits there, so every value of the frozen tensors is checked.
        """
        self.frozen.check()
        self.frozen.steps = self.frozen.steps or (steps if self.frozen.thawed else 0)
        return self.outgrown

    def close(self) -> None:
        if self.reducer.seeded and self._learns:
            _TRAINED_SHAPES.update(spec.shape for spec in self.reducer.layout.tensors if spec.kind == TRAINED)
        self.lanes.close()
        self.reducer.close()
        self.frozen.keep(())

    def unify(self, stepped: Collection[int] | None) -> None:
        """If any rank's model is no longer the average, give all of them one rank's model.

        That is rank 0's, or that of the first rank on which tensors have appeared or thawed in a window.
        """
        reducer = self.reducer
        cohort = self.reducer.cohort
        known = reducer.layout if reducer.seeded else None
        states = cohort.exchange("the checks of the model", own := self._check(known, stepped))
        self._agree_on_frozen(states, stepped)
        if not any(each.changed or each.grown or each.frozen != own.frozen for each in states.values()):
            return
        self._local = set().union(*(each.local for each in states.values()))
        layouts = cohort.exchange("the model's layouts", self._layout(stepped))
        able = [member for member in layouts if member not in cohort.fresh] or list(layouts)
        source = next((member for member in able if states[member].grown), able[0])
        momentum = self.loaded_momentum
        if momentum is None and known is not None and known.regions == layouts[source].regions:
            momentum = reducer.momentum()
        tensors = Tensors(self.module, layouts[source], reducer.device)
        reducer.seed(tensors, source, momentum, keeps_start=not any(each.retrained for each in states.values()))
        self.loaded_momentum = None
        self.seeds += 1

    def unify_trained(self) -> None:
        self.unify({id(parameter) for group in self._groups() for parameter in group["params"]})

    def share(self, lane: int, make: Callable[[], object]) -> Any:
        """Give every rank the state that rank 0 makes, which may hold copies of the model."""
        shapes = {spec.shape for spec in self.reducer.layout.tensors if spec.kind in (TRAINED, CARRIED)}
        return self.lanes.share(lane, make, shapes)

    def share_moving_averages(self, modules: list[nn.Module]) -> None:
        """Give every rank rank 0's state of these moving averages of the model, which all have from the fit's start."""
        if modules and not self.settings.sync and self.reducer.cohort.size > 1:
            states = self.share(lanes.MOVING_AVERAGES, partial(_states_of, modules))
            for module, state in zip(modules, states, strict=True):
                module.load_state_dict(state)

    def is_in_lockstep(self) -> bool:
        """Whether there are other ranks, and all of them take the running step."""
        cohort = self.reducer.cohort
        return cohort.meets("an optimizer's step", Caller.STOCK) and cohort.size > 1

    def average_step_of(self, optimizer: Optimizer, mass: int) -> None:
        """Average the parameters that this optimizer has just stepped, in the middle of a step that all ranks take."""
        if self.is_in_lockstep():
            stepped = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
            number = next((at for at, each in enumerate(self.optimizers()) if each is optimizer), 0)
            self.lanes.average(lanes.OPTIMIZERS + number, stepped, mass)

    def forget_optimizer_state(self) -> None:
        for optimizer in self.optimizers():
            optimizer.state.clear()
            optimizer.zero_grad()

    def _check(self, known: Layout | None, stepped: Collection[int] | None) -> ModelCheck:
        reducer = self.reducer
        frozen = self.frozen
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
        changed = bool(kinds) or self.loaded_momentum is not None
        forms = _forms(layout.tensors)
        grown = known is not None and (
            reducer.tensors.outgrown or steps > 0 or not _forms(known.tensors) <= forms <= before
        )
        return ModelCheck(changed, grown or TRAINED in kinds, grown, self._local, frozen.prints, unfrozen, steps)

    def _agree_on_frozen(self, states: Mapping[int, ModelCheck], stepped: Collection[int] | None) -> None:
        """Keep as frozen only the tensors that are alike on all ranks.

        One that differs gets a place in the layout, and so is sent, and is in a recovery file.
        """
        frozen = self.frozen
        ranks = states.values()
        alike = {name for name, own in frozen.prints.items() if all(each.frozen.get(name) == own for each in ranks)}
        if stepped is None and (trainable := self._trained(None)) - alike:  # Else they would be sent twice.
            alike -= trainable
        frozen.keep(alike)
        # What was unfrozen inside a window has had no place in its average.
        names = sorted(set().union(*(each.unfrozen for each in ranks)))
        if unfrozen := [tensor for name in names if (tensor := frozen.tensor(name)) is not None]:
            self.lanes.average(lanes.UNFROZEN, unfrozen, states[self.reducer.cohort.member].steps)
            self.lanes.release(lanes.UNFROZEN)

    def _trained(self, stepped: Collection[int] | None) -> set[str]:
        return {spec.name for spec in describe(self.module, stepped, self.frozen.opaque) if spec.kind == TRAINED}

    def _groups(self) -> list[StateDict]:
        return [group for optimizer in self.optimizers() for group in optimizer.param_groups]

    def _layout(self, stepped: Collection[int] | None) -> Layout:
        momentum = self._learns and self.settings.outer.has_momentum
        return lay_out(describe(self.module, stepped, self._local | self.frozen.prints.keys()), momentum=momentum)
