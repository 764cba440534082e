"""Builds an epoch's list: the batches that DDP would draw over all its ranks, grouped into optimizer steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor

from ...core.pacing import spans
from ...core.pacing.ledger import LedgerState
from ...data.randomness import forked_rng
from ..progress import Progress
from . import packing
from .dataloaders import Indices, Loader, index_sampler, plain_batch_sampler
from .packing import Batches, Integers
from .sampler import CohortSampler

# A batch has an entry per loader: its indices, or None where a shorter loader has run out.
Batch = tuple[Indices | None, ...]
Step = list[Batch]
_T = TypeVar("_T")
_SURPLUS = 2**16  # Batches beyond one per sample, after which a sampler may never end.


class Drawn(NamedTuple):
    """The batches of indices that one loader has for an epoch, and which of DDP's ranks would run each.

    `columns` has an array for each nominal rank, with the numbers of its batches.
    """

    batches: Batches
    columns: list[Integers]


@dataclass(frozen=True, eq=False)
class EpochList(Sequence[Step]):
    """An epoch's optimizer steps over all ranks, each as the batches of indices that it trains on.

    Step `n` is `table[bounds[n] : bounds[n + 1]]`. Each row there is a batch, with an entry per loader: the number of
    that loader's batch, or -1. `batches` is how many the longest of DDP's ranks runs.
    """

    loaders: list[Batches]
    table: Integers
    bounds: Integers
    batches: int

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @overload
    def __getitem__(self, position: int) -> Step: ...
    @overload
    def __getitem__(self, position: slice) -> list[Step]: ...
    def __getitem__(self, position: int | slice) -> Step | list[Step]:
        if isinstance(at := range(len(self))[position], range):
            return [self[each] for each in at]
        rows = self.table[self.bounds[at] : self.bounds[at + 1]].tolist()
        return [tuple(None if n < 0 else each[n] for each, n in zip(self.loaders, row, strict=True)) for row in rows]

    def samples_in(self, ledger: LedgerState) -> int:
        """How many samples, over all loaders, are at the positions that the ledger has committed."""
        committed = np.arange(len(self)) < ledger.cursor
        committed[[position for position in ledger.open if position < len(self)]] = False
        rows = self.table[np.repeat(committed, np.diff(self.bounds))]
        samples = sum(int(packing.sizes(each)[rows[rows[:, n] >= 0, n]].sum()) for n, each in enumerate(self.loaders))
        return samples - spans.size(ledger.owed) * len(self.loaders)

    @cached_property
    def digest(self) -> str:
        """A hash of what the samplers drew. A limit only cuts the list short, and leaves the hash as it is."""
        return packing.digest(self.loaders)

    def to_stored(self) -> dict[str, object] | None:
        try:
            loaders = [packing.to_stored(each) for each in self.loaders]
        except TypeError:
            return None
        table = torch.from_numpy(self.table)
        bounds = torch.from_numpy(self.bounds)
        return {"loaders": loaders, "table": table, "bounds": bounds, "batches": self.batches}

    @classmethod
    def from_stored(cls, stored: Mapping[str, object]) -> "EpochList":
        loaders = [packing.from_stored(each) for each in cast(list[object], stored["loaders"])]
        table, bounds = (cast(Tensor, stored[name]).numpy() for name in ("table", "bounds"))
        return cls(loaders, table, bounds, cast(int, stored["batches"]))


EMPTY = EpochList([], np.zeros((0, 0), np.int64), np.zeros(1, np.int64), 0)


def cut(indices: list[_T], size: int) -> list[list[_T]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def cut_without_padding(shards: Sequence[list[int]], size: int, *, drop_last: bool) -> list[list[list[int]]]:
    """Each shard's batches, with none smaller than the script can expect from DDP.

    Some shards are one sample short. Under `drop_last` their leftovers are pooled into whole batches. Otherwise a
    lone last sample, where DDP had two, gets company: BatchNorm cannot train on one.
    """
    longest = max(map(len, shards))
    if drop_last:
        kept = longest // size * size
        batches = [cut(shard[:kept], size) for shard in shards]
        short = [shard for shard in batches if shard and len(shard[-1]) < size]
        pool = list(chain.from_iterable(shard.pop() for shard in short))
        for shard, batch in zip(short, cut(pool[: len(pool) // size * size], size), strict=False):
            shard.append(batch)
        return batches
    batches = [cut(shard, size) for shard in shards]
    if size == 1 or (longest - 2) % size:
        return batches
    for shard in batches:
        if shard and len(shard[-1]) == 1:
            if len(shard) > 1 and len(shard[-2]) > 2:
                shard[-1].insert(0, shard[-2].pop())
            else:
                lone = shard.pop()
                min((other[-1] for other in batches if other), key=len).extend(lone)
    return batches


def copied(batch: Indices) -> Indices:
    """A batch sampler may yield the same list again, refilled."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if isinstance(batch, np.ndarray):
        return batch.copy()
    return list(batch) if isinstance(batch, list | Iterator) else batch


