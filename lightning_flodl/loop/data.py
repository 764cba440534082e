"""Deals the script's training data: a DataLoader over a dataset with indices or over `Shards`, or a sequence."""

import copy
import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import cast

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..core.options import Settings
from ..core.protocol.messages import PATIENT
from ..data.lanes import AnyShards
from ..engine import signature
from ..engine.dealing import Dealing
from ..engine.loaders import dataloaders, description, own_sampler, sliced
from ..engine.loaders.batch_list import EpochList
from ..engine.loaders.dataloaders import Loader
from ..engine.loaders.dealer import Dealer, Limits, Pair, agree_on_list
from ..engine.loaders.leased import LeasedSources, has_shards
from ..engine.loaders.pooling import Endless
from ..engine.loaders.sampler import CohortSampler
from ..engine.loaders.sources import Dealt
from ..engine.progress import Basis, Extent, Progress
from ..rank.cohort import CohortHandle

Data = Loader | Sequence[object]
log = logging.getLogger(__name__)
_USE_SHARDS = (
    "Use a DataLoader over a dataset with indices. For a stream, use one over lightning_flodl.Shards(sources, read). "
    "If the loop draws its batches itself, pass range(number_of_batches)."
)


def _as_it_is(item: object) -> object:
    return item


def loader_for(data: object) -> Loader:
    """The loader that gives the batches of `data`. Data that cannot be dealt are refused."""
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return DataLoader(cast(Dataset[object], data), batch_size=None, collate_fn=_as_it_is)
    if not isinstance(data, DataLoader):
        raise TypeError(f"The batches of a {type(data).__name__} cannot be dealt to the ranks. {_USE_SHARDS}")
    if isinstance(data.dataset, IterableDataset) and not has_shards(data):
        raise TypeError(f"The stream {type(data.dataset).__name__} cannot be dealt to the ranks. {_USE_SHARDS}")
    if hasattr(data, "load_state_dict") and not has_shards(data):
        raise TypeError(f"A {type(data).__name__} keeps its own place. Use a plain DataLoader: the cohort keeps that.")
    return data


def _pair(loader: Loader, basis: Basis) -> Pair:
    """The loader to read from, and the sampler that draws its epochs. The script's own loader stays as it is."""
    if own_sampler.is_candidate(loader):
        loader, sampler = own_sampler.take_over(loader, basis)
    else:
        batches = dataloaders.plain_batch_sampler(loader)
        own = dataloaders.index_sampler(loader) if batches is None else batches.sampler
        if not _takes_each_once(own, loader):
            return loader, own_sampler.WholeEpoch(loader, basis)
        generator = getattr(own, "generator", None)
        seed = basis.sampler_seed if generator is None else generator.initial_seed() % 2**62
        injected = DistributedSampler[int](loader.dataset, 1, 0, shuffle=isinstance(own, RandomSampler))
        sampler = CohortSampler(injected, Basis(basis.nominal, basis.seed, seed), pads=True)
        loader = copy.copy(loader)
        vars(loader)["sampler"] = sampler
        if batches is not None:
            vars(loader)["batch_sampler"] = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    sampler.serve(0, basis.nominal, padded=True)
    return loader, sampler


def _takes_each_once(sampler: object, loader: Loader) -> bool:
    """Whether it is one of the two samplers that a DataLoader makes by itself, over all of the dataset."""
    is_plain = type(sampler) in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
    return is_plain and dataloaders.sized_len(sampler) == dataloaders.sized_len(loader.dataset)


def batches_per_epoch(data: object, basis: Basis) -> int:
    """The batches that each of the run's first ranks would have under DDP."""
    loader = loader_for(data)
    if not has_shards(loader):
        loader, sampler = _pair(loader, basis)
        if not isinstance(sampler, own_sampler.OwnShards):
            return len(loader)
        if sampler.batches < math.inf:
            return math.ceil(sampler.batches / basis.nominal)
    raise ValueError("These data do not state their length. Choose a number of steps, and pass it as max_steps.")


