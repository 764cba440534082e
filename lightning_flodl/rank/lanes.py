"""Moves large tensors other than the model's average between the ranks.

Each kind of tensor has a numbered channel, called a lane, with a reducer of its own.
"""

import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..core.averaging.layout import CARRIED, lay_out
from ..core.options import Settings
from . import unpickling
from .cohort import CohortHandle, Record
from .reducer import Reducer
from .tensors import Tensors, describe

# The model has lane 0. Optimizer number n has the lane OPTIMIZERS + n.
UNFROZEN = 1
CALLBACKS = 2
MOVING_AVERAGES = 3
OPTIMIZERS = 4
# A smaller tensor is pickled with the rest of a state.
_LEAST_VALUES = 2**12


class Outline(Record):
    """Describes a state that the member `source` shares, with all of it but its large tensors, which follow on a lane.

    Those `tensors` are known by their places among the state's leaves. The ones that are `weights` may be rounded on
    the wire.
    """

    source: int
    pickled: bytes
    tensors: dict[int, tuple[torch.dtype, torch.Size]]
    weights: set[int]


def _is_large(leaf: object) -> bool:
    is_plain = type(leaf) is Tensor and leaf.layout == torch.strided and not (leaf.is_quantized or leaf.is_meta)
    return is_plain and isinstance(leaf, Tensor) and leaf.numel() >= _LEAST_VALUES


def _is_copy_of_weights(tensor: Tensor, shapes: Collection[tuple[int, ...]]) -> bool:
    """Whether a tensor looks like a copy of a weight matrix, and so may be rounded.

    One whose values keep a sign does not: it may be a variance, which must not be rounded past zero.
    """
    if tensor.ndim < 2 or tuple(tensor.shape) not in shapes or not tensor.is_floating_point() or tensor.itemsize < 2:
        return False
    low, high = tensor.aminmax()
    return bool(-torch.inf < low < 0 < high < torch.inf)


class Lanes:
    """Averages or broadcasts tensors beside the model, such as a callback's state, with one reducer for each lane.

    `make` builds the reducer for a lane. Every call is a meeting of all ranks.
    """

    def __init__(self, cohort: CohortHandle, settings: Settings, make: Callable[[int], Reducer]) -> None:
        self._cohort = cohort
        self._settings = settings
        self._make = make
        self._reducers: dict[int, Reducer] = {}

    def average(self, lane: int, tensors: Sequence[Tensor], mass: float) -> None:
        """Set the tensors to their weighted mean. A rank with a NaN is left out, and keeps its own."""
        floating = [each.detach() for each in tensors if each.is_floating_point() or each.is_complex()]
        if not floating:
            return
        # An infinite value, as in a mask, has no mean. So zero is sent in its place, and each rank keeps its own.
        are_finite = torch.stack([each.sum().isfinite().to(floating[0].device) for each in floating]).tolist()
        sent = [
            each if finite else each.masked_fill(each.isinf(), 0)
            for each, finite in zip(floating, are_finite, strict=True)
        ]
        self._pool(lane, sent, range(len(sent)), mass)
        for own, mean in zip(floating, sent, strict=True):
            if own is not mean:
                own.copy_(torch.where(own.isinf(), own, mean))

    def share(self, lane: int, make: Callable[[], object], shapes: Collection[tuple[int, ...]]) -> Any:
        """Give every rank the state that rank 0 makes, or the next rank if that one dies.

        `make` must return a copy, on the CPU. Copies of the model's weights, which have these `shapes`, travel as the
        model does. So that all ranks have the same bits, rank 0 gets the result too.
        """
        leaves: list[Any] = []

        def outline() -> Outline:
            leaves[:], form = tree_flatten(make())
            large = {at: leaf for at, leaf in enumerate(leaves) if _is_large(leaf)}
            rest = tree_unflatten([None if at in large else leaf for at, leaf in enumerate(leaves)], form)
            is_rounded = self._settings.averaging.wire_dtype != "float32"
            weights = {at for at, leaf in large.items() if is_rounded and _is_copy_of_weights(leaf, shapes)}
            forms = {at: (leaf.dtype, leaf.shape) for at, leaf in large.items()}
            return Outline(self._cohort.member, pickle.dumps(rest), forms, weights)

        while True:  # This repeats only if the source is lost, so it ends.
            found = self._cohort.share("a state of callbacks or moving averages", outline)
            is_source = found.source == self._cohort.member
            tensors = {
                at: leaves[at] if is_source else torch.zeros(shape, dtype=dtype, device="cpu")
                for at, (dtype, shape) in found.tensors.items()
            }
            if not tensors or self._send_from(lane, tensors, found.weights, is_source=is_source):
                others, form = tree_flatten(unpickling.loads(found.pickled))
                return tree_unflatten([tensors.get(at, leaf) for at, leaf in enumerate(others)], form)

    def release(self, lane: int) -> None:
        if (reducer := self._reducers.pop(lane, None)) is not None:
            reducer.leave_lane()

    def close(self) -> None:
        for reducer in self._reducers.values():
            reducer.close()
        self._reducers = {}

    def _send_from(self, lane: int, tensors: dict[int, Tensor], weights: Collection[int], *, is_source: bool) -> bool:
        """Give all ranks the source's tensors. Says whether the source was still there.

        The `weights` have changed much since they were last sent. So under int4 a second round sends what the first has
        lost by rounding.
        """
        rounded = [number for number, at in enumerate(tensors) if at in weights]
        rounds = 2 if rounded and self._settings.averaging.wire_dtype == "int4" else 1
        return all(self._pool(lane, list(tensors.values()), rounded, float(is_source)) for _ in range(rounds))

    def _pool(self, lane: int, tensors: Sequence[Tensor], averaged: Collection[int], mass: float) -> bool:
        """The tensors that are not `averaged` come from the first rank with a mass. Says whether there was one."""
        if lane not in self._reducers:
            self._reducers[lane] = self._make(lane)
        reducer = self._reducers[lane]
        holder = nn.Module()
        for number, tensor in enumerate(tensors):
            holder.register_buffer(str(number), tensor.detach())
        specs = [
            replace(each, kind=CARRIED) if at in averaged else each for at, each in enumerate(describe(holder, ()))
        ]
        has_result = reducer.pool(Tensors(holder, lay_out(specs, momentum=False), reducer.device), mass)
        if self._settings.nccl:  # Its copies are on the device, and nothing is rounded that needs the last average.
            self.release(lane)
        return has_result
