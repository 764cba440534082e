"""A batch in pieces, for a rank whose device cannot hold it whole."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from numbers import Number
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

Collate = Callable[[Any], object]


class Unjoinable(Exception):
    """The parts do not lie side by side along a first dimension."""


@dataclass(frozen=True)
class Pieces:
    """`sizes` counts each one's samples."""

    parts: list[object]
    sizes: list[int]
    pin: Callable[[object], object]

    def pin_memory(self) -> "Pieces":
        return Pieces([self.pin(part) for part in self.parts], self.sizes, self.pin)


@dataclass(frozen=True)
class Splitting:
    """A `collate_fn` that collates each piece by itself. The pieces are as equal as can be: BatchNorm needs two."""

    collate: Collate
    size: int
    pin: Callable[[object], object]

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
        parts, sizes = [part for part, _ in made if part is not None], [n for part, n in made if part is not None]
        return Pieces(parts, sizes, self.pin) if parts else None


def weighted_mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True)]).sum(0)


def joined(parts: Sequence[Any], sizes: Sequence[int], *, nested: bool = False) -> object:
    """What the whole batch would have given. A single number is a mean if it is floating, and otherwise a count."""
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise Unjoinable
    if isinstance(first, float) or (isinstance(first, Tensor) and not first.ndim and first.is_floating_point()):
        return sum(part * size for part, size in zip(parts, sizes, strict=True)) / sum(sizes)
    if isinstance(first, Tensor) and not first.ndim:
        return sum(parts)
    if isinstance(first, Tensor | np.ndarray):
        if any(part.shape != (size, *first.shape[1:]) for part, size in zip(parts, sizes, strict=True)):
            raise Unjoinable
        return torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    if isinstance(first, MutableMapping) and all(part.keys() == first.keys() for part in parts):
        whole = copy.copy(first)
        whole.update({key: joined([part[key] for part in parts], sizes, nested=True) for key in first})
        return whole
    if isinstance(first, list | tuple):
        return _joined_sequence(parts, sizes, nested=nested)
    if first is None or (isinstance(first, str | Number) and parts.count(first) == len(parts)):
        return first
    raise Unjoinable


def _joined_sequence(parts: Sequence[Sequence[object]], sizes: Sequence[int], *, nested: bool) -> object:
    """It has an entry per sample, or per field. In doubt the outermost one has fields, if its entries are batches."""
    first, kind, lengths = parts[0], cast(Any, type(parts[0])), list(map(len, parts))
    batched = all(isinstance(each, Mapping | list | tuple) or getattr(each, "ndim", 0) for each in first)
    per_sample = lengths == list(sizes) and not hasattr(kind, "_fields")
    if len(set(lengths)) == 1 and not (per_sample and (nested or not batched)):
        try:
            fields = [joined(field, sizes, nested=True) for field in zip(*parts, strict=True)]
            return kind(*fields) if hasattr(kind, "_fields") else kind(fields)
        except Unjoinable:
            if not per_sample:
                raise
    if not per_sample:
        raise Unjoinable
    return kind(chain.from_iterable(parts))


def joined_outputs(parts: Sequence[Any], sizes: Sequence[int]) -> object:
    """What cannot be joined comes as a list, with an entry per piece."""
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return {key: joined_outputs([part[key] for part in parts], sizes) for key in parts[0]}
    try:
        return joined(parts, sizes)
    except Unjoinable:
        return list(parts)
