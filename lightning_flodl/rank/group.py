"""Implements the collectives of `torch.distributed`, each as one exchange through the agents and the coordinator.

They are authenticated, the group's size can change, and a lost rank makes a call fail in a known way.
"""
# torch's stubs overload each collective, and it calls only the forms that are written here.
# mypy: disable-error-code="override,assignment"

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.training.phase import Caller
from . import torch_internals
from .cohort import EVERY_RANK
from .mail import Mail
from .store import CohortStore
from .threads import USE_GLOO

BACKEND = "elche"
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
UNEQUAL_STEPS = (
    "Ranks take different numbers of steps: gather such values with torch.distributed.all_gather_object, or keep "
    "them in a torchmetrics Metric."
)
Op = dist.ReduceOp | dist.ReduceOp.RedOpType | str | None
Tensors = Sequence[Tensor]
# From what each rank gave, the values for one rank's outputs.
Route = Callable[[list[list[Tensor]], int], Tensors]


class Options(Protocol):
    """The fields that are read from the options which torch passes to a collective."""

    rootRank: int
    reduceOp: dist.ReduceOp


class Form(NamedTuple):
    """The shape and dtype of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"{self.shape} of {self.dtype}"


class Part(NamedTuple):
    """What one rank brings to a collective: the tensors that it has `given`, and the forms of its outputs as `room`."""

    given: list[Tensor]
    room: list[Form]


def portable(tensor: Tensor) -> Tensor:
    """A CPU copy that does not drag a larger storage into a pickle."""
    return tensor.detach().to("cpu", copy=True)


def op_name(op: Op) -> str:
    if op is None or isinstance(op, str):
        name = {"MEAN": "AVG"}.get((op or "sum").upper(), (op or "sum").upper())
    else:
        name = next((name for name in _FOLDS if op == getattr(dist.ReduceOp, name)), str(getattr(op, "op", op)))
    if name not in _FOLDS:
        raise ValueError(f"The reduction {name} is not supported. Choose from: {', '.join(_FOLDS)}.")
    return name


def fold(parts: Tensors, op: Op) -> Tensor:
    shapes = [tuple(part.shape) for part in parts]
    if len(set(shapes)) > 1:
        raise RuntimeError(f"This collective needs one shape on all ranks, and got {shapes}. {UNEQUAL_STEPS}")
    name = op_name(op)
    total = functools.reduce(_FOLDS[name], parts)
    return total / len(parts) if name == "AVG" else total


def _forms(tensors: Tensors) -> list[Form]:
    return [Form(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def _check_room(name: str, rank: int, room: list[Form], values: Tensors) -> None:
    if len(room) != len(values) or not all(
        torch.Size(form.shape).numel() == value.numel() and form.dtype == value.dtype
        for form, value in zip(room, values, strict=True)
    ):
        raise RuntimeError(
            f"{name} needs one shape and type on all ranks: rank {rank} has room for {room}, and would get "
            f"{_forms(values)}. {UNEQUAL_STEPS}"
        )


def _fill(name: str, rank: int, targets: Tensors, values: Tensors) -> dist.Work:
    _check_room(name, rank, _forms(targets), values)
    for target, value in zip(targets, values, strict=True):
        if target.is_sparse:
            with torch.no_grad():
                target.copy_(value.coalesce())
        else:
            target.data.copy_(value.reshape(target.shape))
    return torch_internals.finished_work(list(targets))


def _folder(opts: Options | None) -> Callable[[Sequence[Tensors]], Tensors]:
    """Folds the ranks' lists of tensors, place by place. An unknown reduction is refused here, before any wait."""
    op = op_name(opts.reduceOp if opts else None)
    return lambda given: [fold(column, op).to(column[0].dtype) for column in _columns(given)]


def _columns(given: Sequence[Tensors]) -> list[tuple[Tensor, ...]]:
    if len(set(counts := [len(tensors) for tensors in given])) > 1:
        raise RuntimeError(f"This collective needs as many tensors on every rank, and got {counts}. {UNEQUAL_STEPS}")
    return list(zip(*given, strict=True))


