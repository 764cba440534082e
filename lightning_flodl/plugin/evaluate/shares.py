"""Decides which rank evaluates which batches: DDP's shards or shares by speed, and those of a rank that is lost."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from ...core.pacing.cadence import finish_together
from ...engine.loaders.batch_list import cut
from ...engine.loaders.dataloaders import Indices, plain_batch_sampler, shard_batches
from ...engine.loaders.sampler import CohortSampler, sampler_of
from ...rank.cohort import CohortHandle, RankLost
from ..lightning.eval_loop import EvalLoop, Further


def split(order: Sequence[int], batch_size: int, costs: Sequence[float]) -> list[list[int]]:
    """Split the samples into whole batches for each rank, by the ranks' `costs`, and leave no share empty.

    Data are often in class order, so every share spans all of them.
    """
    size = batch_size if len(order) >= batch_size * len(costs) else 1
    counts = finish_together(-(-len(order) // size), dict(enumerate(costs)), dict.fromkeys(range(len(costs)), 1))
    sizes = np.diff(np.minimum(len(order), np.cumsum([0, *counts.values()]) * size))
    places = np.concatenate([(np.arange(each) + 0.5) / each for each in sizes])
    owners = np.repeat(np.arange(len(costs)), sizes)[np.argsort(places, kind="stable")]
    return [[order[at] for at in np.flatnonzero(owners == rank).tolist()] for rank in range(len(costs))]


class Shares:
    """Assigns the samples of one evaluation to the ranks, and deals out those of a rank that is lost.

    The evaluation starts on DDP's shards, and ranks keep the numbers that they had then.
    """

    def __init__(self, loop: EvalLoop, cohort: CohortHandle) -> None:
        self.lost = False
        self._loop = loop
        self._member = cohort.member
        self._rank = cohort.rank
        self._members = cohort.view.members
        self._living = {member: cohort.name(member) for member in self._members}
        # For each loader: its sampler, batch size and samples, and once they are split, each rank's part.
        self._offered: list[tuple[CohortSampler, int, list[int]]] = []
        self._parts: list[list[list[int]]] = []
        self._inherited: dict[int, Further] = {member: [] for member in self._members}
        self._waiting: Further = []
        for loader in loop.combined.flattened:
            if (sampler := sampler_of(loader)) is not None:
                sampler.assign(None)
        loop.set_batches(loop.ddp_batches)

    def offer(self) -> list[int]:
        """How many samples DDP would evaluate of each loader, unpadded, if we may split them all as we like."""
        for loader, limit in zip(self._loop.combined.flattened, self._loop.ddp_batches, strict=True):
            sampler = sampler_of(loader)
            batches = plain_batch_sampler(loader) if sampler is not None and self._loop.sequential else None
            if sampler is None or batches is None or batches.drop_last or limit == math.inf:
                return []
            sampler.set_epoch(self._loop.loop.trainer.current_epoch)  # Lightning does that only after this.
            order = sampler.order()[: int(limit) * batches.batch_size * len(self._members)]
            if len(order) < len(self._members):
                return []
            self._offered.append((sampler, batches.batch_size, order))
        return [len(order) for _, _, order in self._offered]

    def split(self, costs: Sequence[float], probed: int = 0) -> None:
        """Share out each loader's samples by the ranks' `costs`. Each rank has run `probed` of the first loader's."""
        ranks = len(costs)
        self._parts = []
        counts = []
        for sampler, size, order in self._offered:
            head = 0 if self._parts else probed * ranks
            parts = [order[rank:head:ranks] + rest for rank, rest in enumerate(split(order[head:], size, costs))]
            self._parts.append(parts)
            sampler.assign(parts[self._rank])
            counts.append(math.ceil(len(parts[self._rank]) / size))
        self._loop.set_batches(counts, running=bool(probed))

    def probe(self, batches: int, costs: Callable[[], list[float]]) -> None:
        """With no speeds known, every rank times a few batches, and the rest are shared out by that."""
        (sampler, size, order) = self._offered[0]
        ranks = len(self._members)

        def indices() -> Iterator[int]:
            yield from order[self._rank : batches * size * ranks : ranks]
            self.split(costs(), batches * size)
            yield from self._parts[0][self._rank][batches * size :]

        if len(order) >= 4 * batches * size * ranks:
            sampler.assign(self._parts[0][self._rank], indices)

    def inherit(self, living: Collection[int], *, in_step: bool) -> bool:
        """Deal out the batches of the ranks that are gone, and return whether any are gone.

        With `in_step` the batches make collective calls, so no other rank can run them.
        """
        gone = [member for member in self._living if member not in living]
        orphans = []
        for member in gone:
            name = self._living.pop(member)
            numbers = range(len(self._loop.combined.flattened))
            own = [self._batches(number, self._members.index(member)) for number in numbers]
            if in_step or self._loop.predicts or None in own:
                raise RankLost(f"{name} was lost in an evaluation, and no other rank can run its batches.")
            orphans += [(number, batch) for number in numbers for batch in own[number] or ()] + self._inherited[member]
        for turn, member in enumerate(living):
            self._inherited[member] += orphans[turn :: len(living)]
            self._waiting += orphans[turn :: len(living)] if member == self._member else []
        self.lost |= bool(gone)
        return bool(gone)

    def take_inherited(self) -> Further:
        """Take the inherited batches that are due, which are those of the loaders that have ended."""
        due = [each for each in self._waiting if each[0] <= self._loop.loader]
        self._waiting = [each for each in self._waiting if each[0] > self._loop.loader]
        return due

    def _batches(self, number: int, rank: int) -> Sequence[Indices] | None:
        if self._parts:
            return cut(self._parts[number][rank], self._offered[number][1])
        loader = self._loop.combined.flattened[number]
        limit = self._loop.ddp_batches[number]
        return shard_batches(loader, rank, limit) if self._loop.sequential else None
