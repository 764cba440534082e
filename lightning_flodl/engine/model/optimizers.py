"""Refuses optimizers that would undo the average: by a copy of the weights, or by stepping only a shard of them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...rank.cohort import CohortHandle, listening

# Lookahead goes back to its slow weights only every few steps.
_TRACED_STEPS = 40
_SAMPLE = 1024
_MOST_TRACERS = 64
_ENOUGH = 8
# A tracer is this many times the largest change in a step, and a sound step keeps this share of it.
_SIZE = 100.0
_KEPT = 0.95


@dataclass
class _History:
    """What the tracers in one parameter have shown: their `size`, where they have ended, and how many were `undone`."""

    size: float = 0.0
    ends: Tensor = field(default_factory=lambda: torch.zeros(0))
    undone: int = 0


@dataclass
class _Trace:
    """A sample of a parameter's values from before a step. The first ones, the tracers, have `offsets` added."""

    parameter: Tensor
    places: tuple[Tensor, ...]
    before: Tensor
    offsets: Tensor
    decay: float
    history: _History


def is_foreign(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith("torch.optim.")


class OptimizerCheck:
    """Tests whether an optimizer from outside `torch.optim` keeps a change that is made to its parameters.

    The average reaches an optimizer as such a change between two steps, which the next must keep. So in its first steps
    a few weights, the tracers, are moved once the gradient is known, and moved back after the step.
    """

    def __init__(self, cohort: CohortHandle) -> None:
        self._cohort = cohort
        self._generator = torch.Generator().manual_seed(0)
        self._steps: dict[int, int] = {}
        self._histories: dict[int, _History] = {}
        self._traces: list[_Trace] = []
        self._planted = False
        self._reduced = False

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Encloses one step of the optimizer."""
        self._traces = []
        self._planted = False
        self._reduced = False
        try:
            with listening(partial(self._on_collective, optimizer)):
                yield
        finally:
            undone = [self._read(trace) for trace in self._traces]
        if any(undone):
            raise RuntimeError(
                f"{type(optimizer).__name__} keeps its own copy of the weights, so its steps would undo what the other "
                "ranks have learned. Use an optimizer that steps the parameters themselves, such as torch.optim.AdamW; "
                "for float32 master weights, use it with mixed precision."
            )

    def users_code(self) -> AbstractContextManager[None]:
        return listening(None)

    @torch.no_grad()
    def gradient_is_known(self, optimizer: Optimizer) -> None:
        if self._planted or self._cohort.size == 1 or not is_foreign(optimizer):
            return
        self._planted = True
        self._steps[id(optimizer)] = self._steps.get(id(optimizer), 0) + 1
        for group in optimizer.param_groups if self._steps[id(optimizer)] <= _TRACED_STEPS else ():
            stepped = [each for each in group["params"] if each.grad is not None and each.is_floating_point()]
            decay = 2 * float(group.get("lr") or 0) * float(group.get("weight_decay") or 0)
            largest = {each.dtype: each for each in sorted(stepped, key=torch.numel) if each.numel()}
            self._traces += [self._plant(torch.atleast_1d(each.data), decay) for each in largest.values()]

    def _plant(self, parameter: Tensor, decay: float) -> _Trace:
        size = parameter.numel()
        history = self._histories.setdefault(parameter.data_ptr(), _History())
        start = int(torch.randint(2 * size, (), generator=self._generator))
        flat = torch.arange(start, start + min(size, _SAMPLE), device=parameter.device)
        places = torch.unravel_index(flat % size, parameter.shape)
        count = max(1, min(_MOST_TRACERS, size // 16))
        before = parameter[places].double()
        traced = tuple(index[:count] for index in places)
        parameter[traced] = (before[:count] + (1 - 2 * (flat[:count] % 2)) * history.size).to(parameter.dtype)
        return _Trace(parameter, places, before, parameter[traced].double() - before[:count], decay, history)

    @torch.no_grad()
    def _read(self, trace: _Trace) -> bool:
        """Take the tracers out again, and say whether the optimizer has now undone enough of them."""
        parameter = trace.parameter
        offsets = trace.offsets
        history = trace.history
        count = len(trace.offsets)
        changes = (parameter[trace.places].double() - trace.before).nan_to_num(0, 0, 0)
        if not offsets.all():
            history.size = _SIZE * float(changes.abs().max())
        own = changes[:count]
        before = trace.before[:count]
        noise = float(changes[count:].abs().max()) if len(changes) > count else 0.0
        noise = max(noise, history.size / _SIZE)
        kept = float((own / offsets).nanmedian())
        # A copy takes back the same share of every tracer. A bound stops them all at one value.
        stopped = torch.isin(before + own, history.ends.to(own)) & (own != 0)
        alike = ((own - kept * offsets).abs() <= 2 * noise) & ~stopped
        if offsets.all() and noise > (1 - _KEPT) * history.size / 2:
            history.size = 0.0  # Steps have grown: the next one is measured without tracers.
        elif offsets.all() and kept < _KEPT - trace.decay and float(alike.double().mean()) >= 0.9:
            history.undone += max(count, 2)
        history.ends = torch.cat([history.ends.to(own), before + own])
        steps = torch.where((own - offsets).abs() < offsets.abs() / 2, own - offsets, torch.where(offsets == 0, own, 0))
        traced = tuple(index[:count] for index in trace.places)
        parameter[traced] = torch.where(parameter[traced].isfinite(), (before + steps).to(parameter), parameter[traced])
        return history.undone >= _ENOUGH

    def _on_collective(self, optimizer: Optimizer, name: str) -> None:
        """Refuse a collective call in an optimizer's step, unless that step has begun with a reduction.

        An optimizer that sums the gradients itself is sound, wherever the phase allows its calls.
        """
        self._reduced |= "reduce" in name
        if not self._reduced:
            raise RuntimeError(
                f"{type(optimizer).__name__} calls {name} in its step, as one does that shards its state over the "
                "ranks. That needs DDP's summed gradient, and here each rank has its own. Use the plain optimizer."
            )
