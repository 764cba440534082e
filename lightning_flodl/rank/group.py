"""The default `torch.distributed` group, routed through the sidecars.

It is authenticated, its size can change, and a lost rank makes a call fail in a known way instead of hanging.
"""
# torch's stubs overload each collective, and it calls only the forms that are written here.
# mypy: disable-error-code="override,assignment"

import functools
import pickle
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.training.phase import Caller
from . import torch_internals
from .cohort import EVERY_RANK, Cohort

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
Op = dist.ReduceOp | dist.ReduceOp.RedOpType | str | None
_installed: list[dist.Store | dist.ProcessGroup] = []


class Options(Protocol):
    rootRank: int
    reduceOp: dist.ReduceOp


def portable(tensor: Tensor) -> Tensor:
    """A CPU copy that does not drag a larger storage into a pickle."""
    return tensor.detach().to("cpu", copy=True)


def op_name(op: Op) -> str:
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


def fold(parts: Sequence[Tensor], op: Op) -> Tensor:
    _check_shapes(parts)
    name = op_name(op)
    total = functools.reduce(_FOLDS[name], parts)
    return total / len(parts) if name == "AVG" else total


class CohortStore(dist.Store):
    """Lets `new_group` rendezvous, and carries `send` and `recv`."""

    def __init__(self, cohort: Cohort, timeout: float) -> None:
        super().__init__()
        self.cohort, self._link = cohort, cohort.link
        self._seconds = timeout

    def set(self, key: str, value: str | bytes) -> None:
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
        super().__init__(cohort.rank, cohort.size)  # type: ignore[call-arg]
        self._cohort = cohort
        self._store = store
        self._counts: dict[tuple[int, int, int], int] = {}

    def rank(self) -> int:
        return self._cohort.rank

    def size(self) -> int:
        return self._cohort.size

    def getBackendName(self) -> str:
        return BACKEND

    @property
    def group_name(self) -> str:
        return BACKEND

    def _collect(self, name: str, tensors: Sequence[Tensor], needs: int = EVERY_RANK) -> list[list[Tensor]]:
        return self._cohort.collect(name, [portable(tensor) for tensor in tensors], needs=needs)

    @staticmethod
    def _fill(targets: Sequence[Tensor], values: Sequence[Tensor]) -> dist.Work:
        for target, value in zip(targets, values, strict=True):
            if target.numel() != value.numel():
                _check_shapes([target, value])
            target.data.copy_(value.reshape(target.shape))
        return torch_internals.finished_work(list(targets))

    def barrier(self, opts: Options | None = None) -> dist.Work:
        self._cohort.collect("barrier", None, needs=None)
        return torch_internals.finished_work([])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self.barrier()

    def broadcast(self, tensors: list[Tensor], opts: Options) -> dist.Work:
        mine = tensors if opts.rootRank == self.rank() or self._cohort.alone else []
        return self._fill(tensors, self._collect("broadcast", mine, opts.rootRank)[opts.rootRank])

    def allreduce(self, tensors: list[Tensor], opts: Options | None = None) -> dist.Work:
        parts = zip(*self._collect("all_reduce", tensors), strict=True)
        return self._fill(tensors, [fold(column, opts.reduceOp if opts else None) for column in parts])

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Options) -> dist.Work:
        total = fold([part[0] for part in self._collect("reduce", tensors)], opts.reduceOp)
        return self._fill(tensors, [total]) if opts.rootRank == self.rank() else torch_internals.finished_work(tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options | None = None) -> dist.Work:
        return self._fill(outputs[0], [part[0] for part in self._collect("all_gather", inputs)])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options | None = None) -> dist.Work:
        return self._fill([output], [torch.cat([part[0].flatten() for part in self._collect("all_gather", [tensor])])])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> dist.Work:
        parts = [part[0] for part in self._collect("gather", inputs)]
        return self._fill(outputs[0], parts) if outputs and outputs[0] else torch_internals.finished_work([])

    def scatter(self, outputs: list[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Options) -> dist.Work:
        parts = self._collect("scatter", inputs[0] if inputs else [], opts.rootRank)[opts.rootRank]
        return self._fill(outputs, [parts[self.rank()]] if parts else outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Options) -> dist.Work:
        mine = [part[self.rank()] for part in self._collect("reduce_scatter", inputs[0])]
        return self._fill(outputs, [fold(mine, opts.reduceOp)])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Options) -> dist.Work:
        return self.reduce_scatter([output], [tensor.flatten().chunk(self.size())], opts)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Options | None = None) -> dist.Work:
        return self._fill(outputs, [part[self.rank()] for part in self._collect("all_to_all", inputs)])

    def all_to_all_single(self, output: Tensor, tensor: Tensor, *splits: list[int]) -> dist.Work:
        output_sizes, input_sizes = splits[:2]
        outputs = output.split(output_sizes) if output_sizes else output.chunk(self.size())
        return self.alltoall(outputs, tensor.split(input_sizes) if input_sizes else tensor.chunk(self.size()))

    # The names of these three in torch 2.11.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def _message_key(self, name: str, source: int, target: int, tag: int) -> str:
        self._cohort.meets(name, Caller.USER)
        route = (self._cohort.view.members[source], self._cohort.view.members[target], tag)
        self._counts[route] = self._counts.get(route, 0) + 1
        return f"message {self._counts[route]} from member {route[0]} to {route[1]}, tag {tag}"

    def send(self, tensors: list[Tensor], target: int, tag: int) -> dist.Work:
        key = self._message_key("send", self.rank(), target, tag)
        self._store.set(key, pickle.dumps([portable(tensor) for tensor in tensors]))
        return torch_internals.finished_work(tensors)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> dist.Work:
        key = self._message_key("recv", source, self.rank(), tag)
        return self._fill(tensors, pickle.loads(self._store.get(key, "take")))


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    shared = cast(CohortStore, _installed[0])
    if size != shared.cohort.size:
        return torch_internals.gloo_group(store, rank, size, timeout, None)
    _installed.append(group := CohortGroup(shared.cohort, shared))
    return group


def install(cohort: Cohort, timeout: float) -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    if not hasattr(dist.Backend, BACKEND.upper()):
        dist.Backend.register_backend(BACKEND, _create, devices=["cpu", "cuda"])
    # C++ holds no reference to the Python side of these objects.
    _installed[:] = [store := CohortStore(cohort, timeout)]
    dist.init_process_group(BACKEND, store=store, rank=cohort.rank, world_size=cohort.size)


def uninstall() -> None:
    if dist.is_initialized() and dist.get_backend() == BACKEND:
        dist.destroy_process_group()
    _installed.clear()
