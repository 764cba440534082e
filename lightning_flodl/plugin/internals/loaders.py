"""A copy of the user's DataLoader that loads the batches we name, and keeps its workers between windows."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch.utils._pytree import tree_unflatten
from torch.utils.data import BatchSampler, DataLoader


def index_sampler(loader: DataLoader) -> Any:
    """What yields one item per batch."""
    return loader._index_sampler


def wrapped_sampler(injected: Any) -> Any:
    """The user's own sampler inside Lightning's, or None if Lightning has replaced it."""
    return getattr(injected.dataset, "_sampler", None) if type(injected).__name__.endswith("Wrapper") else None


def plain_batch_sampler(loader: DataLoader) -> BatchSampler | None:
    """The loader's batch sampler, if it is torch's own: only of that one do we know how it cuts."""
    batches = getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)
    return batches if type(batches) is BatchSampler else None


def prefetch_depth(loader: Any) -> int:
    return getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", 0) or 0)


def stop_workers(loader: Any) -> None:
    iterator = getattr(loader, "_iterator", None)
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()  # type: ignore[union-attr]
        loader._iterator = None


def combination(combined: Any) -> str:
    return combined._mode


def unflatten(combined: Any, batches: list[Any]) -> Any:

    return tree_unflatten(batches, combined._spec)


def fetches_itself(fetcher: Any) -> bool:
    """Whether `training_step` takes `dataloader_iter`."""
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"


def own_length(combined: Any) -> int | None:
    """The length of a CombinedLoader without the Trainer's limit, or None if it has none."""
    lengths = [math.inf if (length := sized_len(loader)) is None else length for loader in combined.flattened]
    whole = min(lengths) if combined._mode == "min_size" else max(lengths)
    return None if whole == math.inf else int(whole)


def sized_len(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def set_length(fetcher: Any, length: int | None) -> None:
    """With no length the fetcher must look one batch ahead, to know its last batch when it hands it out."""
    limited, fetcher.length = fetcher.length is not None, length
    if length is None and limited and not fetches_itself(fetcher):
        with suppress(StopIteration):
            fetcher.batches.append(next(fetcher))


def stop_fetcher(fetcher: Any) -> None:
    """End the iteration that Lightning starts before any plan exists."""
    fetcher.combined_loader._iterator.reset()
    for loader in fetcher.combined_loader.flattened:
        stop_workers(loader)


class _Feed:
    """Stands in for the batch sampler. It never blocks, and goes on after it has run dry."""

    def __init__(self, original: Any) -> None:
        self.wanted: deque[tuple[Hashable, Any]] = deque()
        self.loading: deque[Hashable | None] = deque()
        self._original = original

    def __iter__(self) -> _Feed:
        return self

    def __next__(self) -> Any:
        if not self.wanted:
            raise StopIteration
        key, indices = self.wanted.popleft()
        self.loading.append(key)
        return indices

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)


class FedLoader:
    def __init__(self, loader: DataLoader) -> None:
        self.depth = prefetch_depth(loader)
        self._feed = _Feed(index_sampler(loader))
        self._loader = copy.copy(loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self._loader).update({name: self._feed, "_iterator": None, "in_order": True})
        self._iterator: Iterator[Any] | None = None

    def want(self, batches: Sequence[tuple[Hashable, Any]]) -> None:
        """Name the next batches, each by a key and its indices. What is being loaded and no longer fits is dropped."""
        feed, kept, fits = self._feed, 0, True
        for place, key in enumerate(list(feed.loading)):
            if key is not None:
                fits = fits and kept < len(batches) and batches[kept][0] == key
                kept += fits
                feed.loading[place] = key if fits else None
        feed.wanted = deque(batches[kept:])

    def take(self) -> Any:
        feed, restarted = self._feed, False
        while True:
            if self._iterator is None:
                self._iterator, restarted = iter(self._loader), True
            # torch asks the sampler once per batch that it delivers, so a queue that has run short needs filling.
            put = getattr(self._iterator, "_try_put_index", None)
            for _ in range(min(len(feed.wanted), self.depth - len(feed.loading)) if put else 0):
                put()  # type: ignore[misc]
            try:
                batch = next(self._iterator)
            except StopIteration:
                if restarted or any(key is not None for key in feed.loading):
                    raise self._unfit() from None
                self._iterator = None
                feed.loading.clear()
                continue
            if not feed.loading:
                raise self._unfit()
            if feed.loading.popleft() is not None:
                return batch

    def end_epoch(self) -> None:
        self._iterator = None
        self._feed.wanted.clear()
        self._feed.loading.clear()

    def close(self) -> None:
        self.end_epoch()
        stop_workers(self._loader)

    def _unfit(self) -> RuntimeError:
        return RuntimeError(
            f"{type(self._loader).__name__} does not yield one batch for each item of its batch sampler, so its "
            "batches cannot be dealt. Shard it yourself, and pass Trainer(use_distributed_sampler=False)."
        )
