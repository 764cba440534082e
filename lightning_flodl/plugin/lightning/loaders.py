"""Reaches into Lightning's fetchers, its CombinedLoader and the samplers that it injects."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import cast

from torch.utils._pytree import tree_unflatten
from torch.utils.data import DistributedSampler

from ...engine.checkpoint.types import StateDict
from ...engine.loaders.dataloaders import (
    sized_len,
    stop_workers,
)
from ...engine.loaders.sources import Source
from .types import CombinedLoader, Fetcher, Profiler


def wrapped_sampler(injected: DistributedSampler[int]) -> Iterable[int] | None:
    """The user's own sampler inside Lightning's, or None if Lightning has replaced it."""
    return getattr(injected.dataset, "_sampler", None) if type(injected).__name__.endswith("Wrapper") else None


def combination(combined: CombinedLoader) -> str:
    return combined._mode


def unflatten(combined: CombinedLoader, batches: list[object]) -> object:
    return tree_unflatten(batches, combined._spec)


def fetches_itself(fetcher: Fetcher) -> bool:
    """Whether `training_step` takes `dataloader_iter`."""
    return type(fetcher).__name__ == "_DataLoaderIterDataFetcher"


def own_length(combined: CombinedLoader) -> int | None:
    """The length of a CombinedLoader without the Trainer's limit, or None if it has none."""
    lengths = [math.inf if (length := sized_len(loader)) is None else length for loader in combined.flattened]
    whole = min(lengths) if combined._mode == "min_size" else max(lengths)
    return None if whole == math.inf else int(whole)


def set_length(fetcher: Fetcher, length: int | None) -> None:
    """With no length the fetcher must look one batch ahead, to know its last batch when it hands it out."""
    limited = fetcher.length is not None
    fetcher.length = length
    fetcher.done |= length is not None and length <= 0
    if length is None and limited and not fetches_itself(fetcher):
        with suppress(StopIteration):
            vars(fetcher)["batches"].append(next(fetcher))


def handed_out(fetcher: Fetcher) -> int:
    return fetcher.fetched - len(vars(fetcher).get("batches", ()))


def skip_batch(fetcher: Fetcher) -> None:
    batch = next(fetcher)
    if fetches_itself(fetcher):
        next(cast(Iterator[object], batch))


def latest_batch(fetcher: Fetcher) -> object:
    """The last batch that a `training_step` has taken from its `dataloader_iter`."""
    return vars(fetcher)["_batch"]


def is_stateful(combined: CombinedLoader, which: Callable[[Iterable[bool]], bool]) -> bool:
    """`which` is `any` or `all`."""
    return which(hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in combined.flattened)


def states_of(combined: CombinedLoader) -> list[StateDict]:
    return combined._state_dicts()


def load_states(combined: CombinedLoader, states: list[StateDict]) -> None:
    combined._load_state_dicts(copy.deepcopy(states))


def stop_fetcher(fetcher: Fetcher) -> None:
    """End the iteration that Lightning starts before any plan exists."""
    if (iterator := fetcher.combined_loader._iterator) is not None:
        iterator.reset()
    for loader in fetcher.combined_loader.flattened:
        stop_workers(loader)


class SourceFetcher:
    """Stands in for Lightning's fetcher, and gives it the batches of one of the engine's sources."""

    def __init__(self, source: Source, combined: CombinedLoader, profiler: Profiler) -> None:
        self.source = source
        self.combined = combined
        self.profiler = profiler

    @property
    def done(self) -> bool:
        return self.source.done

    def __next__(self) -> tuple[object, int, int]:
        with self.profiler.profile("[_TrainingEpochLoop].train_dataloader_next"):
            parts = self.source.take()
        return unflatten(self.combined, parts), 0, 0
