"""The strategy's collectives. Lightning's own go on without a lost rank, and never wait in a window."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..rank import group
from ..rank.cohort import Cohort
from .internals import flavor, metrics

if TYPE_CHECKING:
    from .run import Run

_T = TypeVar("_T")
_LOCAL_STEP_VALUE = (
    "self.log(sync_dist=True) logs this rank's own value on a step, because ranks take different numbers of steps. "
    "Epoch values are still the cohort's. The modes cpu_sync and nccl_sync synchronize every step."
)


class Collectives:
    """`origin` is the module and function that called the strategy."""

    def __init__(self, cohort: Cohort, run: Run | None) -> None:
        self._cohort = cohort
        self._run = run

    def _alone(self, origin: tuple[str, str]) -> bool:
        return self._run is not None and self._run.out_of_step and flavor.is_lightning(origin[0])

    def _living(self, name: str, value: _T, origin: tuple[str, str]) -> list[_T]:
        if not flavor.is_lightning(origin[0]):
            return self._cohort.collect(name, value, needs=None)
        if self._alone(origin):
            return [value]
        self._note_lockstep()
        return list(self._cohort.exchange(f"{name} (in Lightning's {origin[1]})", value).values())

    def _note_lockstep(self) -> None:
        if self._run is not None and self._run.in_window and self._cohort.policy is not None:
            self._cohort.policy("a collective")

    def barrier(self, origin: tuple[str, str]) -> None:
        self._living("barrier", None, origin)

    def decide(self, decision: bool, origin: tuple[str, str], *, unanimous: bool) -> bool:
        votes = self._living("a vote", bool(decision), origin)
        return all(votes) if unanimous else any(votes)

    def broadcast(self, value: _T, source: int, origin: tuple[str, str]) -> _T:
        cohort, key = self._cohort, ".".join(origin)
        if not flavor.is_lightning(origin[0]):
            mine: Any = value if cohort.rank == source or cohort.isolated else None
            return cohort.remember(key, value, lambda: cohort.collect("broadcast", mine, needs=source)[source])
        if origin[1] == "log_dir" and self._run is not None and not cohort.remembering:
            # Once it is known, any rank may ask for it at any time.
            return cohort.remembered.get(key, [value])[-1]
        if self._alone(origin):
            return value
        self._note_lockstep()
        return cohort.remember(
            key, value, lambda: cohort.share(f"a broadcast (in Lightning's {origin[1]})", lambda: value)
        )

    def reduce(self, tensor: Tensor, op: Any, origin: tuple[str, str]) -> Tensor:
        run, cohort, local = self._run, self._cohort, group.portable(tensor)
        if not flavor.is_lightning(origin[0]):
            total = group.fold(cohort.collect("all_reduce", local), op)
        elif not metrics.is_result(origin[0]):
            total = group.fold(self._living("a reduction", local, origin), op)
        elif run is not None and run.out_of_step:
            run.warn_once(_LOCAL_STEP_VALUE)
            return tensor
        else:
            return self._reduce_logged(local, op, run).to(tensor.device)
        return tensor.detach().copy_(total) if tensor.requires_grad else tensor.copy_(total)

    def _reduce_logged(self, local: Tensor, op: Any, run: Run | None) -> Tensor:
        """A mean that a hook computed over its rank's share counts by the size of that share."""
        shared = run is not None and run.evaluation.shared
        weight = run.evaluation.batches if run is not None and shared else 1
        parts = self.of_living("self.log", (local, weight))
        if group.op_name(op) != "AVG":
            return group.fold([value for value, _ in parts], op)
        if all(value.equal(local) for value, _ in parts):
            return local
        return group.fold([value * weight for value, weight in parts], "sum") / sum(weight for _, weight in parts)

    def average(self, parameters: list[Tensor]) -> None:
        stepped = [parameter.detach() for parameter in parameters if parameter.requires_grad]
        parts = self.of_living("an optimizer's step", [group.portable(each) for each in stepped])
        for parameter, values in zip(stepped, zip(*parts, strict=True), strict=True):
            parameter.copy_(torch.stack(values).mean(0))

    def of_living(self, name: str, value: _T) -> list[_T]:
        """For metrics: an evaluation that misses a rank starts again, and training metrics do without it."""
        strict = self._run is not None and self._run.evaluation.strict
        return self._cohort.collect(name, value, needs=-1 if strict else None)
