"""Packs a loader's batches of indices into integer arrays, and gives each back in the types that its sampler made."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .dataloaders import Indices

Integers = NDArray[np.signedinteger]
# What holds a batch's indices, and whose integers they are: Python's, numpy's or torch's.
Form = tuple[str, str]
LISTS: Form = ("list", "builtins")


@dataclass(frozen=True, eq=False)
class Packed:
    """Many batches of integer indices, stored in one flat array.

    Batch `n` is `values[bounds[n] : bounds[n + 1]]`.
    """

    values: Integers
    bounds: Integers
    form: Form = LISTS

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[Indices]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Indices:
        holder, library = self.form
        part = self.values[self.bounds[number] : self.bounds[number + 1]].astype(np.int64)
        each = part.tolist() if library == "builtins" else torch.from_numpy(part) if library == "torch" else part
        if holder in ("list", "tuple"):
            return list(each) if holder == "list" else tuple(each)
        return cast(Indices, each[0] if holder == "nothing" else each)


# Indices may be anything that a dataset takes, and those that are no integers stay as they are.
Batches = Packed | list[Indices]


def from_sizes(values: Integers, sizes: Sequence[int] | Integers, form: Form = LISTS) -> Packed:
    small = not len(values) or (values.min() >= -(2**31) and values.max() < 2**31)
    return Packed(values.astype(np.int32) if small else values, np.cumsum(np.r_[0, sizes], dtype=np.int64), form)


def _library(value: object, dimensions: int) -> str | None:
    if isinstance(value, Tensor):
        return "torch" if value.ndim == dimensions and value.dtype in (torch.int32, torch.int64) else None
    if isinstance(value, np.ndarray | np.generic):
        return "numpy" if value.ndim == dimensions and value.dtype.kind in "iu" else None
    return "builtins" if type(value) is int and not dimensions else None


def _form(batch: object) -> Form | None:
    if isinstance(batch, list | tuple) and type(batch) in (list, tuple):
        kinds = set(map(type, batch))
        found = {_library(each, 0) for each in (batch[:1] if kinds == {int} else batch)}
        return (type(batch).__name__, library) if len(found) == 1 and (library := found.pop()) else None
    if library := _library(batch, 0):
        return "nothing", library
    return ("array", library) if (library := _library(batch, 1)) else None


def pack(batches: list[Indices]) -> Batches:
    forms = set(map(_form, batches)) or {LISTS}
    if len(forms) > 1 or (form := forms.pop()) is None:
        return batches
    rows = cast(list[Sequence[int]], [[each] for each in batches] if form[0] == "nothing" else batches)
    if form[0] == "array":
        rows = [cast(Tensor, row).tolist() for row in rows]
    try:
        return from_sizes(np.fromiter(chain.from_iterable(rows), np.int64), list(map(len, rows)), form)
    except OverflowError:
        return batches


def join(parts: Iterable[Batches]) -> Batches:
    filled = [part for part in parts if len(part)]
    packed = [part for part in filled if isinstance(part, Packed)]
    if len(packed) < len(filled) or len({part.form for part in packed}) != 1:
        return list(chain.from_iterable(filled))
    sizes = np.concatenate([np.diff(part.bounds) for part in packed])
    return from_sizes(np.concatenate([part.values for part in packed]), sizes, packed[0].form)


def sizes(batches: Batches) -> Integers:
    if isinstance(batches, Packed):
        return np.diff(batches.bounds)
    return np.array([len(each) if isinstance(each, list) else 1 for each in batches], np.int64)


def has_each_once(batches: Batches, samples: int) -> bool:
    """Whether the batches hold each sample once, but for the few that padding repeats and `drop_last` leaves out."""
    if not isinstance(batches, Packed) or not 0.9 * samples <= len(values := batches.values) <= 1.1 * samples:
        return False
    return bool(np.count_nonzero(np.bincount(values % max(1, samples))) >= 0.9 * samples)


def digest(loaders: Iterable[Batches]) -> str:
    hashed = hashlib.sha256()
    for batches in loaders:
        for part in (batches.values.data, batches.bounds.data) if isinstance(batches, Packed) else (batches,):
            hashed.update(part if isinstance(part, memoryview) else repr(part).encode())
    return hashed.hexdigest()[:32]


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple | range) and type(value) in (list, tuple, range):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if type(value) is dict:
        return {_plain(key): _plain(each) for key, each in value.items()}
    if type(value) in (int, float, bool, str, type(None), Tensor):
        return value
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def to_stored(batches: Batches) -> object:
    """In types that `torch.load(weights_only=True)` takes. Raises TypeError if there are none."""
    if not isinstance(batches, Packed):
        return _plain(batches)
    return {
        "values": torch.from_numpy(batches.values),
        "bounds": torch.from_numpy(batches.bounds),
        "form": batches.form,
    }


def from_stored(stored: object) -> Batches:
    if isinstance(stored, Mapping):
        return Packed(stored["values"].numpy(), stored["bounds"].numpy(), stored["form"])
    return cast(list[Indices], stored)
