"""Takes fingerprints of a few samples, which tell whether two machines mean the same sample by an index.

Each part of a sample counts for itself, and only if it comes out the same when it is read twice under one seed. A part
differs between two machines when its two versions are about as far apart as different samples are. Rounding never moves
it that far.
"""

import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from numbers import Real
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ...data.randomness import forked_rng
from .dataloaders import Loader, act_as_worker, sized_len
from .forking import run_in_fork

# For each part of a sample, a row of numbers per sample, in hexadecimal.
Fingerprint = dict[str, str]
_Rows = NDArray[np.float64]
SAMPLES = 12
_ENOUGH_TO_DIFFER = 3
_PARTS = 8
_PIECES = 4
_SECONDS = 15.0
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fall into step with no period of the data.


def _parts(sample: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(sample, Mapping) or is_dataclass(sample):
        fields = sample if isinstance(sample, Mapping) else vars(sample)
        for key in sorted(fields, key=str):
            yield from _parts(fields[key], f"{name}[{key!r}]")
    elif isinstance(sample, list | tuple) and not all(isinstance(each, Real) for each in sample):
        for number, each in enumerate(sample):
            yield from _parts(each, f"{name}[{number}]")
    else:
        yield name, sample


def _row(part: object) -> list[float] | None:
    """Sums a part of a sample up in a few numbers: the means of its pieces, and its scale."""
    if isinstance(part, str | os.PathLike):  # The folder is the host's own.
        part = re.split(r"[/\\]", str(part))[-1].encode(errors="replace")
    if isinstance(part, bytes):
        part = zlib.crc32(part)
    with suppress(Exception):
        values = np.asarray(part.detach().cpu().double() if isinstance(part, Tensor) else part, np.float64).ravel()
        values = np.where(np.isfinite(values), values, 0)
        scale = float(np.abs(values).sum()) / max(values.size, 1)
        if values.size <= _PIECES:  # Each piece is one value, and they repeat if there are too few.
            return [*((values.tolist() or [0.0]) * _PIECES)[:_PIECES], scale]
        return [*(float(piece.sum()) / piece.size for piece in np.array_split(values, _PIECES)), scale]
    return None


def _read(dataset: Sequence[object]) -> dict[str, _Rows]:
    samples = []
    indices = sorted({int(number * _GOLDEN % 1 * len(dataset)) for number in range(SAMPLES)})
    with forked_rng(0) as start_again:
        for index in indices:
            start_again()
            parts = islice(_parts(dataset[index], "sample"), _PARTS)
            samples.append({name: row for name, part in parts if (row := _row(part))})
    names = [name for name in samples[0] if all(name in sample for sample in samples)]
    return {name: np.array([sample[name] for sample in samples]) for name in names}


def _differing(ours: _Rows, theirs: _Rows) -> int:
    apart = np.abs(ours[:, None] - ours).sum(2)
    if ours.shape != theirs.shape or not apart.any():  # What all samples have in common may describe the host.
        return 0
    near = max(np.median(apart[apart > 0]) / 4, ours[:, -1].mean() / 10_000)
    return int((np.abs(ours - theirs).sum(1) > near).sum())


def _fingerprint(dataset: Sequence[object]) -> Fingerprint:
    first = _read(dataset)
    second = _read(dataset)
    steady = [name for name, rows in first.items() if name in second and not _differing(rows, second[name])]
    return {name: first[name].tobytes().hex() for name in steady}


def _is_plain_memory(dataset: object) -> bool:
    if type(dataset) is Subset:
        return _is_plain_memory(dataset.dataset)
    return type(dataset) in (TensorDataset, Tensor, np.ndarray, list, tuple, range)


def fingerprint(loader: Loader) -> Fingerprint:
    """Empty if the samples cannot be read without leaving a trace in this process."""
    dataset = cast(Sequence[object], loader.dataset)

    def read() -> Fingerprint:
        torch.set_num_threads(1)  # The threads of OpenMP do not survive a fork.
        act_as_worker(loader)
        return _fingerprint(dataset)

    if not sized_len(dataset):
        return {}
    if not _is_plain_memory(dataset):
        return run_in_fork(read, _SECONDS) or {}
    with suppress(Exception):  # A bad sample is for the loader to report, if the sampler ever draws it.
        return _fingerprint(dataset)
    return {}


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Says in words how two fingerprints differ, or returns "" if the samples may be the same."""
    for name in (name for name in ours if name in theirs):
        rows = [np.frombuffer(bytes.fromhex(each[name])).reshape(-1, _PIECES + 1) for each in (ours, theirs)]
        if (count := min(_differing(*rows), _differing(*rows[::-1]))) >= _ENOUGH_TO_DIFFER:
            return f"{name} differs at {count} of the {len(rows[0])} indices that were compared"
    return ""
