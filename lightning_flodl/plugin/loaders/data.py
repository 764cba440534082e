"""Decides whether the training data of a `fit` can be dealt, and gives each epoch its source and its length."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from lightning_utilities.core.rank_zero import rank_zero_info

from ...core.cohort.handshake import SOURCES
from ...core.options import Settings
from ...core.pacing.ledger import LedgerState, Reading
from ...core.protocol.messages import PATIENT
from ...data.randomness import borrowed_rng, rng_states
from ...data.shards import Shards
from ...engine import signature
from ...engine.dealing import Dealing
from ...engine.loaders import dataloaders, description, own_sampler, sliced
from ...engine.loaders.batch_list import EpochList
from ...engine.loaders.dealer import Dealer, Limits, agree_on_list
from ...engine.loaders.leased import LeasedSources, has_shards
from ...engine.loaders.pooling import Endless, ShardLost
from ...engine.loaders.sampler import CohortSampler, sampler_of
from ...engine.loaders.sources import Dealt, Source
from ...engine.overrides import Overrides
from ...engine.progress import Extent, FitState, Progress
from ...rank.cohort import CohortHandle
from ..lightning import loaders
from ..lightning.other_trainers import another_is_running
from ..lightning.train_loop import TrainLoop
from ..patches.script import following
from ..patches.trainer.fit_loop import put_off_interval_check
from .rank_streams import RankStreams
from .streams import Stream


class TrainingData:
    """Follows Lightning's set-up of a fit's training loaders, and makes the `source` of this rank's batches.

    `loaded_in` is the epoch in which the loaders were last due. `lengths` are those of the ranks' own streams.
    """

    _dealer: Dealer

    def __init__(self, loop: TrainLoop, cohort: CohortHandle, state: FitState, settings: Settings) -> None:
        self.source: Source | None = None
        self.lengths: list[float] = []
        self.rank_streams = RankStreams(loop, cohort, allow_data_loss=settings.resilience.allow_data_loss)
        self.signature: dict[str, str] = {}
        self.rng_before_iter: torch.Tensor | None = None
        self.loop = loop
        self._trainer = loop.trainer
        self._cohort = cohort
        self._state = state
        self.loaded_in = 0
        self.reloads = bool(loop.trainer.reload_dataloaders_every_n_epochs)
        self.dealing = Dealing(settings, cohort, rank_zero_info)
        self._is_lockstep = settings.sync
        self._exempt = settings.resilience.may_differ
        self._made: list[tuple[dataloaders.Loader, CohortSampler | None]] = []
        self._muting = Overrides()
        self._dealable: dict[int, bool] = {}
        self._beat = partial(cohort.link.pulse.beat, PATIENT)
        self._loaded_for: tuple[int, ...] = ()
        self._samples: dict[str, str] = {}
        self._randomness = ""
        self._owed_randomness = ""
        self._stated = 0.0
        self._resharded = False
        loop.callbacks.overrides.callback(setattr, Shards, "epoch_seed", Shards.epoch_seed)

    @property
    def _padded(self) -> bool:
        return self.dealing.pads

    def load_as_for(self, progress: Progress) -> None:
        """The next loaders are for an epoch that has begun, so they get the random numbers that its own had."""
        self._owed_randomness = progress.loader_rng

    @contextmanager
    def loading(self, due: bool) -> Iterator[None]:
        """Encloses Lightning's set-up of the loaders. If these are not `due`, they must equal those they replace."""
        cohort = self._cohort
        dealt = isinstance(self.source, Dealt)
        own = rng_states()
        if self._owed_randomness or not dealt:
            self._randomness = self._owed_randomness or own
            self._owed_randomness = ""
        elif due:
            self._randomness = cohort.share("the random generators' states", lambda: own)
        self.loaded_in = self._trainer.current_epoch if due else self.loaded_in
        self._resharded = dealt and not due
        self._seed_shards()
        with borrowed_rng(self._randomness), self._muting:
            if isinstance(self._validation_interval, int):
                put_off_interval_check(self._trainer, self._muting)
            yield

    @contextmanager
    def requesting(self) -> Iterator[None]:
        self.rank_streams.asked = False
        with following.noting(partial(setattr, self.rank_streams, "asked", True)):
            yield

    def shard(self, sampler: CohortSampler, loader: dataloaders.Loader) -> None:
        """Give `sampler` its shard, before Lightning hands it to a new batch sampler, which may read it at once."""
        cohort = self._cohort
        nominal = self._state.basis.nominal
        if dataloaders.has_own_batch_sampler(loader):
            sampler.serve(cohort.rank, cohort.size, padded=self._padded)
        else:
            sampler.serve(cohort.rank % nominal, nominal, padded=True)

    def prepared(self, loader: dataloaders.Loader, injected: CohortSampler | None) -> dataloaders.Loader:
        sampler = injected or sampler_of(loader)
        number = len(self._made)
        basis = self._state.basis
        if sampler is None and own_sampler.is_candidate(loader):
            if number not in self._dealable:  # Later ones may have been made for ranks that are gone.
                self._dealable[number] = own_sampler.is_dealable(loader, self._cohort, basis)
            if self._dealable[number]:
                if own_sampler.keeps_order(loader):
                    self.dealing.notice(own_sampler.IN_ORDER)
                loader, sampler = own_sampler.take_over(loader, basis)
                self.shard(sampler, loader)
        self._made.append((loader, sampler))
        if sampler is not None or has_shards(loader):  # Lightning starts to iterate before any plan exists.
            self._muting.enter_context(dataloaders.muted(loader))
        return loader

    def loaded(self) -> None:
        """Lightning has set up new loaders."""
        trainer = self._trainer
        cohort = self._cohort
        fetcher = self.loop.fetcher
        combined = fetcher.combined_loader
        made = {id(each): s for each, s in self._made}
        self._made = []
        samplers = [made.get(id(loader)) for loader in combined.flattened]
        pairs = [(loader, s) for loader, s in zip(combined.flattened, samplers, strict=True) if s is not None]
        muted = bool(pairs) or any(map(has_shards, combined.flattened))
        leased = len(samplers) == 1 and muted and not pairs and not loaders.fetches_itself(fetcher)
        self.close()
        if muted:
            loaders.stop_fetcher(fetcher)
        self._muting.close()
        self._loaded_for = () if cohort.joining else cohort.view.members
        self.signature = description.describe(combined.flattened, samplers, self._exempt)
        self.signature |= description.of_sources(combined.flattened[0].dataset, self._exempt) if leased else {}
        signature.compare(cohort, self.signature | {"accumulate_grad_batches": str(trainer.accumulate_grad_batches)})
        datasets = [loader.dataset for loader, _ in pairs]
        prints = {} if "samples" in self._exempt else description.fingerprint(combined.flattened, samplers)
        self._samples = description.compare_samples(cohort, prints, datasets, with_start=not self.reloads)
        is_dealt = len(pairs) == len(samplers) and not loaders.fetches_itself(fetcher)
        if self.dealing.slices:
            self.check_cuttable(combined.flattened, is_dealt=is_dealt)
        if self._dealable:
            signs = cohort.exchange("the loaders' signs", self.dealing.seen if is_dealt else "").values()
            self.dealing.seen = ""
            self.dealing.agree(signs)
        if is_dealt:
            if self.rng_before_iter is not None:
                torch.set_rng_state(self.rng_before_iter)  # Our first iterator draws the seed that DDP's would.
            kind = sliced.Sliced if self.dealing.slices else Dealt
            self.source = kind(combined.flattened, self._state.micro_batch)
            limits = Limits(
                loaders.combination(combined), trainer.limit_train_batches, lambda: trainer.num_training_batches
            )
            self._dealer = Dealer(cohort, pairs, self._state.basis.nominal, limits)
            if self._dealer.pools:
                self._stated = cohort.agree("the epoch's length", self._steadied(self._dealer.length))
                self._set_length(self._stated)
            return self._restore_interval()
        if leased:
            (loader,) = combined.flattened
            self.source = LeasedSources(loader, self._state.micro_batch, self._beat, lockstep=self._is_lockstep)
            return self._restore_interval()
        ours = {id(loader) for loader, sampler in pairs if not isinstance(sampler, own_sampler.OwnShards)}
        self.rank_streams.check_follows([each for each in combined.flattened if id(each) not in ours])
        for loader, sampler in pairs:
            if not dataloaders.has_own_batch_sampler(loader):
                sampler.serve(cohort.rank, cohort.size, padded=True)
        self.source = self._own_stream(started=not muted)
        lengths = self._lengths(trainer.num_training_batches)
        if len(set(lengths)) > 1:
            self._set_length(math.inf if math.inf in lengths else -(-sum(lengths) // len(lengths)))
        self._restore_interval()

    def reshard(self) -> None:
        """Streams and batch samplers were sharded for the ranks of their time, so a changed cohort asks again."""
        self._seed_shards()
        sharded = isinstance(self.source, Stream) or (isinstance(self.source, Dealt) and self._dealer.pools)
        if sharded and self._loaded_for != self._cohort.view.members and not self._cohort.joining:
            self.loop.drop_data()

    def open(self, progress: Progress, *, resumed: bool) -> Extent:
        self._owed_randomness = ""
        if resumed and not progress.finished:
            description.check_unchanged("The checkpoint", progress, self.signature, self._samples)
        from_ddp = progress.ledger.done > 0 and not progress.dataset
        had_sources = SOURCES in progress.dataset
        progress.dataset = self.signature
        progress.samples = self._samples
        while isinstance(self.source, Dealt):
            try:
                return self._deal(self.source, progress, resumed=resumed)
            except ShardLost:
                self._cohort.meet("before the loaders are made anew", regroup=True)
                self.loop.drop_data()
                self._trainer.fit_loop.setup_data()
            except Endless:
                if self.dealing.slices:
                    sliced.refuse("a sampler that has no end")
                self.source = self._own_stream(started=False)
        if isinstance(self.source, LeasedSources):
            return self._lease(self.source, progress, foreign=progress.ledger.done > 0 and not had_sources)
        return self._stream(progress, from_ddp=from_ddp)

    def join(self, progress: Progress, extent: Extent) -> None:
        """Enter the running epoch. A joining rank does this alone, from the cohort's `progress`."""
        description.check_unchanged("The cohort", progress, self.signature, self._samples)
        if isinstance(self.source, Dealt) and extent.dealt:
            self.source.steps = self._dealer.join(progress, padded=self._padded)
            return
        if isinstance(self.source, LeasedSources):
            return self.source.begin_epoch(progress)
        if isinstance(self.source, Dealt):
            self.source = self._own_stream(started=False)
        cast(Stream, self.source).begin_epoch(progress, None, None, None)

    def agree_on_list(self) -> None:
        if isinstance(self.source, Dealt):
            self.source.steps = agree_on_list(self._cohort, cast(EpochList, self.source.steps))

    def close(self) -> None:
        if self.source is not None:
            self.source.close()

    def check_cuttable(self, given: Sequence[dataloaders.Loader], *, is_dealt: bool) -> None:
        if loaders.fetches_itself(self.loop.fetcher):
            sliced.refuse("a `training_step` that takes `dataloader_iter`", "Let it take a batch")
        if not is_dealt:
            sliced.refuse("a stream, or of a loader that keeps its own state or sharding")
        sliced.check_cuttable(given)

    def _seed_shards(self) -> None:
        seed = self._state.basis.seed + self._trainer.current_epoch
        Shards.epoch_seed = lambda: None if another_is_running() else seed

    @property
    def _validation_interval(self) -> float | None:
        """Lightning does not set it if it is a time."""
        return getattr(self._trainer, "val_check_interval", None)

    def _restore_interval(self) -> None:
        trainer = self._trainer
        interval = self._validation_interval
        if not isinstance(interval, int):
            return
        trainer.val_check_batch = interval
        batches = trainer.num_training_batches
        checked = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches
        if checked and 0 < batches < interval and self._cohort.size <= self._state.basis.nominal:
            raise ValueError(
                f"`val_check_interval` ({interval}) must be less than or equal to the number of the training batches "
                f"({batches}). To count it across epochs, set `check_val_every_n_epoch=None`."
            )

    def _lengths(self, own: float) -> list[float]:
        return list(self._cohort.exchange("the streams' lengths", own).values())

    def _set_length(self, batches: float) -> None:
        trainer = self._trainer
        interval = self._validation_interval
        trainer.fit_loop.max_batches = batches
        if isinstance(interval, float):
            trainer.val_check_batch = batches if batches == math.inf else max(1, int(batches * interval))

    def _steadied(self, batches: float) -> float:
        """Keeps the epoch's earlier length, if `batches` differs only a little and the cohort has another size.

        Other ranks' shards end in other short batches, which must not move the clock that schedulers were set by.
        """
        size = self._cohort.size
        earlier = self._state.progress
        known = earlier.batches if earlier and earlier.batches else self._stated
        close = batches < math.inf and abs(known - batches) <= size + batches / 20
        return known if known and batches and close and size != self._state.basis.nominal else batches

    def _deal(self, source: Dealt, progress: Progress, *, resumed: bool) -> Extent:
        strict = "samples" not in self._exempt
        steps = source.steps = self._dealer.begin(progress, padded=self._padded, resumed=resumed, strict=strict)
        if self._dealer.is_in_order(steps, progress.nominal):
            self.dealing.agree([own_sampler.IN_ORDER])
        if offsets := progress.ledger.offsets:  # In releases up to 0.2.0, each rank kept the shard of its own sampler.
            if progress.readers or (self._dealer.pools and progress.ledger.cursor != self._cohort.size):
                self.rank_streams.refuse_to_resume(progress)
            done = (n + k * progress.nominal for n, offset in offsets for k in range(-(-offset // progress.accumulate)))
            progress.ledger = LedgerState().including([position for position in done if position < len(steps)])
        if progress.ledger.cursor > len(steps):  # A place from DDP, whose list is padded.
            progress.ledger = LedgerState(len(steps), len(steps))
        source.fit_ledger(progress)
        self._check_divided(progress)
        progress.loader_rng = self._randomness if self.reloads else ""
        if self._dealer.pools:
            progress.batches = progress.batches or int(self._steadied(steps.batches))
            if isinstance(self._validation_interval, float) and self._validation_interval == 1:
                self._trainer.val_check_batch = max(1, progress.batches)  # The stated length may be wrong.
        batches = progress.batches or steps.batches
        return Extent(len(steps), batches, -(-batches // progress.accumulate), dealt=True)

    def _check_divided(self, progress: Progress) -> None:
        resharded = self._resharded
        self._resharded = False
        earlier = self._state.progress
        if resharded and earlier and earlier.divided and not progress.divided:
            raise RuntimeError(
                f"Ranks have come or gone, and the batch samplers of the {self._cohort.size} that there are now no "
                "longer divide the samples among them. Read the rank and the world size in the batch sampler or in "
                "`train_dataloader`, and keep neither from `setup`. A resume works as it is."
            )

    def _own_stream(self, *, started: bool) -> Stream:
        return Stream(self.loop.fetcher, self._beat, started=started)

    def _lease(self, source: LeasedSources, progress: Progress, *, foreign: bool) -> Extent:
        if foreign and not (progress.finished or self.rank_streams.allowed):
            raise ValueError(
                f"The checkpoint stands in the middle of epoch {progress.epoch}, and has no offsets for the sources of "
                "`Shards`: it was written with other data or another strategy. Resume from an epoch's end, or begin "
                "the sources again with Resilience(allow_data_loss=True)."
            )
        if foreign:
            progress.ledger = LedgerState(progress.ledger.done)
        source.begin_epoch(progress)
        batches = self._trainer.num_training_batches
        ticks = batches if batches == math.inf else -(-batches // progress.accumulate)
        return Extent(ticks * progress.nominal, batches, ticks, dealt=False)

    def _stream(self, progress: Progress, *, from_ddp: bool) -> Extent:
        batches = self._trainer.num_training_batches
        if from_ddp:  # Every rank has got as far.
            reads = tuple((number, progress.validated, False) for number in range(progress.nominal))
            progress.ledger = LedgerState().after(progress.ledger.done, Reading(reads))
        lengths = self.lengths = self.rank_streams.begin(cast(Stream, self.source), progress, self._loaded_for)
        if batches == math.inf:
            has_other_end = self._trainer.max_steps >= 0 or bool(self.loop.callbacks.of("Timer"))
            self.dealing.streams_end = progress.epoch > 0 or not has_other_end
            return Extent(math.inf, math.inf, math.inf, dealt=False)
        ticks = -(-batches // progress.accumulate)
        # Streams that the Trainer does not limit are read to their ends, however unequal they are.
        whole = sum(lengths) <= batches * len(lengths)
        steps = sum(-(-int(each) // progress.accumulate) for each in lengths) if whole else ticks * progress.nominal
        return Extent(steps, batches, ticks, dealt=False)
