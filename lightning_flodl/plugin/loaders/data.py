"""The training data of one `fit`: whether it can be dealt, and each epoch's source and length."""

import math
import warnings

import torch

from ...core.cohort.handshake import SOFT
from ...core.pacing.ledger import LedgerState
from ...rank.cohort import Cohort, Record
from ..clock.progress import Extent, Progress
from ..lightning import loaders
from ..lightning.train_loop import TrainLoop
from ..sync import signature
from . import batch_list, description
from .sampler import CohortSampler, sampler_of
from .sources import Dealt, Stream


class StreamLength(Record):
    batches: float


class ListHash(Record):
    digest: str


class BatchList(Record):
    steps: list[batch_list.Step]


class SamplerStates(Record):
    generators: tuple[list[int], ...]


class TrainingData:
    def __init__(self, loop: TrainLoop, cohort: Cohort, *, padded: bool) -> None:
        self.source: Dealt | Stream | None = None
        self.signature: dict[str, str] = {}
        self.rng_before_iter: torch.Tensor | None = None
        self.loop, self._trainer, self._cohort, self._padded = loop, loop.trainer, cohort, padded
        self._pairs: list[tuple[loaders.Loader, CohortSampler]] = []
        self._loaded_for: tuple[int, ...] = ()

    def loaded(self) -> None:
        """Lightning has set up new loaders."""
        trainer, combined, fetcher = self._trainer, self.loop.fetcher.combined_loader, self.loop.fetcher
        self.close()
        self._loaded_for = () if self._cohort.joining else self._cohort.view.members
        self.signature = description.describe(combined.flattened, trainer.accumulate_grad_batches)
        signature.compare(self._cohort, self.signature)
        samplers = [sampler_of(loader) for loader in combined.flattened]
        self._pairs = [(loader, s) for loader, s in zip(combined.flattened, samplers, strict=True) if s is not None]
        for _, sampler in self._pairs:
            sampler.muted = False
        if len(self._pairs) == len(samplers) and not loaders.fetches_itself(fetcher):
            loaders.stop_fetcher(fetcher)
            if self.rng_before_iter is not None:
                torch.set_rng_state(self.rng_before_iter)  # Our first iterator draws the seed that DDP's would.
            self.source = Dealt(combined, trainer.profiler)
            return
        for _, sampler in self._pairs:
            sampler.rank, sampler.num_replicas = self._cohort.rank, self._cohort.size
        self.source = Stream(fetcher, started=not self._pairs)
        lengths = self._lengths(trainer.num_training_batches)
        if len(set(lengths)) > 1:
            trainer.fit_loop.max_batches = mean = math.inf if math.inf in lengths else -(-sum(lengths) // len(lengths))
            if isinstance(trainer.val_check_interval, float):
                trainer.val_check_batch = mean if mean == math.inf else max(1, int(mean * trainer.val_check_interval))

    def reshard_streams(self) -> None:
        """A stream was sharded for the ranks of its time, so a changed cohort asks for it again."""
        cohort = self._cohort
        if isinstance(self.source, Stream) and self._loaded_for != cohort.view.members and not cohort.joining:
            self.loop.drop_data()

    def open(self, progress: Progress, *, resumed: bool, joining: bool = False) -> Extent:
        """A joining rank does this alone, from the cohort's `progress`."""
        dataset = {key: value for key, value in self.signature.items() if not key.startswith((SOFT, "accumulate"))}
        if (stored := progress.dataset) and stored != dataset and resumed and not joining:
            changes = [f"{k} was {v}, and is {now}" for k, v in stored.items() if (now := dataset.get(k)) != v]
            raise ValueError(
                f"The checkpoint stands in the middle of epoch {progress.epoch} of another dataset: "
                f"{'; '.join(changes)}. Resume with the same data, or load only the weights with load_from_checkpoint."
            )
        progress.dataset = dataset
        if isinstance(self.source, Dealt):
            return self._deal(self.source, progress, resumed=resumed, joining=joining)
        assert self.source is not None
        return self._stream(self.source, progress, joining=joining)

    def agree_on_list(self, source: Dealt) -> str:
        """Returns the list's hash. A sampler with randomness of its own, which we cannot seed, gets rank 0's list."""
        own = ListHash(batch_list.digest(source.steps))
        if all(each == own for each in self._cohort.exchange(own).values()):
            return own.digest
        source.steps = self._cohort.share(BatchList, lambda: BatchList(list(source.steps))).steps
        return batch_list.digest(source.steps)

    def close(self) -> None:
        if self.source is not None:
            self.source.close()

    def _lengths(self, own: float) -> list[float]:
        return [each.batches for each in self._cohort.exchange(StreamLength(own)).values()]

    def _deal(self, source: Dealt, progress: Progress, *, resumed: bool, joining: bool) -> Extent:
        cohort, combined, batches = self._cohort, self.loop.fetcher.combined_loader, self._trainer.num_training_batches
        generators = [generator for _, sampler in self._pairs if (generator := sampler.generator_in_use) is not None]
        if generators and not progress.generators:
            own = SamplerStates(tuple(generator.get_state().tolist() for generator in generators))
            progress.generators = cohort.share(SamplerStates, lambda: own).generators
        for generator, state in zip(generators, progress.generators, strict=False):
            generator.set_state(torch.tensor(state, dtype=torch.uint8))
        for _, sampler in self._pairs:
            sampler.set_epoch(progress.epoch)
        length = loaders.own_length(combined) or 0
        batches, limit = min(batches, length), int(batches) if batches < length else None
        mode = loaders.combination(combined)
        source.steps = batch_list.draw(self._pairs, mode, progress, limit, padded=self._padded)
        if not joining:
            digest = self.agree_on_list(source)
            if resumed and progress.digest not in ("", digest) and cohort.leads:
                warnings.warn(
                    f"The sampler does not draw epoch {progress.epoch} as it did before the checkpoint, so the rest "
                    "of this epoch repeats some samples and misses others. Seed it by `set_epoch`.",
                    stacklevel=2,
                )
            progress.digest = digest
        if progress.ledger.cursor > len(source.steps):  # A place from DDP, whose list is padded.
            progress.ledger = LedgerState(len(source.steps), len(source.steps))
        return Extent(len(source.steps), batches, -(-batches // progress.accumulate), dealt=True)

    def _stream(self, source: Stream, progress: Progress, *, joining: bool) -> Extent:
        cohort, combined, batches = self._cohort, self.loop.fetcher.combined_loader, self._trainer.num_training_batches
        length = loaders.own_length(combined)
        keeps_place = length is not None and not any(hasattr(each, "load_state_dict") for each in combined.flattened)
        skip = progress.consumed[cohort.rank] if keeps_place and len(progress.consumed) == cohort.size else 0
        source.begin_epoch(progress.accumulate, length=length, skip=skip, idle=joining)
        if joining or batches == math.inf:
            return Extent(math.inf, math.inf, math.inf, dealt=False)
        lengths = self._lengths(math.inf if length is None else length)
        ticks = -(-batches // progress.accumulate)
        # Streams that the Trainer does not limit are read to their ends, however unequal they are.
        whole = sum(lengths) <= batches * len(lengths)
        steps = sum(-(-int(each) // progress.accumulate) for each in lengths) if whole else ticks * progress.nominal
        return Extent(steps, batches, ticks, dealt=False)
