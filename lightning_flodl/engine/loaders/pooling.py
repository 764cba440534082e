"""Pools the batches of a batch sampler of the user's own, which each rank runs over its own shard, as under DDP."""

import math
from collections.abc import Iterable
from itertools import islice

from ...data.randomness import forked_rng
from ...rank.cohort import CohortHandle
from . import packing
from .batch_list import Drawn, copied, pooled
from .dataloaders import Indices, Loader, index_sampler, sized_len
from .sampler import CohortSampler

# A sampler counts as endless once it has given both `_PASSES` passes over the data and `_LEAST_INDICES` indices,
# unless its length promises no more than `_MOST_INDICES`.
_PASSES = 4
_LEAST_INDICES = 2**16
_MOST_INDICES = 2**24


class ShardLost(Exception):
    """A rank died before it gave its batches. Every survivor raises this."""


class Endless(Exception):
    """A sampler goes on without end, so no list can hold the epoch. Every rank raises this."""


def take(batches: Iterable[Indices], most: float, samples: int) -> packing.Batches | None:
    taken: list[Indices] = []
    indices = 0
    enough = max(_PASSES * samples, _LEAST_INDICES)
    for batch in map(copied, islice(batches, None if most == math.inf else int(most))):
        taken.append(batch)
        indices += sized_len(batch) or 1
        if indices > enough and indices / len(taken) * most > _MOST_INDICES:
            return None
    return packing.pack(taken)


class Pool:
    """Collects the batches that one loader's batch sampler draws on each rank, so that any rank can run them.

    `most` is the number of batches at which Lightning would stop this rank's loader.
    """

    def __init__(self, cohort: CohortHandle, loader: Loader, sampler: CohortSampler, most: float) -> None:
        self._cohort = cohort
        self._loader = loader
        self._sampler = sampler
        self._most = most
        self._members = cohort.view.members
        self._ignores_shard = False

    def draw(self, seed: int, nominal: int) -> Drawn:
        shards = self._exchange(seed)
        if not self._ignores_shard and len(shards) > 1 and len({packing.digest([each]) for each in shards}) == 1:
            # It does not divide the data, so it counts on each rank having random numbers of its own.
            self._ignores_shard = True
            shards = self._exchange(seed)
        return pooled(shards, nominal)

    def _exchange(self, seed: int) -> list[packing.Batches]:
        sampler = self._sampler
        with forked_rng(seed, sampler.epoch, 1 + self._ignores_shard * sampler.rank):
            length = sized_len(self._loader)
            most = 0 if sampler.only_padding else min(self._most, math.inf if length is None else length)
            own = take(index_sampler(self._loader), most, sampler.samples)
        parts = self._cohort.exchange("the batches that each rank has drawn", own)
        if tuple(parts) != self._members:
            raise ShardLost
        shards = [part for part in parts.values() if part is not None]
        if len(shards) < len(parts):
            raise Endless
        return shards
