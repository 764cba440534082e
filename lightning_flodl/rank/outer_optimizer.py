"""Runs an outer optimizer of the user's own, which takes the ranks' mean step in a window for its gradient.

Every rank has one, on its own device, and steps it with the same average. So its state outlives any rank.
"""

import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils._pytree import tree_map_only

from ..core.averaging.layout import Layout, trained_part
from ..core.options import OuterFactory
from .start import TrainedValues

State = dict[str, Any]


class OuterOptimizer:
    """Wraps the torch optimizer from `Averaging(outer=...)`, which steps a copy of the trained parameters.

    `values` holds that copy once `bind` has been called. It takes the average's place as the cohort's model.
    """

    values: TrainedValues

    def __init__(self, make: OuterFactory, device: torch.device) -> None:
        self._make = make
        self._device = device
        self._optimizer: Optimizer | None = None
        self._parameters: list[nn.Parameter] = []
        self._loaded: State | None = None

    def bind(self, layout: Layout) -> None:
        """Build the optimizer for this layout, if need be. Tensors that it had before keep their state."""
        trained = trained_part(layout)
        if self._optimizer is not None and self._loaded is None and self._model_layout == layout:
            return
        earlier = self.state()
        self._loaded = None
        self._model_layout: Layout = layout
        self.values = TrainedValues(layout, torch.zeros(trained.nbytes, dtype=torch.uint8, device=self._device))
        self._parameters = [nn.Parameter(view) for view in self.values.views]
        self._optimizer = self._built()
        if earlier is not None:
            self._take_over(self._optimizer, earlier)

    @torch.no_grad()
    def follow(self, averages: Sequence[Tensor]) -> None:
        """Set the parameters to the averages, with no optimizer step."""
        for parameter, average in zip(self._parameters, averages, strict=True):
            parameter.copy_(average)

    @torch.no_grad()
    def step(self, averages: Sequence[Tensor]) -> None:
        """Step with `parameter - average` as the gradient. A parameter that the optimizer lacks goes to its average."""
        assert self._optimizer is not None
        taken = {id(each) for group in self._optimizer.param_groups for each in group["params"]}
        for parameter, average in zip(self._parameters, averages, strict=True):
            if id(parameter) in taken:
                # A value that is always infinite gives NaN here, and must have no gradient.
                parameter.grad = (parameter - average.to(self._device)).nan_to_num_(0.0)
            else:
                parameter.copy_(average)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state(self) -> State | None:
        """A copy on the CPU, for a checkpoint or a joining rank."""
        if self._loaded is not None or self._optimizer is None:
            return self._loaded
        saved = tree_map_only(Tensor, lambda each: each.to("cpu", copy=True), self._optimizer.state_dict())
        return {"kind": type(self._optimizer).__name__, "tensors": self._tensors(self._optimizer), "state_dict": saved}

    def load(self, state: State | None) -> None:
        """Keep a saved state, which takes effect at the next `bind`."""
        self._loaded = state

    def _built(self) -> Optimizer:
        optimizer = self._make(list(self._parameters))
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LBFGS):
            raise TypeError(
                f"The function in Averaging(outer=...) returned a {type(optimizer).__name__}. It must return a torch "
                "optimizer that needs no closure, as `lambda parameters: torch.optim.SGD(parameters, 0.7)` does."
            )
        given = set(map(id, self._parameters))
        if any(id(each) not in given for group in optimizer.param_groups for each in group["params"]):
            raise ValueError(
                "The function in Averaging(outer=...) built an optimizer for other parameters than it was given. "
                "Use its argument, as `lambda parameters: torch.optim.SGD(parameters, 0.7)` does."
            )
        return optimizer

    def _tensors(self, optimizer: Optimizer) -> list[list[str]]:
        """The name and shape of each group's parameters."""
        specs = dict(zip(map(id, self._parameters), self.values.layout.tensors, strict=True))
        return [
            [f"{specs[id(each)].name} {list(each.shape)}" for each in group["params"]]
            for group in optimizer.param_groups
        ]

    def _take_over(self, optimizer: Optimizer, earlier: State) -> None:
        tensors = self._tensors(optimizer)
        saved = earlier["state_dict"]
        if earlier["kind"] != type(optimizer).__name__:
            warnings.warn(
                f"The checkpoint has the state of an outer {earlier['kind']}, and the script has a "
                f"{type(optimizer).__name__}, which starts afresh.",
                stacklevel=2,
            )
        elif earlier["tensors"] == tensors:
            optimizer.load_state_dict(saved)
        else:
            numbers = {name: number for number, name in enumerate(chain(*tensors))}
            kept = {name: saved["state"].get(number) for number, name in enumerate(chain(*earlier["tensors"]))}
            state = {numbers[name]: each for name, each in kept.items() if name in numbers and each is not None}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
