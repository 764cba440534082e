"""Describes the training data, and checks that ranks and checkpoints mean the same data."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset, SubsetRandomSampler, TensorDataset

from ...core.cohort.handshake import ANY, BATCH_SIZE, SOURCES, SPLIT, SPLIT_FIX, alike, exemption
from ...data.lanes import AnyShards
from ...rank.cohort import CohortHandle
from ..progress import Progress
from ..signature import short_hash
from . import overlap, samples
from .dataloaders import Loader, sized_len
from .sampler import CohortSampler

Samplers = Sequence[CohortSampler | None]
_MOST_PARTS = 1000
_SAMPLES_FIX = (
    "Sort the list of files, which `os.listdir` and `glob` give in any order, and seed whatever splits, shuffles or "
    f"makes up the data. {exemption('samples')}"
)


def _of_dataset(dataset: object) -> str:
    text = f"{type(dataset).__name__} of {sized_len(dataset)} samples"
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(dataset, TensorDataset):
        text += " shaped " + ", ".join(str(list(tensor.shape[1:])) for tensor in dataset.tensors)
    return text


def _subsets(dataset: object, seen: set[int]) -> Iterator[Subset[object]]:
    """Also those inside a ConcatDataset, or a wrapper that adds transforms."""
    seen.add(id(dataset))
    if isinstance(dataset, Subset):
        yield dataset
    for value in getattr(dataset, "__dict__", {}).values():
        for each in value[:_MOST_PARTS] if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Dataset) and id(each) not in seen:
                yield from _subsets(each, seen)


def _hash_indices(indices: Collection[object], *, ordered: bool) -> str:
    with suppress(TypeError, ValueError, OverflowError):
        values = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices, np.int64)
        return short_hash((values if ordered else np.sort(values, None)).tobytes())
    return ""  # Keys of other kinds may be paths.


def _of_split(dataset: object, sampler: object) -> str:
    hashes = [_hash_indices(subset.indices, ordered=True) for subset in _subsets(dataset, set())]
    chosen = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(chosen, list | tuple | range | np.ndarray | Tensor):
        hashes.append(_hash_indices(chosen, ordered=False))
    return "indices with hash " + short_hash("".join(hashes).encode()) if hashes else ""


def _which(number: int, loaders: Sequence[Loader]) -> str:
    return f" of loader {number}" if len(loaders) > 1 else ""


def describe(loaders: Sequence[Loader], samplers: Samplers, exempt: Collection[str]) -> dict[str, str]:
    """A loader with no sampler of ours is sharded by the user, and may hold other data on each rank."""
    signature = {}
    for number, (loader, sampler) in enumerate(zip(loaders, samplers, strict=True)):
        which = _which(number, loaders)
        sizes = (getattr(each, "batch_size", None) for each in (loader, getattr(loader, "batch_sampler", None)))
        signature[BATCH_SIZE + which] = str(next(filter(None, sizes), None))
        if sampler is not None:
            signature["dataset" + which] = _of_dataset(loader.dataset)
            signature["samples per epoch" + which] = str(sampler.samples)
            if split := _of_split(loader.dataset, sampler.user_sampler):
                signature[SPLIT + which] = ANY if "samples" in exempt else split
    return signature


def of_sources(dataset: AnyShards, exempt: Collection[str]) -> dict[str, str]:
    """A source is known by its number, or by its name without the folder, which is the host's own."""
    names = (
        re.split(r"[/\\]", str(each).partition("?")[0])[-1] if isinstance(each, str | os.PathLike | int | range) else ""
        for each in dataset.sources
    )
    hashed = ANY if "samples" in exempt else "names with hash " + short_hash(repr(list(names)).encode())
    return {"the number of sources": str(len(dataset.sources)), SOURCES: hashed, "shuffle": str(dataset.shuffle)}


def fingerprint(loaders: Sequence[Loader], samplers: Samplers) -> samples.Fingerprint:
    sharded = [number for number, sampler in enumerate(samplers) if sampler is not None]
    return {name + _which(n, loaders): rows for n in sharded for name, rows in samples.fingerprint(loaders[n]).items()}


def compare_samples(
    cohort: CohortHandle, own: samples.Fingerprint, datasets: Sequence[object], *, with_start: bool
) -> samples.Fingerprint:
    """Returns what later ranks must match. `with_start`, a joining rank is held to what the cohort started with."""
    (first, ours), *others = cohort.exchange("the samples' fingerprints", own).items()
    nodes = dict(zip(cohort.view.members, cohort.view.nodes, strict=True))
    common = ours
    for member, theirs in others:
        if found := samples.difference(ours, theirs):
            if nodes[member] != nodes[first]:
                raise _other_samples(cohort.name(member), cohort.name(first), found)
            common = {}
    if common is not ours:
        _check_made_up(cohort, datasets)
    common = cohort.agree("the cohort's samples", common)
    if cohort.joining and with_start and (found := samples.difference(common, own)):
        raise _other_samples("this host", "the cohort", found)
    return common if own else {}


def _check_made_up(cohort: CohortHandle, datasets: Sequence[object]) -> None:
    """Ranks of one host may differ if each process makes its data up, as examples and tests do."""
    first = cohort.share("some entries of the datasets", lambda: list(map(overlap.entries, datasets)))
    own = max(map(overlap.moved, datasets, first))
    for member, column in cohort.exchange("the columns in another order", own).items():
        if column:
            raise _other_samples(cohort.name(member), "rank 0", f"each split or shuffled {column} in its own way")


def _other_samples(them: str, us: str, found: str) -> ValueError:
    return ValueError(
        f"The training dataset of {them} has other samples than that of {us}, or another order: {found}. "
        f"Samples would be repeated and left out. {_SAMPLES_FIX}"
    )


def changes(stored: Progress, signature: Mapping[str, str]) -> list[str]:
    sides = [(key, was, signature.get(key)) for key, was in stored.dataset.items()]
    return [f"{key} was {was}, and is {now}" for key, was, now in sides if not alike(key, was, now)]


def check_unchanged(who: str, stored: Progress, signature: Mapping[str, str], prints: samples.Fingerprint) -> None:
    """The positions that the ledger has as done mean something only for the same data."""
    if found := "; ".join(changes(stored, signature)):
        fix = SPLIT_FIX if SPLIT in found else "Use the same data, or load only the weights with load_from_checkpoint."
    elif found := samples.difference(stored.samples, prints):
        fix = _SAMPLES_FIX
    else:
        return
    raise ValueError(f"{who} stands in the middle of epoch {stored.epoch} of another dataset: {found}. {fix}")
