"""Keeps one model on all ranks when something other than a step changes it: a hook, a lazy module, a new rank."""

from collections.abc import Collection

from torch import Tensor, nn

from ..core.averaging.layout import Layout, TensorSpec, lay_out
from .cohort import Record
from .reducer import Reducer
from .tensors import Tensors, describe, transient_names


class ModelCheck(Record):
    """`local` names the tensors that stay with their ranks."""

    changed: bool
    grown: bool
    local: set[str]


class ModelLayout(Record):
    layout: Layout


def _forms(specs: Collection[TensorSpec]) -> set[tuple[str, tuple[int, ...]]]:
    return {(spec.name, spec.shape) for spec in specs}


class OneModel:
    def __init__(self, module: nn.Module, reducer: Reducer, *, momentum: bool) -> None:
        self.module = module
        self.reducer = reducer
        self.loaded_momentum: Tensor | None = None
        self._has_momentum = momentum
        self._local: set[str] = set()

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
        changed = layout != known or self.loaded_momentum is not None or (cohort.size > 1 and reducer.differs())
        grown = known is not None and (reducer.tensors.outgrown or _forms(layout.tensors) != _forms(known.tensors))
        states = cohort.exchange(ModelCheck(changed, grown, self._local))
        if not any(each.changed or each.grown for each in states.values()):
            return
        self._local = set().union(*(each.local for each in states.values()))
        layouts = cohort.exchange(ModelLayout(self._layout(stepped)))
        able = [member for member in layouts if member not in cohort.fresh]
        source = next((member for member in able if states[member].grown), able[0])
        momentum = self.loaded_momentum
        if momentum is None and known is not None and known.regions == layouts[source].layout.regions:
            momentum = reducer.momentum()
        reducer.seed(Tensors(self.module, layouts[source].layout, reducer.device), source, momentum)
        self.loaded_momentum, cohort.fresh = None, ()

    def _layout(self, stepped: Collection[int] | None) -> Layout:
        return lay_out(describe(self.module, stepped, self._local), momentum=self._has_momentum)
