"""Shares an evaluation's samples out by speed, each sample once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ...core.pacing.cadence import finish_together
from ..lightning.loaders import Loader, plain_batch_sampler
from ..loaders.sampler import CohortSampler, sampler_of


def split(samples: int, batch_size: int, costs: Sequence[float]) -> list[range]:
    """A run of whole batches for each rank, and none empty. There must be a sample for each."""
    ranks = len(costs)
    size = batch_size if samples >= batch_size * ranks else 1
    counts = finish_together(-(-samples // size), dict(enumerate(costs)), dict.fromkeys(range(ranks), 1))
    ends = [min(samples, end * size) for end in accumulate(counts.values())]
    return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


@dataclass(frozen=True)
class Shareable:
    """A loader whose samples we may split as we like. `order` has those that DDP would evaluate, unpadded."""

    sampler: CohortSampler
    batch_size: int
    order: list[int]

    @classmethod
    def of(cls, loader: Loader, ddp_batches: float, ranks: int) -> Shareable | None:
        sampler = sampler_of(loader)
        batches = plain_batch_sampler(loader) if sampler is not None else None
        if sampler is None or batches is None or batches.drop_last or ddp_batches == math.inf:
            return None
        order = sampler.order()
        if ddp_batches < len(loader):
            order = order[: int(ddp_batches) * batches.batch_size * ranks]
        return cls(sampler, batches.batch_size, order) if len(order) >= ranks else None

    def part(self, rank: int, costs: Sequence[float], start: int = 0) -> list[int]:
        span = split(len(self.order) - start, self.batch_size, costs)[rank]
        return self.order[start + span.start : start + span.stop]

    def batches(self, samples: int) -> int:
        return -(-samples // self.batch_size)