class LocalGroup(dist.ProcessGroup):
    """A process group that answers each collective as if every rank had given what this one gives.

    That serves a rank which is alone. `CohortGroup` overrides `_collect` to ask the other ranks.
    """

    def _collect(self, name: str, part: Part, needs: int) -> list[Part] | None:
        """Every rank's part, or None if this rank is alone. It cannot do without that of the rank `needs`."""
        return None

    def _run(self, name: str, given: Tensors, outputs: Tensors, route: Route, needs: int = EVERY_RANK) -> dist.Work:
        rank = self.rank()
        own = Part([portable(tensor) for tensor in given], _forms(outputs))
        if (parts := self._collect(name, own, needs)) is None:
            unchanged = needs != EVERY_RANK and not given
            return _fill(name, rank, outputs, outputs if unchanged else route([own.given] * self.size(), rank))
        everything = [part.given for part in parts]
        values = route(everything, rank)
        for each, part in enumerate(parts):  # What does not fit one rank is an error on all, so none goes on alone.
            _check_room(name, each, part.room, values if each == rank else route(everything, each))
        return _fill(name, rank, outputs, values)

    def barrier(self, opts: Options | None = None) -> dist.Work:
        return torch_internals.finished_work([])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self.barrier()

    def broadcast(self, tensors: list[Tensor], opts: Options) -> dist.Work:
        root = opts.rootRank
        return self._run(
            "broadcast", tensors if root == self.rank() else [], tensors, lambda given, _: given[root], root
        )

    def allreduce(self, tensors: list[Tensor], opts: Options | None = None) -> dist.Work:
        return self._run("all_reduce", tensors, tensors, _for_all(_folder(opts)))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Options) -> dist.Work:
        total = _for_all(_folder(opts))
        root = opts.rootRank
        outputs = tensors if root == self.rank() else []
        return self._run("reduce", tensors, outputs, lambda given, rank: total(given, rank) if rank == root else [])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options | None = None) -> dist.Work:
        flat = [tensor for tensors in outputs for tensor in tensors]
        return self._run("all_gather", inputs, flat, lambda given, _: [each for tensors in given for each in tensors])

    allgather_coalesced = allgather

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options | None = None) -> dist.Work:
        joined = _for_all(lambda given: [torch.cat([each.flatten() for each in column]) for column in _columns(given)])
        return self._run("all_gather", inputs, outputs, joined)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Options | None = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options) -> dist.Work:
        def route(given: list[list[Tensor]], rank: int) -> Tensors:
            return [tensors[0] for tensors in given] if rank == opts.rootRank else []

        return self._run("gather", inputs, outputs[0] if outputs else [], route)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Options) -> dist.Work:
        pieces = output.data.view(-1).tensor_split(self.size())
        return self.gather([pieces] if opts.rootRank == self.rank() else [], [tensor], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> dist.Work:
        root = opts.rootRank
        own = inputs[0] if inputs else []
        return self._run("scatter", own, outputs, lambda given, rank: given[root][rank : rank + 1], root)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options) -> dist.Work:
        folded = _folder(opts)
        size = self.size()
        flat = [tensor for tensors in inputs for tensor in tensors]
        return self._run("reduce_scatter", flat, outputs, lambda given, rank: folded([x[rank::size] for x in given]))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options) -> dist.Work:
        return self.reduce_scatter(outputs, [tensor.flatten().tensor_split(self.size()) for tensor in inputs], opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Options) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options | None = None) -> dist.Work:
        return self._run("all_to_all", inputs, outputs, lambda given, rank: [tensors[rank] for tensors in given])

    def all_to_all_single(self, output: Tensor, tensor: Tensor, *splits: list[int]) -> dist.Work:
        def pieces(whole: Tensor, sizes: list[int]) -> Tensors:
            return whole.data.split(sizes) if sizes else whole.data.tensor_split(self.size())

        return self.alltoall(pieces(output, splits[0]), pieces(tensor, splits[1]))

    # Their names in torch 2.11.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _for_all(make: Callable[[Sequence[Tensors]], Tensors]) -> Route:
    """A route on which every rank gets the same, worked out once."""
    made: list[Tensors] = []

    def route(given: list[list[Tensor]], rank: int) -> Tensors:
        made[:] = made or [make(given)]
        return made[0]

    return route


class CohortGroup(LocalGroup):
    """The process group of all the cohort's ranks, whose rank and size follow the cohort as ranks come and go.

    Calls on different groups never pair up: `label` tells them apart.
    """

    def __init__(self, store: CohortStore, name: str, label: str) -> None:
        super().__init__(store.cohort.rank, store.cohort.size)  # type: ignore[call-arg]
        self._cohort = store.cohort
        self._name = name
        self._label = label
        self._mail = Mail(store, name)

    def rank(self) -> int:
        return self._cohort.rank

    def size(self) -> int:
        return self._cohort.size

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    getRank = rank
    getSize = size
    group_name = property(getGroupName)

    def _get_backend(self, device: torch.device) -> "CohortGroup":
        """torch asks the backend what it supports."""
        return self

    supports_coalescing = False
    supports_splitting = False
    supports_shrinking = False

    def get_backend(self, device: torch.device) -> NoReturn:
        raise RuntimeError(f"This call needs NCCL or gloo itself, and ElCheStrategy's group is neither. {USE_GLOO}")

    _start_coalescing = get_backend

    def _collect(self, name: str, part: Part, needs: int) -> list[Part] | None:
        return None if self._cohort.alone else self._cohort.collect(name + self._label, part, needs=needs)

    def broadcast(self, tensors: list[Tensor], opts: Options) -> dist.Work:
        def run() -> list[Tensor]:
            LocalGroup.broadcast(self, tensors, opts)
            return [portable(tensor) for tensor in tensors]

        cohort = self._cohort
        if not (cohort.joining or cohort.remembering):
            return super().broadcast(tensors, opts)
        values = cohort.broadcast("torch.distributed.broadcast" + self._label, opts.rootRank, run)
        return _fill("broadcast", self.rank(), tensors, values)

    def barrier(self, opts: Options | None = None) -> dist.Work:
        self._cohort.collect("barrier" + self._label, None, Caller.USER, None)
        return torch_internals.finished_work([])

    def send(self, tensors: list[Tensor], target: int, tag: int) -> dist.Work:
        self._mail.send([portable(tensor) for tensor in tensors], target, tag)
        return torch_internals.finished_work(tensors)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> dist.Work:
        return self._mail.expect(source, tag, functools.partial(_fill, "recv", self.rank(), tensors))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)
