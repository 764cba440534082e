"""Binds a module's parameters and buffers by name to their places in a flat buffer, and copies them there and back."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..core.averaging.layout import CARRIED, EXACT, STATISTIC, TRAINED, WIDTH, Layout, Region, TensorSpec, storage_of
from . import torch_internals

_T = TypeVar("_T")
# The attribute in which a module names the tensors that stay with their ranks, as under DDP.
IGNORED = "_ddp_params_and_buffers_to_ignore"
_FLOATING = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_PIECE_VALUES = 2**22
_NORM_CLASS = re.compile(r"[Nn]orm|BN(?!N)")
_RUNNING_MEAN, _RUNNING_SPREAD = (re.compile(f"_?(running|moving)_{what}") for what in ("mean", "(var|std)"))
_MOMENT = re.compile(r"_?((running|moving|ema|stored|pop)_)?(mean|var|variance|std|cov|covar|covariance)s?")


def _real(tensor: Tensor) -> Tensor:
    """The tensor as one that can be written to: complex as pairs, and an expanded one without its repeats."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach())
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether it holds each of its values plainly in memory."""
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _exists(entry: Tensor | None) -> bool:
    return entry is not None and not is_lazy(entry)


def _is_statistic(module: nn.Module, key: str, buffer: Tensor) -> bool:
    """Whether a buffer is a running statistic of a norm layer, which is averaged and not copied from one rank.

    A norm layer is known by its class's name, or by a running mean beside a running spread. In doubt the answer is no,
    which gives what DDP gives. It is also no for a buffer that holds NaN or infinity, which has no mean.
    """
    if not _MOMENT.fullmatch(key):
        return False
    keys = torch_internals.tables_of(module)[1]
    paired = any(map(_RUNNING_MEAN.match, keys)) and any(map(_RUNNING_SPREAD.match, keys))
    named = any(_NORM_CLASS.search(cls.__name__) for cls in type(module).__mro__)
    return (paired or named) and bool(buffer.isfinite().all())


def walk(root: nn.Module) -> Iterator[tuple[str, Tensor, nn.Module, str]]:
    """Each tensor once, with its full name, its module and its key there."""
    seen: set[int] = set()
    ignored = set(getattr(root, IGNORED, ()))
    for prefix, module in root.named_modules():
        parameters, buffers, _ = torch_internals.tables_of(module)
        for key, tensor in (*parameters.items(), *buffers.items()):
            name = f"{prefix}.{key}" if prefix else key
            if not _exists(tensor) or id(tensor) in seen or name in ignored:
                continue
            seen.add(id(tensor))
            if tensor.layout == torch.strided and not tensor.is_meta:
                yield name, tensor, module, key
            elif tensor.requires_grad:
                raise TypeError(f"The parameter {name} is sparse or has no data, so it has no average. Make it dense.")


def describe(root: nn.Module, stepped: Collection[int] | None, leave_out: Collection[str] = ()) -> list[TensorSpec]:
    """The name, kind, dtype and shape of each of the module's tensors, less those to `leave_out`.

    `stepped` holds the ids of the parameters that an optimizer has, once that is known.
    """
    specs = []
    for name, tensor, module, key in walk(root):
        if name in leave_out:
            continue
        real = _real(tensor)
        if real.dtype not in _FLOATING:
            kind = EXACT
        elif key not in torch_internals.tables_of(module)[0]:
            kind = STATISTIC if _is_statistic(module, key, real) else EXACT
        else:
            kind = TRAINED if tensor.requires_grad and (stepped is None or id(tensor) in stepped) else CARRIED
        specs.append(TensorSpec(name, kind, str(real.dtype).rpartition(".")[2], tuple(real.shape), real.element_size()))
    return specs


def transient_names(root: nn.Module) -> set[str]:
    return {name for name, _, module, key in walk(root) if key in torch_internals.transient(module)}


def region_of(flat: Tensor, region: Region, offset: int | None = None) -> Tensor:
    start = region.offset if offset is None else offset
    return flat[start : start + region.count * WIDTH[region.dtype]].view(getattr(torch, region.dtype))


def on_grid(values: Tensor, region: Region) -> Tensor:
    return values.to(getattr(torch, region.grid)).float() if region.grid else values


def views_of(flat: Tensor, layout: Layout) -> list[Tensor]:
    views = []
    for spec, offset in zip(layout.tensors, layout.offsets, strict=True):
        dtype = getattr(torch, spec.dtype if spec.kind == EXACT else storage_of(spec)[0])
        views.append(flat[offset : offset + math.prod(spec.shape) * dtype.itemsize].view(dtype).view(spec.shape))
    return views


def in_pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors of one shape alike, so that what is computed from a piece takes little memory."""
    pieces = -(-tensors[0].numel() // _PIECE_VALUES)
    if pieces < 2:
        return iter([tensors])
    longest = max(range(tensors[0].ndim), key=tensors[0].size)
    along = 0 if len(tensors[0]) >= pieces else longest
    return zip(*(each.chunk(pieces, along) for each in tensors), strict=True)


@torch.no_grad()
def ranges_of(tensors: Sequence[Tensor]) -> Tensor:
    """The lowest and the highest value of each tensor, in turn."""
    ends = [end for tensor in tensors for end in (tensor if tensor.numel() else tensor.new_zeros(1)).aminmax()]
    return torch.stack([end.to(ends[0].device) for end in ends]) if ends else torch.zeros(0)


def _bind(root: nn.Module, spec: TensorSpec, device: torch.device) -> tuple[torch_internals.Table, str]:
    """Find a tensor. If another rank has made it and this one has not yet, make room for it."""
    path, _, key = spec.name.rpartition(".")
    problem = (
        f"Another rank has a tensor {spec.name} of shape {spec.shape} that this rank lacks. "
        "Add or reshape parameters in `configure_model` or in an epoch hook, which every rank runs."
    )
    try:
        module = root.get_submodule(path)
    except AttributeError as error:
        raise RuntimeError(problem) from error
    parameters, buffers, _ = torch_internals.tables_of(module)
    table = parameters if key in parameters else buffers
    tensor = table.get(key)
    if tensor is not None and is_lazy(tensor):
        tensor.materialize(spec.shape)
    elif tensor is None or tuple(_real(tensor).shape) != spec.shape:
        if table is parameters or spec.kind in (TRAINED, CARRIED):
            raise RuntimeError(problem)
        vars(module).pop(key, None)
        buffers[key] = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
    return table, key


class Tensors:
    """Finds a module's live tensors for the entries of a layout, and copies them to and from a flat buffer's views.

    Tensors are looked up at each use, because modules replace buffers, and `.to()` replaces their storage. One that no
    longer fits its place is left as it is, and `outgrown` asks for a new layout.
    """

    def __init__(self, root: nn.Module, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.outgrown = False
        self.misfits: set[int] = set()
        self._places = [_bind(root, spec, device) for spec in layout.tensors]
        self._types: dict[int, torch.dtype] = {}
        self._transient = transient_names(root)
        self._tables = [table for module in root.modules() for table in torch_internals.tables_of(module)]
        self._unborn = [(table, key) for table in self._tables for key in table if not _exists(table[key])]
        self._entries = sum(map(len, self._tables))
        self._bound: list[tuple[Tensor | None, torch.Size | None]] = []
        self._groups: list[tuple[list[int], list[Tensor]]] = []

    def each_group(self, views: Sequence[_T], *kinds: str) -> Iterator[tuple[list[Tensor], list[_T]]]:
        """The module's tensors and their views, in groups that one fused kernel can handle."""
        self._refresh()
        for indices, tensors in self._groups:
            if not kinds or self.layout.tensors[indices[0]].kind in kinds:
                yield tensors, [views[index] for index in indices]

    def copy(self, views: Sequence[Tensor], *kinds: str, out: bool) -> None:
        with torch.no_grad():
            for tensors, places in self.each_group(views, *kinds):
                torch_internals.copy_all(*((places, tensors) if out else (tensors, places)))

    def is_bound_to(self, root: nn.Module) -> bool:
        """Whether all the tensors are still looked up inside `root`, which ends when a hook replaces a submodule."""
        tables = {id(table) for module in root.modules() for table in torch_internals.tables_of(module)}
        return all(id(table) in tables for table, _ in self._places)

    def current(self, views: Sequence[Tensor]) -> list[Tensor]:
        """The module's tensors in the layout's order. For one that no longer fits, its entry in `views` stands in."""
        found = list(views)
        for tensors, indices in self.each_group(range(len(views))):
            for tensor, index in zip(tensors, indices, strict=True):
                found[index] = tensor
        return found

    def indices_of(self, tensors: Iterable[Tensor]) -> list[int]:
        """The places of these tensors in the layout. Those that have none are left out."""
        ids = set(map(id, tensors))
        return [index for index, (table, key) in enumerate(self._places) if id(table.get(key)) in ids]

    def hold_types(self) -> None:
        """Give each tensor that is copied whole from one rank the dtype that the layout has for it.

        If it gets another dtype later, a copy would round it, so then it no longer fits.
        """
        for index, ((table, key), spec) in enumerate(zip(self._places, self.layout.tensors, strict=True)):
            if spec.kind == EXACT:
                dtype = self._types[index] = getattr(torch, spec.dtype)
                if _real(table[key]).dtype != dtype:
                    table[key].data = table[key].to(dtype.to_complex() if table[key].is_complex() else dtype)

    def _refresh(self) -> None:
        current = [table.get(key) for table, key in self._places]
        if sum(map(len, self._tables)) != self._entries or any(_exists(table.get(key)) for table, key in self._unborn):
            self.outgrown = True
        if len(self._bound) == len(current) and all(
            tensor is known and (tensor is None or tensor.shape == shape)
            for tensor, (known, shape) in zip(current, self._bound, strict=True)
        ):
            return
        groups: dict[tuple[str, torch.dtype, torch.device, bool], tuple[list[int], list[Tensor]]] = {}
        self._bound = [(tensor, getattr(tensor, "shape", None)) for tensor in current]
        for index, (tensor, spec) in enumerate(zip(current, self.layout.tensors, strict=True)):
            real = None if tensor is None else _real(tensor)
            if real is None or tuple(real.shape) != spec.shape or real.dtype != self._types.get(index, real.dtype):
                self.misfits.add(index)
                self.outgrown |= spec.name not in self._transient
            if real is not None and index not in self.misfits:
                if real is not tensor:
                    self._bound[index] = (None, None)  # A derived view must be made anew each time.
                alike = (spec.kind, real.dtype, real.device, real.is_contiguous())
                indices, tensors = groups.setdefault(alike, ([], []))
                indices.append(index)
                tensors.append(real.data if real.is_inference() else real)
        self._groups = list(groups.values())
