"""Deals the batches of a loader whose DistributedSampler the user has made, alone or in a wrapper.

Any rank can draw all the ranks' shards of such a sampler.
"""

import copy
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol, cast

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from ...data.randomness import forked_rng
from ...rank.cohort import CohortHandle
from ..progress import Basis
from . import dataloaders, packing
from .batch_list import Drawn, pooled
from .pooling import Endless, take
from .sampler import CohortSampler

# The sign for equal steps that such a sampler may give.
IN_ORDER = "the script shards its samples without shuffling, so a rank may need its batches in order"
_DEPTH = 3


class Sharding(Protocol):
    """A sampler that picks its shard by `rank` and `num_replicas`, as a DistributedSampler does."""

    rank: int
    num_replicas: int


def _sharding(holder: object, depth: int = _DEPTH) -> Sharding | None:
    names = getattr(holder, "__dict__", {})
    if isinstance(names.get("rank"), int) and isinstance(names.get("num_replicas"), int):
        return cast(Sharding, holder)
    inner = (each for name, each in names.items() if "sampler" in name.lower() or "Sampler" in type(each).__name__)
    return next(filter(lambda each: each is not None, (_sharding(each, depth - 1) for each in inner if depth)), None)


def _is_plain(loader: dataloaders.Loader) -> bool:
    sampler = getattr(dataloaders.plain_batch_sampler(loader), "sampler", None)
    return type(sampler) is DistributedSampler and not sampler.drop_last


class OwnShards(CohortSampler):
    """Draws every rank's batches from the user's own sampler, each from a copy that is given that rank.

    The loader keeps its sampler, and this object stands beside it.
    """

    def __init__(self, loader: dataloaders.Loader, basis: Basis) -> None:
        super().__init__(DistributedSampler(loader.dataset, 1, 0), basis, pads=True)
        self._loader = loader
        self._batches = dataloaders.index_sampler(loader)
        self._sharding = cast(Sharding, _sharding(self._batches))
        self.user_sampler = cast(Iterable[int], self._sharding)

    @property
    def batches(self) -> float:
        """The number of batches of all ranks together."""
        length = dataloaders.sized_len(self._batches)
        return math.inf if length is None else length * self._sharding.num_replicas

    def shards(self, *, trial: bool) -> list[packing.Batches]:
        """Each rank's batches, in rank order.

        Unless it is a `trial`, this rank's are drawn last and from the sampler itself, which may keep a state.
        """
        drawn = {}
        own = self._sharding.rank
        for rank in sorted(range(self._sharding.num_replicas), key=own.__eq__):
            batches = self._batches
            if trial or rank != own:
                batches = self._copy()
                cast(Sharding, _sharding(batches)).rank = rank
            drawn[rank] = self._draw_from(batches)
        return [drawn[rank] for rank in sorted(drawn)]

    def draw(self, seed: int, nominal: int) -> Drawn:
        return pooled(self.shards(trial=False), nominal)

    def _copy(self) -> Iterable[dataloaders.Indices]:
        return copy.deepcopy(self._batches, {id(self._loader.dataset): self._loader.dataset})

    def _draw_from(self, batches: Iterable[dataloaders.Indices]) -> packing.Batches:
        with forked_rng(self._run_seed, self.epoch, 1):
            length = dataloaders.sized_len(batches)
            taken = take(batches, math.inf if length is None else length, self.samples)
        if taken is None:
            raise Endless
        return taken


class WholeEpoch(OwnShards):
    """Draws an epoch from a sampler or a batch sampler that was written for one process, and so is not sharded."""

    def __init__(self, loader: dataloaders.Loader, basis: Basis) -> None:
        super().__init__(loader, basis)
        self.user_sampler = getattr(self._batches, "sampler", cast(Iterable[int], self._batches))

    @property
    def batches(self) -> float:
        length = dataloaders.sized_len(self._batches)
        return math.inf if length is None else length

    def shards(self, *, trial: bool) -> list[packing.Batches]:
        return [self._draw_from(self._copy() if trial else self._batches)]

    def is_alike_on(self, cohort: CohortHandle) -> bool:
        """Whether rank 0's draw may stand for all: it is the one that each rank makes, or it has every sample."""
        digest = ""
        is_whole = False
        with suppress(Exception):  # It cannot be copied, or has no end, which shows when it is drawn.
            (drawn,) = self.shards(trial=True)
            digest = packing.digest([drawn])
            is_whole = packing.has_each_once(drawn, self.samples)
        digests = set(cohort.exchange("the sampler's draws", digest).values())
        return cohort.agree("the verdict on the sampler", is_whole or len(digests) == 1)


def keeps_order(loader: dataloaders.Loader) -> bool:
    """Whether the script shards its samples and does not shuffle them."""
    return not getattr(_sharding(dataloaders.index_sampler(loader)), "shuffle", True)


def is_candidate(loader: dataloaders.Loader) -> bool:
    if isinstance(loader.dataset, IterableDataset) or hasattr(loader, "load_state_dict"):
        return False
    sized = dataloaders.sized_len(loader.dataset) is not None
    return sized and dataloaders.iterates_plainly(loader) and _sharding(dataloaders.index_sampler(loader)) is not None


def is_dealable(loader: dataloaders.Loader, cohort: CohortHandle, basis: Basis) -> bool:
    """Whether all ranks draw the same shards. Those are then the true ones, since each rank's own is among them."""
    sharding = cast(Sharding, _sharding(dataloaders.index_sampler(loader)))
    form = ""
    if (sharding.rank, sharding.num_replicas) == (cohort.rank, cohort.size) and not cohort.joining:
        with suppress(Exception):  # It cannot be copied, or has no end.
            shards = [] if _is_plain(loader) else OwnShards(loader, basis).shards(trial=True)
            seed = getattr(sharding, "seed", None)
            form = f"{dataloaders.sized_len(loader.dataset)} samples, seed {seed}, {packing.digest(shards)}"
    alike = set(cohort.exchange("the sampler's shards", form).values()) == {form}
    return cohort.agree("the verdict on the sampler", alike and bool(form))


def take_over(loader: dataloaders.Loader, basis: Basis) -> tuple[dataloaders.Loader, CohortSampler]:
    """Returns the loader to use and its CohortSampler.

    A plain DistributedSampler is replaced, in a copy of the loader, as Lightning's own is.
    """
    if not _is_plain(loader):
        return loader, OwnShards(loader, basis)
    batches = cast(BatchSampler, dataloaders.plain_batch_sampler(loader))
    own = cast(DistributedSampler[int], batches.sampler)
    sampler = CohortSampler(copy.copy(own), Basis(basis.nominal, basis.seed, own.seed), pads=True)
    loader = copy.copy(loader)
    vars(loader).update(sampler=sampler, batch_sampler=BatchSampler(sampler, batches.batch_size, batches.drop_last))
    return loader, sampler
