"""Keeps a rank's own `fused`, `foreach` and `capturable` options when it loads an optimizer's state.

These choose the optimizer's kernels. They suit one device, yet travel in the optimizer's saved state.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..checkpoint.types import StateDict

_FLAGS = ("fused", "foreach", "capturable")


def _flags_in(options: Mapping[str, object]) -> dict[str, object]:
    return {name: options[name] for name in _FLAGS if name in options}


def _counts_on_device(group: Mapping[str, object]) -> bool:
    """Whether torch keeps `step` beside the parameter. Otherwise it is on the CPU, where reading it costs no wait."""
    return bool(group.get("fused") or group.get("capturable"))


class KernelFlags:
    """Notes the flags that this rank's optimizers have now, to put them back after another device's state is loaded."""

    def __init__(self, optimizers: Iterable[Optimizer] = ()) -> None:
        self._optimizers = list(optimizers)
        self._by_parameter: dict[int, dict[str, object]] = {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                self._by_parameter |= dict.fromkeys(map(id, group["params"]), _flags_in(group))

    def restore(self) -> None:
        """Put the noted flags back. A group that has been added since gets the optimizer's defaults."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                noted = (self._by_parameter[id(each)] for each in group["params"] if id(each) in self._by_parameter)
                counted_on_device = _counts_on_device(group)
                group.update(next(noted, _flags_in(getattr(optimizer, "defaults", {}))))
                if _counts_on_device(group) != counted_on_device:
                    _move_step_counts(optimizer, group)


def _move_step_counts(optimizer: Optimizer, group: StateDict) -> None:
    for parameter in group["params"]:
        state = optimizer.state.get(parameter, {})
        if isinstance(state.get("step"), Tensor):
            device = parameter.device if _counts_on_device(group) else "cpu"
            state["step"] = state["step"].to(device, torch.float32)
