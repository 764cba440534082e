"""Defines the sampler that takes the place of a DistributedSampler, and can give any rank's shard."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from ...data.randomness import forked_rng
from ..progress import Basis
from .dataloaders import index_sampler


def sampler_seed() -> int:
    """The seed of the shuffle: 0 as in torch's DistributedSampler, unless Lightning's `seed_everything` has set one."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class CohortSampler(DistributedSampler[int]):
    """A DistributedSampler that yields DDP's shard for this rank, unless it is assigned other indices.

    `order` gives the whole epoch, without padding. `user_sampler` is the script's own, if `injected` wraps one.
    """

    def __init__(
        self, injected: DistributedSampler[int], basis: Basis, *, pads: bool, user_sampler: Iterable[int] | None = None
    ) -> None:
        injected.seed = basis.sampler_seed
        vars(self).update(vars(injected))
        self.pads = pads
        self.only_padding = False
        self.user_sampler = user_sampler
        self._run_seed = basis.seed
        self._assigned: tuple[Callable[[], Iterator[int]], int] | None = None
        self._whole = injected
        injected.num_replicas = 1
        injected.rank = 0

    @property
    def samples(self) -> int:
        return len(cast(Sized, self.dataset))

    @property
    def generator_in_use(self) -> torch.Generator | None:
        generator = getattr(self.user_sampler, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    def serve(self, rank: int, ranks: int, *, padded: bool) -> None:
        """Yield the shard of `rank` among `ranks` from now on.

        Lightning refuses an empty loader, so a rank that is left with no sample shows it the padding.
        """
        self.only_padding = not padded and rank >= self.samples
        self.rank = rank
        self.num_replicas = ranks
        self.pads = padded or self.only_padding
        self.num_samples = len(self)
        self.total_size = -(-self.samples // ranks) * ranks if padded else self.samples

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._whole.set_epoch(epoch)

    def assign(self, indices: Sequence[int] | None, lazily: Callable[[], Iterator[int]] | None = None) -> None:
        """Yield these indices in place of the shard, or with None the shard again.

        With `lazily`, that function yields the indices, and `indices` is only an estimate that gives the length.
        """
        self._assigned = None if indices is None else (lazily or indices.__iter__, len(indices))

    def order(self) -> list[int]:
        self._whole.num_samples = self._whole.total_size = self.samples
        with forked_rng(self._run_seed, self.epoch):
            return list(self._whole)

    def permutation(self) -> NDArray[np.int64]:
        """`order` with no Python object per sample, if there is no `user_sampler`."""
        if not self.shuffle:
            return np.arange(self.samples)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return torch.randperm(self.samples, generator=generator).numpy()

    def shard(self, order: list[int], rank: int, ranks: int, *, padded: bool) -> list[int]:
        if padded and order:
            padding = -len(order) % ranks
            order = order + (order * (padding // len(order) + 1))[:padding]
        return order[rank::ranks]

    def __iter__(self) -> Iterator[int]:
        if self._assigned is not None:
            return self._assigned[0]()
        return iter(self.shard(self.order(), self.rank, self.num_replicas, padded=self.pads))

    def __len__(self) -> int:
        if self._assigned is not None:
            return self._assigned[1]
        size = self.samples
        return -(-size // self.num_replicas) if self.pads else len(range(self.rank, size, self.num_replicas))


def sampler_of(loader: object) -> CohortSampler | None:
    """The loader's CohortSampler. It has none if it streams, or if the user shards it."""
    if not isinstance(loader, torch.utils.data.DataLoader):
        return None
    batches = index_sampler(loader)
    candidates = (loader.sampler, batches, *getattr(batches, "__dict__", {}).values())
    return next((each for each in candidates if isinstance(each, CohortSampler)), None)
