"""Splits a batch into pieces, for a rank whose device cannot hold it whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .workers import pinned

Collate = Callable[[Any], object]


@dataclass(frozen=True)
class Pieces:
    """A batch that has been collated in several `parts`. `sizes` counts each part's samples."""

    parts: list[object]
    sizes: list[int]

    def pin_memory(self) -> "Pieces":
        return Pieces(list(map(pinned, self.parts)), self.sizes)


@dataclass(frozen=True)
class Splitting:
    """A `collate_fn` that splits a batch into pieces of at most `size` samples, and collates each by itself.

    The pieces are as equal as can be, since BatchNorm needs two samples.
    """

    collate: Collate
    size: int

    def __call__(self, samples: object) -> object:
        if not isinstance(samples, list | Tensor | np.ndarray):
            raise ValueError(
                f"micro_batch={self.size} cannot split the {type(samples).__name__} that the dataset's `__getitems__` "
                "returns. Return a list of samples, or leave micro_batch out."
            )
        count = -(-len(samples) // self.size)
        if count < 2:
            return self.collate(samples)
        ends = pairwise(-(-len(samples) * number // count) for number in range(count + 1))
        made = [(self.collate(samples[start:stop]), stop - start) for start, stop in ends]
        parts = [part for part, _ in made if part is not None]
        sizes = [n for part, n in made if part is not None]
        kept = [(part, size) for part, size in zip(parts, _kept_samples(parts, sizes), strict=True) if size]
        return Pieces([part for part, _ in kept], [size for _, size in kept]) if kept else None


def _shapes(part: object) -> list[tuple[int, ...]]:
    if isinstance(part, Tensor | np.ndarray):
        return [tuple(part.shape)] if part.ndim else []
    entries = part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else ()
    return [shape for each in entries for shape in _shapes(each)]


def _kept_samples(parts: list[object], sizes: list[int]) -> list[int]:
    """How many samples each piece really has, since a `collate_fn` may drop some.

    It is taken to have done so if a piece's tensors agree on fewer rows, and no axis has all the samples.
    """
    shapes = list(map(_shapes, parts))
    rows = [{shape[0] for shape in each} for each in shapes]
    if any(len(each) != 1 or max(each) > size for each, size in zip(rows, sizes, strict=True)):
        return sizes
    kept = list(map(max, rows))
    elsewhere = all(size in shape for each, size in zip(shapes, sizes, strict=True) for shape in each)
    # Samples that are packed into one row, or stacked as a few views of each, give as many rows for any piece.
    packed = len(set(kept)) == 1 and kept[0] not in sizes
    listed = len(set(map(len, shapes))) > 1  # In detection, each image is a tensor of its own.
    return sizes if elsewhere or packed or listed else kept


def count_samples(batch: object) -> int:
    """Counts a batch's samples, by the first dimension of its first tensor."""
    if isinstance(batch, Pieces):
        return sum(batch.sizes)
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else 1
    entries = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else None
    if entries is None:
        return int(batch is not None)
    batched = (each for each in entries if isinstance(each, Pieces | Tensor | np.ndarray | Mapping | list | tuple))
    return next(map(count_samples, batched), len(entries))


def weighted_mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True)]).sum(0)
