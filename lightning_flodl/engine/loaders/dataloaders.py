"""Reaches into torch's DataLoader, above all to make it load the batches that we name."""

import copy
import inspect
import traceback
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import cast

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, dataloader
from torch.utils.data._utils import signal_handling, worker

from ...data.pieces import Collate, Splitting
from ...rank import visibility
from ..overrides import Overrides

Loader = DataLoader[object]
# What a batch sampler yields for one batch, usually a list of indices.
Indices = Hashable | Sequence[Hashable]


def index_sampler(loader: Loader) -> Iterable[Indices]:
    """The sampler that yields one item per batch: the loader's batch sampler, or its sampler if it has none."""
    return cast(Iterable[Indices], loader._index_sampler)


def plain_batch_sampler(loader: Loader) -> BatchSampler | None:
    """The loader's batch sampler, if it is torch's own: only of that one do we know how it cuts.

    Lightning wraps it for prediction.
    """
    batches = getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)
    return batches if type(batches) is BatchSampler else None


def has_own_batch_sampler(loader: Loader) -> bool:
    return loader.batch_sampler is not None and plain_batch_sampler(loader) is None


def iterates_plainly(loader: Loader) -> bool:
    """Whether it yields just what its `collate_fn` makes."""
    return type(loader).__iter__.__module__.startswith(("torch.utils.data.", "torchdata.stateful_dataloader."))


def collate_of(loader: Loader, micro_batch: int | None) -> Collate:
    return loader.collate_fn if micro_batch is None else Splitting(loader.collate_fn, micro_batch)


def index_sampler_name(loader: Loader) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


@contextmanager
def muted(loader: Loader) -> Iterator[None]:
    """The loader keeps its length, and yields nothing."""
    name = index_sampler_name(loader)
    original = index_sampler(loader)
    vars(loader)[name] = Feed(original)
    try:
        yield
    finally:
        vars(loader)[name] = original


def act_as_worker(loader: Loader) -> None:
    """Make a forked process what the dataset expects, if the loader reads it in workers."""
    if loader.num_workers:
        worker._worker_info = worker.WorkerInfo(id=0, num_workers=loader.num_workers, seed=0, dataset=loader.dataset)
        if loader.worker_init_fn is not None:
            loader.worker_init_fn(0)


def keep_loaders_from_asking() -> None:
    """In a fork, keep DataLoaders from asking for the world size. Each does so as it starts, whatever it loads."""
    dataloader._get_distributed_settings = lambda: (1, 0)


def shard_batches(loader: object, rank: int, limit: float) -> list[Indices] | None:
    """The batches that another rank draws, if a DistributedSampler alone makes the difference."""
    batches = plain_batch_sampler(loader) if isinstance(loader, DataLoader) else None
    if batches is None or not isinstance(batches.sampler, DistributedSampler):
        return None
    theirs = copy.copy(batches.sampler)
    theirs.rank = rank
    return [batch for at, batch in enumerate(BatchSampler(theirs, batches.batch_size, batches.drop_last)) if at < limit]


def prefetch_depth(loader: Loader) -> int:
    return loader.num_workers * (loader.prefetch_factor or 0)


def raise_only_in_fetches(overrides: Overrides) -> None:
    """Have torch raise a DataLoader worker's death only while the rank fetches a batch.

    By itself, torch raises it wherever the rank is, once for each worker: in a message, or in the last save. The next
    fetch finds that death by itself. Only a fetch that is under way may need the interruption, and the stack tells
    whether one is. If that is missed, torch finds the death within five seconds, or the rank counts as stalled.
    """

    def check() -> None:
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if visibility.current() is not visibility.Sight.COHORT or "_try_get_data" in callers:
            stock()

    stock = signal_handling._error_if_any_worker_fails
    overrides.patch(signal_handling, "_error_if_any_worker_fails", check)


def stop_workers(loader: Loader) -> None:
    if stop := getattr(getattr(loader, "_iterator", None), "_shutdown_workers", None):
        stop()
        loader._iterator = None


def sized_len(collection: object) -> int | None:
    try:
        return len(cast(Sized, collection))
    except (TypeError, NotImplementedError):
        return None


class Feed:
    """Stands in for a loader's batch sampler, and yields the batches of indices that are queued in `wanted`.

    It never blocks, and goes on after it has run dry.
    """

    def __init__(self, original: Iterable[Indices]) -> None:
        self.wanted: deque[tuple[Hashable, Indices]] = deque()
        self.loading: deque[Hashable | None] = deque()
        self.original = original

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Indices:
        if not self.wanted:
            raise StopIteration
        key, indices = self.wanted.popleft()
        self.loading.append(key)
        return indices

    def __len__(self) -> int:
        return len(cast(Sized, self.original))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)


class FedLoader:
    """A copy of the user's DataLoader that loads the batches we name, and keeps its workers between windows."""

    def __init__(self, loader: Loader, micro_batch: int | None = None) -> None:
        self.depth = prefetch_depth(loader)
        self.feed = Feed(index_sampler(loader))
        self.loader = copy.copy(loader)
        vars(self.loader).update({index_sampler_name(loader): self.feed, "_iterator": None, "in_order": True})
        self.loader.collate_fn = collate_of(loader, micro_batch)
        self.iterator: Iterator[object] | None = None

    def want(self, batches: Sequence[tuple[Hashable, Indices]]) -> None:
        """Name the next batches, each by a key and its indices. What is being loaded and no longer fits is dropped."""
        feed = self.feed
        kept = 0
        fits = True
        for place, key in enumerate(list(feed.loading)):
            if key is not None:
                fits = fits and kept < len(batches) and batches[kept][0] == key
                kept += fits
                feed.loading[place] = key if fits else None
        feed.wanted = deque(batches[kept:])

    def take(self) -> object:
        feed = self.feed
        restarted = False
        while True:
            if self.iterator is None:
                self.iterator = iter(self.loader)
                restarted = True
            # torch asks the sampler once per batch that it delivers, so a queue that has run short needs filling.
            if put := getattr(self.iterator, "_try_put_index", None):
                for _ in range(min(len(feed.wanted), self.depth - len(feed.loading))):
                    put()
            try:
                batch = next(self.iterator)
            except StopIteration:
                if restarted or any(key is not None for key in feed.loading):
                    raise self.unfit() from None
                self.iterator = None
                feed.loading.clear()
                continue
            if not feed.loading:
                raise self.unfit()
            if feed.loading.popleft() is not None:
                return batch

    def end_epoch(self) -> None:
        self.iterator = None
        self.feed.wanted.clear()
        self.feed.loading.clear()

    def close(self) -> None:
        self.end_epoch()
        stop_workers(self.loader)

    def unfit(self) -> RuntimeError:
        return RuntimeError(
            f"{type(self.loader).__name__} does not yield one batch for each item of its batch sampler, so its "
            "batches cannot be dealt. Shard it yourself, and pass Trainer(use_distributed_sampler=False)."
        )