def _cut_arrays(shards: list[Integers], size: int, *, drop_last: bool, padded: bool) -> list[Batches]:
    """Only a shard's last two batches can be irregular, so only those pass through Python's lists."""
    whole = max(0, min(map(len, shards)) // size - 2)
    ends = [shard[whole * size :].tolist() for shard in shards]
    if padded:
        tails = [[batch for batch in cut(end, size) if len(batch) == size or not drop_last] for end in ends]
    else:
        tails = cut_without_padding(ends, size, drop_last=drop_last)
    heads = [packing.from_sizes(shard[: whole * size], np.full(whole, size)) for shard in shards]
    return [packing.join([head, packing.pack([*tail])]) for head, tail in zip(heads, tails, strict=True)]


def _shard_batches(loader: Loader, sampler: CohortSampler, progress: Progress, *, padded: bool) -> list[Batches]:
    plain = plain_batch_sampler(loader)
    ranks = progress.nominal
    if plain is not None and sampler.user_sampler is None:
        indices = sampler.permutation()
        indices = np.resize(indices, len(indices) + -len(indices) % ranks) if padded else indices
        arrays: list[Integers] = [indices[rank::ranks] for rank in range(ranks)]
        return _cut_arrays(arrays, plain.batch_size, drop_last=plain.drop_last, padded=padded)
    order = sampler.order()
    shards = [sampler.shard(order, rank, ranks, padded=padded) for rank in range(ranks)]
    if plain is not None and not padded:
        cuts = cut_without_padding(shards, plain.batch_size, drop_last=plain.drop_last)
        return [packing.pack([*each]) for each in cuts]
    batches = []
    try:
        for shard in shards:
            sampler.assign(shard)
            with forked_rng(progress.seed, sampler.epoch, 1):
                items = islice(index_sampler(loader), len(shard) + _SURPLUS) if shard else ()
                batches.append(packing.pack(list(map(copied, items))))
    finally:
        sampler.assign(None)
    return batches


def _numbered(shards: Sequence[Batches]) -> list[Integers]:
    ends = np.cumsum([len(shard) for shard in shards])
    return [np.arange(end - len(shard), end) for shard, end in zip(shards, ends, strict=True)]


def _in_turn(columns: Sequence[Integers]) -> Integers:
    """Each column's first entry, then each one's second, and so on."""
    turns = np.concatenate([np.arange(len(column)) for column in columns])
    return np.concatenate(columns)[np.argsort(turns, kind="stable")]


def draw_alone(loader: Loader, sampler: CohortSampler, progress: Progress, *, padded: bool) -> Drawn:
    """Every rank's batches, where they follow from the rank's shard and nothing else."""
    shards = _shard_batches(loader, sampler, progress, padded=padded)
    return Drawn(packing.join(shards), _numbered(shards))


def pooled(shards: Sequence[Batches], nominal: int) -> Drawn:
    """There may be more or fewer shards than the clock has ranks, and their lengths may be far apart."""
    numbers = _in_turn(_numbered(shards))
    return Drawn(packing.join(shards), [numbers[rank::nominal] for rank in range(nominal)])


def _combine(columns: Sequence[Integers], spares: Sequence[Integers], mode: str) -> Integers:
    """Join one rank's batches as Lightning's CombinedLoader would."""
    length = (min if mode == "min_size" else max)(map(len, columns))
    if mode == "max_size":
        return np.stack([np.r_[each, np.full(length - len(each), -1)] for each in columns], axis=1)
    cycled = [each if len(each) else spare for each, spare in zip(columns, spares, strict=True)]
    return np.stack([np.resize(each, length if all(map(len, cycled)) else 0) for each in cycled], axis=1)


def arrange(drawn: Sequence[Drawn], mode: str, limit: int | None, accumulate: int) -> EpochList:
    """Position `tick * nominal + rank` is what DDP's `rank` steps at that tick, until a rank's column runs out."""
    spares = [each.columns[0] for each in drawn]
    ranks = [_combine(own, spares, mode)[:limit] for own in zip(*(each.columns for each in drawn), strict=True)]
    steps = np.concatenate([np.arange(len(rows)) // accumulate * len(ranks) + r for r, rows in enumerate(ranks)])
    order = np.argsort(steps, kind="stable")
    bounds = np.r_[np.flatnonzero(np.diff(steps[order], prepend=-1)), len(order)]
    return EpochList([each.batches for each in drawn], np.concatenate(ranks)[order], bounds, max(map(len, ranks)))
