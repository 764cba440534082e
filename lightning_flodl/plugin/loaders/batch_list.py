"""The epoch's list: the batches that DDP would draw over all its ranks, grouped into optimizer steps."""

import hashlib
from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

from ..clock.progress import Progress
from ..lightning.loaders import Indices, Loader, index_sampler, plain_batch_sampler
from .sampler import CohortSampler, forked_rng

# A batch has an entry per loader: its indices, or None where a shorter loader has run out.
Batch = tuple[Indices | None, ...]
Step = list[Batch]
_T = TypeVar("_T")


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


def _shard_batches(loader: Loader, sampler: CohortSampler, seed: int, *, padded: bool) -> Sequence[Sequence[Indices]]:
    order, plain = sampler.order(), plain_batch_sampler(loader)
    shards = [sampler.shard(order, rank, padded=padded) for rank in range(sampler.num_replicas)]
    if plain is not None and not padded:
        return cut_without_padding(shards, plain.batch_size, drop_last=plain.drop_last)
    batches = []
    try:
        for shard in shards:
            sampler.assign(shard)
            with forked_rng(seed, sampler.epoch, 1):
                # A batch sampler may yield the same list again, refilled.
                items = index_sampler(loader) if shard else ()
                batches.append([list(item) if isinstance(item, list) else item for item in items])
    finally:
        sampler.assign(None)
    return batches


def _combine(per_loader: Sequence[Sequence[Indices]], spares: Sequence[Sequence[Indices]], mode: str) -> list[Batch]:
    """Join one rank's batches as Lightning's CombinedLoader would."""
    if mode == "min_size":
        return list(zip(*per_loader, strict=False))
    length = max(map(len, per_loader))
    if mode == "max_size":
        return [tuple(each[i] if i < len(each) else None for each in per_loader) for i in range(length)]
    cycled = [each or spare for each, spare in zip(per_loader, spares, strict=True)]
    return [tuple(each[i % len(each)] for each in cycled) for i in range(length if all(cycled) else 0)]


def draw(
    loaders: Sequence[tuple[Loader, CohortSampler]], mode: str, progress: Progress, limit: int | None, *, padded: bool
) -> list[Step]:
    """Position `tick * nominal + rank` is what DDP's `rank` steps at that tick, until a rank's shard runs out."""
    shards = [_shard_batches(loader, sampler, progress.seed, padded=padded) for loader, sampler in loaders]
    spares = [loader[0] for loader in shards]
    ranks = [cut(_combine(list(each), spares, mode)[:limit], progress.accumulate) for each in zip(*shards, strict=True)]
    return [steps[tick] for tick in range(max(map(len, ranks))) for steps in ranks if tick < len(steps)]


def digest(steps: Sequence[Step]) -> str:
    return hashlib.blake2b(repr(steps).encode(), digest_size=8).hexdigest()
