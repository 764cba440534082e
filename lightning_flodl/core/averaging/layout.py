"""Lays a model's tensors out in one flat buffer, and says how each of them is averaged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from typing_extensions import Self

TRAINED = "trained"  # Weighted by mass, then moved by the outer rule.
CARRIED = "carried"  # Parameters that no optimizer steps, such as an EMA teacher: weighted by mass.
STATISTIC = "buffer"  # A norm layer's running statistics: equal weight for each rank that stepped.
EXACT = "exact"  # All other buffers, and parameters that are not floating: one rank's bytes.

WIDTH = {"float32": 4, "float64": 8, "uint8": 1}
_ALIGNMENT = 64
_SAMPLE = 2**17
_BLOCK = 64


class Values(Protocol):
    """Lists the operations that a numpy array and a torch tensor have in common, so that code can take either."""

    def __len__(self) -> int: ...
    def __getitem__(self, key: slice, /) -> Self: ...
    def __setitem__(self, key: slice, value: Self | float, /) -> None: ...
    def __add__(self, other: Self, /) -> Self: ...
    def __iadd__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __isub__(self, other: Self, /) -> Self: ...
    def __abs__(self) -> Self: ...
    def __lt__(self, other: Self, /) -> Any: ...
    def __imul__(self, factor: float, /) -> Self: ...
    def __mul__(self, factor: float, /) -> Self: ...
    def reshape(self, shape: tuple[int, ...], /) -> Self: ...


Array = TypeVar("Array", bound=Values)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """Describes one tensor of a model. Its `kind` says how it is averaged."""

    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...]
    itemsize: int


@dataclass(frozen=True, slots=True)
class Region:
    """Describes a stretch of the flat buffer whose values have one type and are averaged alike.

    Half-precision tensors are stored as float32, and `grid` names the type to which ranks round them.
    `momentum` is the byte offset of the outer rule's state for this region, or -1.
    """

    kind: str
    dtype: str
    grid: str
    offset: int
    count: int
    momentum: int = -1

    @property
    def end(self) -> int:
        return self.offset + self.count * WIDTH[self.dtype]


@dataclass(frozen=True, slots=True)
class Layout:
    """Says where each of a model's tensors lies in the flat buffer.

    `offsets` are in bytes, one per tensor. The outer rule's state lies from `model_bytes` to `nbytes`.
    """

    tensors: tuple[TensorSpec, ...]
    offsets: tuple[int, ...]
    regions: tuple[Region, ...]
    model_bytes: int
    nbytes: int

    @property
    def trained_regions(self) -> list[Region]:
        return [region for region in self.regions if region.kind == TRAINED]


def sample_stride(layout: Layout) -> int:
    """Choose n, so that norms are taken over every n-th block of the trained values. For a small model it is 1."""
    return sum(region.count for region in layout.trained_regions) // _SAMPLE | 1


def sampled(values: Array, stride: int) -> Array:
    if stride == 1:
        return values
    return values[: len(values) // _BLOCK * _BLOCK].reshape((-1, _BLOCK))[::stride].reshape((-1,))


def storage_of(spec: TensorSpec) -> tuple[str, str]:
    """The type in which a tensor is stored, and its grid."""
    if spec.kind == EXACT:
        return "uint8", ""
    if spec.dtype == "float64":
        return "float64", ""
    return "float32", spec.dtype if spec.dtype in ("bfloat16", "float16") else ""


def _aligned(offset: int, to: int = _ALIGNMENT) -> int:
    return -(-offset // to) * to


def trained_part(layout: Layout) -> Layout:
    """The layout of a window's start. Its regions are the model's trained ones, in their order."""
    return lay_out((spec for spec in layout.tensors if spec.kind == TRAINED), momentum=False)


def lay_out(specs: Iterable[TensorSpec], *, momentum: bool) -> Layout:
    """Regions of one storage type lie side by side, so that one collective covers them."""
    tensors = tuple(specs)
    groups: dict[tuple[str, str, str], list[int]] = {}
    for index, spec in enumerate(tensors):
        groups.setdefault((*storage_of(spec), spec.kind), []).append(index)
    offsets = [0] * len(tensors)
    spans = []
    end = 0
    for (dtype, grid, kind), indices in sorted(groups.items()):
        start = end
        for index in indices:
            spec = tensors[index]
            offsets[index] = end
            end = _aligned(end + math.prod(spec.shape) * (spec.itemsize if kind == EXACT else WIDTH[dtype]), 16)
        end = _aligned(end)
        spans.append((kind, dtype, grid, start, (end - start) // WIDTH[dtype]))
    model_bytes = end
    regions = []
    for kind, dtype, grid, start, count in spans:
        has_state = momentum and kind == TRAINED
        if count:
            regions.append(Region(kind, dtype, grid, start, count, end if has_state else -1))
        end += count * WIDTH[dtype] * has_state
    return Layout(tensors, tuple(offsets), tuple(regions), model_bytes, max(end, _ALIGNMENT))
