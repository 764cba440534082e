"""Implements the strategy's collectives, such as `barrier`, `broadcast` and `reduce`.

The calls that Lightning itself makes go on without a lost rank, and never wait in a window.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ...core.training.phase import Caller
from ...rank import group
from ...rank.cohort import EVERY_RANK, CohortHandle
from ..lightning.callers import CALLER, calling_as

_T = TypeVar("_T")
_NO_STEP_VALUE = (
    'self.log(sync_dist=True, reduce_fx="{}") has no value on a step, because ranks take different numbers of steps. '
    "Log it with on_step=False and on_epoch=True, or leave sync_dist out to log this rank's own value. The modes "
    "cpu_sync and nccl_sync synchronize every step."
)


class Collectives:
    """Carries out the strategy's collective calls over the cohort, by rules that depend on who makes the call.

    In a logged mean this rank's value counts by `weight`. While `strict` is set, a metric needs every rank.

    Where the ranks step on slices, a logged mean also counts by `slice_size`, and an average of parameters by `mass`.
    """

    def __init__(self, cohort: CohortHandle) -> None:
        self.weight = 1
        self.strict = False
        self.slice_size: Callable[[], int] = lambda: 1
        self.mass: Callable[[], int] = lambda: 1
        self.cohort = cohort
        self._log_dir: str | None = None

    def barrier(self) -> None:
        self.cohort.collect("barrier", None, CALLER.get(), None)

    def decide(self, decision: bool, *, unanimous: bool) -> bool:
        votes = self.cohort.collect("a vote", bool(decision), CALLER.get(), None)
        return all(votes) if unanimous else any(votes)

    def broadcast(self, value: _T, source: int) -> _T:
        cohort = self.cohort

        def from_first_living() -> _T:
            return cohort.collect("broadcast", value, Caller.STOCK, None)[0]

        def from_source() -> _T:
            if cohort.alone:
                return value
            own = value if cohort.rank == source else None
            return cast(_T, cohort.collect("broadcast", own, Caller.USER, source)[source])

        if CALLER.get() is Caller.STOCK:  # Every rank has a good value.
            return cohort.remember(f"Lightning's broadcast in {cohort.running_hook()}", value, from_first_living)
        return cohort.broadcast("strategy.broadcast", source, from_source)

    def log_dir(self, ask: Callable[[], str | None]) -> str | None:
        """The Trainer's `log_dir`. It is kept, because once training has begun, any rank may ask for it at any time."""
        if self._log_dir is None or self.cohort.remembering or self.cohort.joining:
            with calling_as(Caller.STOCK):
                self._log_dir = ask()
        return self._log_dir

    def reduce(self, tensor: Tensor, op: group.Op) -> Tensor:
        if (caller := CALLER.get()) is Caller.LOG:
            return self._reduce_logged(tensor, op).to(tensor.device)
        needs = None if caller is Caller.STOCK else EVERY_RANK
        total = group.fold(self.cohort.collect("all_reduce", group.portable(tensor), caller, needs), op)
        return tensor.detach().copy_(total) if tensor.requires_grad else tensor.copy_(total)

    def reduce_in(self, ranks: dist.ProcessGroup, tensor: Tensor, op: group.Op) -> Tensor:
        """Reduce in a group from `new_group`, which may be gloo's and have no mean."""
        name = group.op_name(op)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, "SUM" if name == "AVG" else name), ranks)
        if name == "AVG":
            tensor.data.copy_(tensor / dist.get_world_size(ranks))
        return tensor

    def pool(self, name: str, caller: Caller, value: _T) -> list[_T]:
        return self.cohort.collect(name, value, caller, EVERY_RANK if self.strict else None)

    def _reduce_logged(self, tensor: Tensor, op: group.Op) -> Tensor:
        cohort = self.cohort
        name = group.op_name(op)
        if not cohort.meets("self.log", Caller.LOG):
            # One rank's value is a fair sample of a mean, and of nothing else.
            if name != "AVG" and cohort.size > 1 and not cohort.alone:
                raise ValueError(_NO_STEP_VALUE.format(name.lower()))
            return tensor
        if name != "AVG":
            cohort.meets("self.log", Caller.METRIC)  # An evaluation that does this must stay on DDP's shards.
        local = group.portable(tensor)
        values, weights = zip(*self.pool("self.log", Caller.LOG, (local, self.weight * self.slice_size())), strict=True)
        if name != "AVG":
            return group.fold(values, op)
        if all(value.equal(local) for value in values):
            return local
        return group.fold(list(map(torch.mul, values, weights)), "sum") / int(sum(weights))
