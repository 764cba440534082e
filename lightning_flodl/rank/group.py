"""The default `torch.distributed` group, routed through the sidecars.

It is authenticated, its size can change, and a lost rank makes a call fail in a known way instead of hanging.
"""

from __future__ import annotations

import functools
import pickle
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import torch_internals
from .cohort import Cohort
from .torch_internals import finished_work

BACKEND = "elche"
_POLL_SECONDS = 0.005
_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_installed: list[Any] = []


def portable(tensor: Tensor) -> Tensor:
    """A CPU copy that does not drag a larger storage into a pickle."""
    return tensor.detach().to("cpu", copy=True)


def op_name(op: Any) -> str:
    if op is None or isinstance(op, str):
        name = {"MEAN": "AVG"}.get((op or "sum").upper(), (op or "sum").upper())
    else:
        name = next((name for name in _FOLDS if op == getattr(dist.ReduceOp, name)), str(op))
    if name not in _FOLDS:
        raise ValueError(f"The reduction {op!r} is not supported. Choose from: {', '.join(_FOLDS)}.")
    return name


def _check_shapes(parts: Sequence[Tensor]) -> None:
    shapes = [tuple(part.shape) for part in parts]
    if len(set(shapes)) > 1:
        raise RuntimeError(
            f"This collective needs one shape on all ranks, and got {shapes}. Ranks take different numbers of "
            "steps: gather such values with torch.distributed.all_gather_object, or keep them in a torchmetrics Metric."
        )


def fold(parts: Sequence[Tensor], op: Any) -> Tensor:
    _check_shapes(parts)
    name = op_name(op)
    total = functools.reduce(_FOLDS[name], parts)
    return total / len(parts) if name == "AVG" else total


class CohortStore(dist.Store):
    """Lets `new_group` rendezvous, and carries `send` and `recv`."""

    def __init__(self, cohort: Cohort, timeout: float) -> None:
        super().__init__()
        self._link = cohort.link
        self._seconds = timeout

    def set(self, key: str, value: Any) -> None:
        self._link.store("set", key, value.encode() if isinstance(value, str) else bytes(value))

    def add(self, key: str, value: int) -> int:
        return int(self._link.store("add", key, b"%d" % value) or b"0")

    def get(self, key: str, op: str = "get") -> bytes:
        deadline = time.monotonic() + self._seconds
        while (value := self._link.store(op, key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Waited {self._seconds:g} s for another rank to provide {key!r}.")
            time.sleep(_POLL_SECONDS)
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._link.store("get", key) is not None for key in keys)


class CohortGroup(dist.ProcessGroup):
    def __init__(self, cohort: Cohort, store: CohortStore) -> None:
        super().__init__(cohort.rank, cohort.size)  # type: ignore[call-arg,arg-type]
        self._cohort = cohort
        self._store = store
        self._letters: dict[tuple[int, int, int], int] = {}

    def rank(self) -> int:
        return self._cohort.rank

    def size(self) -> int:
        return self._cohort.size

    def getBackendName(self) -> str:
        return BACKEND

    @property
    def group_name(self) -> str:  # type: ignore[override]
        return BACKEND

    def _collect(self, name: str, tensors: Sequence[Tensor], needs: int = -1) -> list[list[Tensor]]:
        return self._cohort.collect(name, [portable(tensor) for tensor in tensors], needs=needs)

    @staticmethod
    def _fill(targets: Sequence[Tensor], values: Sequence[Tensor]) -> dist.Work:
        for target, value in zip(targets, values, strict=True):
            if target.numel() != value.numel():
                _check_shapes([target, value])
            target.data.copy_(value.reshape(target.shape))
        return finished_work(list(targets))

    def barrier(self, opts: Any = None) -> dist.Work:  # type: ignore[override]
        self._cohort.collect("barrier", None, needs=None)
        return finished_work([])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier()

    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        mine = tensors if opts.rootRank == self.rank() or self._cohort.isolated else []
        return self._fill(tensors, self._collect("broadcast", mine, opts.rootRank)[opts.rootRank])

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        parts = zip(*self._collect("all_reduce", tensors), strict=True)
        return self._fill(tensors, [fold(column, opts.reduceOp if opts else None) for column in parts])

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        total = fold([part[0] for part in self._collect("reduce", tensors)], opts.reduceOp)
        return self._fill(tensors, [total]) if opts.rootRank == self.rank() else finished_work(tensors)

    def allgather(self, outputs: Any, inputs: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        return self._fill(outputs[0], [part[0] for part in self._collect("all_gather", inputs)])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self._fill([output], [torch.cat([part[0].flatten() for part in self._collect("all_gather", [tensor])])])

    def gather(self, outputs: Any, inputs: list[Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        parts = [part[0] for part in self._collect("gather", inputs)]
        return self._fill(outputs[0], parts) if outputs and outputs[0] else finished_work([])

    def scatter(self, outputs: list[Tensor], inputs: Any, opts: Any) -> dist.Work:  # type: ignore[override]
        parts = self._collect("scatter", inputs[0] if inputs else [], opts.rootRank)[opts.rootRank]
        return self._fill(outputs, [parts[self.rank()]] if parts else outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: Any, opts: Any) -> dist.Work:  # type: ignore[override]
        mine = [part[self.rank()] for part in self._collect("reduce_scatter", inputs[0])]
        return self._fill(outputs, [fold(mine, opts.reduceOp)])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:  # type: ignore[override]
        return self.reduce_scatter([output], [tensor.flatten().chunk(self.size())], opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        return self._fill(outputs, [part[self.rank()] for part in self._collect("all_to_all", inputs)])

    def all_to_all_single(  # type: ignore[override]
        self, output: Tensor, tensor: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> dist.Work:
        outputs = output.split(output_sizes) if output_sizes else output.chunk(self.size())
        return self.alltoall(outputs, tensor.split(input_sizes) if input_sizes else tensor.chunk(self.size()))

    # The names of these three in torch 2.11.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def _letter(self, name: str, source: int, target: int, tag: int) -> str:
        if self._cohort.policy is not None:
            self._cohort.policy(name)
        route = (self._cohort.view.members[source], self._cohort.view.members[target], tag)
        self._letters[route] = self._letters.get(route, 0) + 1
        return f"letter {self._letters[route]} from member {route[0]} to {route[1]}, tag {tag}"

    def send(self, tensors: list[Tensor], target: int, tag: int) -> dist.Work:
        self._store.set(self._letter("send", self.rank(), target, tag), pickle.dumps([portable(t) for t in tensors]))
        return finished_work(tensors)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> dist.Work:
        return self._fill(
            tensors, pickle.loads(self._store.get(self._letter("recv", source, self.rank(), tag), "take"))
        )


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    cohort, shared = _installed[:2]
    if size != cohort.size:
        return torch_internals.gloo_group(store, rank, size, timeout, None)
    _installed.append(CohortGroup(cohort, shared))
    return _installed[-1]


def install(cohort: Cohort, timeout: float) -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    if not hasattr(dist.Backend, BACKEND.upper()):
        dist.Backend.register_backend(BACKEND, _create, devices=["cpu", "cuda"])
    # C++ holds no reference to the Python side of these objects.
    _installed[:] = [cohort, CohortStore(cohort, timeout)]
    dist.init_process_group(BACKEND, store=_installed[1], rank=cohort.rank, world_size=cohort.size)


def is_installed() -> bool:
    return dist.is_initialized() and dist.get_backend() == BACKEND


def uninstall() -> None:
    if is_installed():
        dist.destroy_process_group()
    _installed.clear()