class TrainingData:
    """Makes the `source` of this rank's batches from the `given` data, and opens each epoch on it.

    Building it is a meeting of all ranks, at which they check that their data are the same.
    """

    source: Dealt | LeasedSources

    def __init__(
        self,
        given: object,
        cohort: CohortHandle,
        basis: Basis,
        dealing: Dealing,
        settings: Settings,
        micro_batch: int | None,
    ) -> None:
        self.given = given
        self._length = dataloaders.sized_len(getattr(given, "dataset", given))
        self._cohort = cohort
        self.dealing = dealing
        self._is_strict = "samples" not in settings.resilience.may_differ
        self.loader = loader = loader_for(given)
        if micro_batch is not None and (loader.batch_sampler is None or not dataloaders.iterates_plainly(loader)):
            raise ValueError(f"micro_batch={micro_batch} needs a plain DataLoader that collates samples into batches.")
        sampler = None
        if has_shards(loader):
            if settings.slices:
                sliced.refuse("a stream")
            beat = partial(cohort.link.pulse.beat, PATIENT)
            self.source = LeasedSources(loader, micro_batch, beat, lockstep=settings.sync)
        else:
            if settings.slices:
                sliced.check_cuttable([loader])
            loader, sampler = _pair(loader, basis)
            self.source = (sliced.Sliced if settings.slices else Dealt)([loader], micro_batch)
            self._dealer = Dealer(cohort, [(loader, sampler)], basis.nominal, Limits())
        self.signature = description.describe([loader], [sampler], settings.resilience.may_differ)
        if sampler is None:
            self.signature |= description.of_sources(cast(AnyShards, loader.dataset), settings.resilience.may_differ)
        signature.compare(cohort, self.signature)
        self._samples = self._compare_samples(loader, sampler)
        if isinstance(sampler, own_sampler.OwnShards):
            self._check_sampler(sampler, basis)

    def is_unchanged(self) -> bool:
        """Whether the given data still have their length, so that a later call can keep the loader's workers."""
        return self._length == dataloaders.sized_len(getattr(self.given, "dataset", self.given))

    def open(self, progress: Progress, *, resumed: bool) -> Extent:
        if resumed and not progress.finished:
            description.check_unchanged("The checkpoint", progress, self.signature, self._samples)
        progress.dataset = self.signature
        progress.samples = self._samples
        source = self.source
        if isinstance(source, LeasedSources):
            source.begin_epoch(progress)
            return Extent(math.inf, math.inf, math.inf, dealt=False)
        self._tell_samplers(progress.epoch)
        try:
            steps = self._dealer.begin(progress, padded=self.dealing.pads, resumed=resumed, strict=self._is_strict)
        except Endless:
            raise ValueError("The loader's sampler has no end. Give it a length, and pass max_steps.") from None
        source.steps = steps
        source.fit_ledger(progress)
        return Extent(len(steps), steps.batches, math.ceil(steps.batches / progress.accumulate), dealt=True)

    def join(self, progress: Progress) -> None:
        """Enter the running epoch. A joining rank does this alone."""
        description.check_unchanged("The cohort", progress, self.signature, self._samples)
        if isinstance(self.source, LeasedSources):
            self.source.begin_epoch(progress)
        else:
            self.source.steps = self._dealer.join(progress, padded=self.dealing.pads)

    def agree_on_list(self) -> None:
        if isinstance(self.source, Dealt):
            self.source.steps = agree_on_list(self._cohort, cast(EpochList, self.source.steps))

    def _tell_samplers(self, epoch: int) -> None:
        batches = self.loader.batch_sampler
        for sampler in (self.loader.sampler, batches, getattr(batches, "sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)

    def _compare_samples(self, loader: Loader, sampler: CohortSampler | None) -> dict[str, str]:
        own = description.fingerprint([loader], [sampler]) if self._is_strict else {}
        common = description.compare_samples(self._cohort, own, [loader.dataset], with_start=True)
        if own and not common and self._cohort.leads:
            log.warning(
                "flodl: the ranks' datasets hold different samples, and each index is trained on by one rank only. If "
                "the script gives each rank its own part, give each the whole dataset instead."
            )
        return common

    def _check_sampler(self, sampler: own_sampler.OwnShards, basis: Basis) -> None:
        if isinstance(sampler, own_sampler.WholeEpoch):
            is_sound = sampler.is_alike_on(self._cohort)
        else:
            is_sound = own_sampler.is_dealable(self.loader, self._cohort, basis)
        if not is_sound:
            raise ValueError(
                "The loader's sampler draws other samples on each rank, so no rank can take over another's. Let it "
                "draw the whole epoch, with the same seed on every rank: the cohort divides the batches."
            )
