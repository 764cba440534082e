"""Tells whether two processes hold the same data in another split or order, or have each made up their own.

Only in the first case do their entries overlap.
"""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice
from typing import cast

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from .dataloaders import sized_len

# For each column, a few of its entries by their places.
Entries = dict[str, dict[int, Hashable]]
_ENTRIES = 64
_ENOUGH_TO_OVERLAP = 8
_LONGEST = 2**22
_FIELDS = 4


def _columns(holder: object, name: str, length: int, depth: int = 3) -> Iterator[tuple[str, Sequence[object]]]:
    """The lists and arrays with an entry per sample, such as the names of the files."""
    if type(holder).__module__.startswith("pandas") and sized_len(holder) == length:
        holder = np.asarray(holder)
    if isinstance(holder, list | tuple | np.ndarray | Tensor) and sized_len(holder) == length:
        yield name, cast(Sequence[object], holder)
    elif depth and isinstance(holder, list | tuple):
        for number, each in enumerate(holder[:_FIELDS]):
            yield from _columns(each, f"{name}[{number}]", length, depth - 1)
    elif depth and (isinstance(holder, Dataset) or name == "dataset"):
        for attribute, each in getattr(holder, "__dict__", {}).items():
            yield from _columns(each, f"{name}.{attribute}", length, depth - 1)


def _key(entry: object) -> Hashable:
    if isinstance(entry, Tensor | np.ndarray | np.generic):
        flat = entry.reshape(-1)
        return tuple(_key(each) for each in flat[:: len(flat) // 16 + 1].tolist())
    if isinstance(entry, Mapping | list | tuple):
        return tuple(map(_key, islice(entry.values() if isinstance(entry, Mapping) else entry, _FIELDS)))
    return str(entry) if isinstance(entry, str | int | float | os.PathLike) else None


def _of(dataset: object) -> dict[str, Sequence[object]]:
    length = sized_len(dataset) or 0
    return dict(_columns(dataset, "dataset", length)) if 0 < length <= _LONGEST else {}


def entries(dataset: object) -> Entries:
    columns = _of(dataset).items()
    return {
        name: {at: _key(each[at]) for at in range(0, len(each), len(each) // _ENTRIES + 1)} for name, each in columns
    }


def moved(dataset: object, theirs: Entries) -> str:
    """A column that names the samples, and has another rank's entries in other places. "" if there is none."""
    for name, column in _of(dataset).items():
        strangers = {key for at, key in theirs.get(name, {}).items() if _key(column[at]) != key}
        if len(strangers) >= _ENOUGH_TO_OVERLAP:
            own = set(map(_key, column))
            if len(own) >= 0.99 * len(column) and len(own & strangers) >= _ENOUGH_TO_OVERLAP:
                return name
    return ""
