"""The training data of one `fit`: whether it can be dealt, and each epoch's source and length."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch

from ...core.options import Settings
from ...core.pacing.ledger import LedgerState
from ...rank.cohort import Cohort, Record
from ..clock.progress import Extent, FitState, Progress
from ..lightning import loaders
from ..lightning.overrides import Overrides
from ..lightning.train_loop import TrainLoop
from ..sync import signature
from . import description
from .batch_list import EpochList
from .dealer import Dealer, agree_on_list
from .pooling import Endless, ShardLost
from .randomness import borrowed_rng, rng_states
from .sampler import CohortSampler, sampler_of
from .sources import Dealt, Stream


class StreamLength(Record):
    batches: float


class StatedLength(Record):
    batches: float


class LoaderRandomness(Record):
    states: str


class Resharding(Record):
    """The ranks are numbered anew before they ask for their loaders again."""


class TrainingData:
    """`loaded_in` is the epoch in which the loaders were last due."""

    _dealer: Dealer

    def __init__(self, loop: TrainLoop, cohort: Cohort, state: FitState, settings: Settings) -> None:
        self.source: Dealt | Stream | None = None
        self.signature: dict[str, str] = {}
        self.rng_before_iter: torch.Tensor | None = None
        self.loop, self._trainer, self._cohort, self._state = loop, loop.trainer, cohort, state
        self.loaded_in, self.reloads = 0, bool(loop.trainer.reload_dataloaders_every_n_epochs)
        self._padded, self._exempt = settings.sync, settings.resilience.may_differ
        self._made: list[tuple[loaders.Loader, CohortSampler | None]] = []
        self._muting = Overrides()
        self._loaded_for: tuple[int, ...] = ()
        self._samples: dict[str, str] = {}
        self._randomness = self._owed_randomness = ""
        self._stated, self._resharded = 0.0, False

    def load_as_for(self, progress: Progress) -> None:
        """The next loaders are for an epoch that has begun, so they get the random numbers that its own had."""
        self._owed_randomness = progress.loader_rng

    @contextmanager
    def loading(self, due: bool) -> Iterator[None]:
        """While Lightning asks for the loaders. If these are not `due`, they replace ones that must stay the same."""
        cohort, dealt, own = self._cohort, isinstance(self.source, Dealt), LoaderRandomness(rng_states())
        if self._owed_randomness or not dealt:
            self._randomness, self._owed_randomness = self._owed_randomness or own.states, ""
        elif due:
            self._randomness = cohort.share(LoaderRandomness, lambda: own).states
        self.loaded_in = self._trainer.current_epoch if due else self.loaded_in
        self._resharded = dealt and not due
        with borrowed_rng(self._randomness), self._muting:
            if isinstance(self._validation_interval, int):
                # Lightning would hold it against this rank's shard, which may be shorter than the clock's epoch.
                self._muting.patch(self._trainer, "val_check_interval", 1)
            yield

    def shard(self, sampler: CohortSampler, loader: loaders.Loader) -> None:
        """Before Lightning hands `sampler` to a new batch sampler, which may read it at once."""
        cohort, nominal = self._cohort, self._state.basis.nominal
        if loaders.has_own_batch_sampler(loader):
            sampler.serve(cohort.rank, cohort.size, padded=self._padded)
        else:
            sampler.serve(cohort.rank % nominal, nominal, padded=True)

    def prepared(self, loader: loaders.Loader, injected: CohortSampler | None) -> None:
        self._made.append((loader, sampler := injected or sampler_of(loader)))
        if sampler is not None:  # Lightning starts to iterate before any plan exists: let it load nothing.
            self._muting.enter_context(loaders.muted(loader))

    def loaded(self) -> None:
        """Lightning has set up new loaders."""
        trainer, cohort, fetcher = self._trainer, self._cohort, self.loop.fetcher
        combined, made, self._made = fetcher.combined_loader, {id(each): s for each, s in self._made}, []
        samplers = [made.get(id(loader)) for loader in combined.flattened]
        pairs = [(loader, s) for loader, s in zip(combined.flattened, samplers, strict=True) if s is not None]
        self.close()
        if pairs:
            loaders.stop_fetcher(fetcher)
        self._muting.close()
        self._loaded_for = () if cohort.joining else cohort.view.members
        self.signature = description.describe(combined.flattened, samplers, self._exempt)
        signature.compare(cohort, self.signature | {"accumulate_grad_batches": str(trainer.accumulate_grad_batches)})
        datasets = [loader.dataset for loader, _ in pairs]
        prints = {} if "samples" in self._exempt else description.fingerprint(combined.flattened, samplers)
        self._samples = description.compare_samples(cohort, prints, datasets, with_start=not self.reloads)
        if len(pairs) == len(samplers) and not loaders.fetches_itself(fetcher):
            if self.rng_before_iter is not None:
                torch.set_rng_state(self.rng_before_iter)  # Our first iterator draws the seed that DDP's would.
            self.source = Dealt(combined, trainer.profiler, self._state.micro_batch)
            self._dealer = Dealer(self.loop, cohort, pairs, self._state.basis.nominal)
            if self._dealer.pools:
                self._stated = cohort.agree(StatedLength(self._steadied(self._dealer.length))).batches
                self._set_length(self._stated)
            return self._restore_interval()
        for loader, sampler in pairs:
            if not loaders.has_own_batch_sampler(loader):
                sampler.serve(cohort.rank, cohort.size, padded=True)
        self.source = Stream(fetcher, started=not pairs)
        lengths = self._lengths(trainer.num_training_batches)
        if len(set(lengths)) > 1:
            self._set_length(math.inf if math.inf in lengths else -(-sum(lengths) // len(lengths)))
        self._restore_interval()

    def reshard(self) -> None:
        """Streams and batch samplers were sharded for the ranks of their time, so a changed cohort asks again."""
        sharded = isinstance(self.source, Stream) or (self.source is not None and self._dealer.pools)
        if sharded and self._loaded_for != self._cohort.view.members and not self._cohort.joining:
            self.loop.drop_data()

    def open(self, progress: Progress, *, resumed: bool) -> Extent:
        self._owed_randomness = ""
        if resumed and not progress.finished:
            description.check_unchanged("The checkpoint", progress, self.signature, self._samples)
        progress.dataset, progress.samples = self.signature, self._samples
        while isinstance(self.source, Dealt):
            try:
                return self._deal(self.source, progress, resumed=resumed)
            except ShardLost:
                self._cohort.exchange(Resharding(), regroup=True)
                self.loop.drop_data()
                self._trainer.fit_loop.setup_data()
            except Endless:
                self.source = Stream(self.loop.fetcher, started=False)
        return self._stream(progress, joining=False)

    def join(self, progress: Progress, extent: Extent) -> None:
        """A joining rank does this alone, from the cohort's `progress`."""
        description.check_unchanged("The cohort", progress, self.signature, self._samples)
        if isinstance(self.source, Dealt) and extent.dealt:
            self.source.steps = self._dealer.join(progress, padded=self._padded)
            return
        if isinstance(self.source, Dealt):
            self.source = Stream(self.loop.fetcher, started=False)
        self._stream(progress, joining=True)

    def agree_on_list(self) -> None:
        if isinstance(self.source, Dealt):
            self.source.steps = agree_on_list(self._cohort, cast(EpochList, self.source.steps))

    def close(self) -> None:
        if self.source is not None:
            self.source.close()

    @property
    def _validation_interval(self) -> float | None:
        """Lightning does not set it if it is a time."""
        return getattr(self._trainer, "val_check_interval", None)

    def _restore_interval(self) -> None:
        trainer, interval = self._trainer, self._validation_interval
        if not isinstance(interval, int):
            return
        trainer.val_check_batch, batches = interval, trainer.num_training_batches
        checked = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches
        if checked and 0 < batches < interval and self._cohort.size <= self._state.basis.nominal:
            raise ValueError(
                f"`val_check_interval` ({interval}) must be less than or equal to the number of the training batches "
                f"({batches}). To count it across epochs, set `check_val_every_n_epoch=None`."
            )

    def _lengths(self, own: float) -> list[float]:
        return [each.batches for each in self._cohort.exchange(StreamLength(own)).values()]

    def _set_length(self, batches: float) -> None:
        trainer, interval = self._trainer, self._validation_interval
        trainer.fit_loop.max_batches = batches
        if isinstance(interval, float):
            trainer.val_check_batch = batches if batches == math.inf else max(1, int(batches * interval))

    def _steadied(self, batches: float) -> float:
        """Other ranks' shards end in other short batches, which must not move the clock that schedulers were set by."""
        size, earlier = self._cohort.size, self._state.progress
        known = earlier.batches if earlier and earlier.batches else self._stated
        close = batches < math.inf and abs(known - batches) <= size + batches / 20
        return known if known and batches and close and size != self._state.basis.nominal else batches

    def _deal(self, source: Dealt, progress: Progress, *, resumed: bool) -> Extent:
        strict = "samples" not in self._exempt
        steps = source.steps = self._dealer.begin(progress, padded=self._padded, resumed=resumed, strict=strict)
        if progress.ledger.cursor > len(steps):  # A place from DDP, whose list is padded.
            progress.ledger = LedgerState(len(steps), len(steps))
        self._check_divided(progress)
        progress.loader_rng = self._randomness if self.reloads else ""
        if self._dealer.pools:
            progress.batches = progress.batches or int(self._steadied(steps.batches))
            if isinstance(self._validation_interval, float) and self._validation_interval == 1:
                self._trainer.val_check_batch = max(1, progress.batches)  # The stated length may be wrong.
        batches = progress.batches or steps.batches
        return Extent(len(steps), batches, -(-batches // progress.accumulate), dealt=True)

    def _check_divided(self, progress: Progress) -> None:
        resharded, self._resharded, earlier = self._resharded, False, self._state.progress
        if resharded and earlier and earlier.divided and not progress.divided:
            raise RuntimeError(
                f"Ranks have come or gone, and the batch samplers of the {self._cohort.size} that there are now no "
                "longer divide the samples among them. Read the rank and the world size in the batch sampler or in "
                "`train_dataloader`, and keep neither from `setup`. A resume works as it is."
            )

    def _stream(self, progress: Progress, *, joining: bool) -> Extent:
        cohort, combined, batches = self._cohort, self.loop.fetcher.combined_loader, self._trainer.num_training_batches
        length = loaders.own_length(combined)
        keeps_place = length is not None and not any(hasattr(each, "load_state_dict") for each in combined.flattened)
        skip = progress.consumed[cohort.rank] if keeps_place and len(progress.consumed) == cohort.size else 0
        cast(Stream, self.source).begin_epoch(progress.accumulate, length=length, skip=skip, idle=joining)
        if joining or batches == math.inf:
            return Extent(math.inf, math.inf, math.inf, dealt=False)
        lengths = self._lengths(math.inf if length is None else length)
        ticks = -(-batches // progress.accumulate)
        # Streams that the Trainer does not limit are read to their ends, however unequal they are.
        whole = sum(lengths) <= batches * len(lengths)
        steps = sum(-(-int(each) // progress.accumulate) for each in lengths) if whole else ticks * progress.nominal
        return Extent(steps, batches, ticks, dealt=False)
