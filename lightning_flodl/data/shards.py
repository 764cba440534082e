"""A stream that is made of sources, so that it can be dealt."""

import os
import random
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from itertools import islice
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from .workers import as_worker

Source = TypeVar("Source")
Sample = TypeVar("Sample")
MOST_SOURCES = 10**7
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 300


class ReadFailed(RuntimeError):
    """Never the fault of one machine: the next rank would fail on that source too."""


class Shards(IterableDataset[Sample], Generic[Source, Sample]):
    def __init__(
        self, sources: Iterable[Source], read: Callable[[Source], Iterable[Sample]], *, shuffle: bool = True
    ) -> None:
        """A stream whose sources ElCheStrategy leases to ranks by demand. Elsewhere it splits them by rank and worker.

        Args:
            sources: Files, URLs, numbers or anything else, in the same order on every host.
            read: Yields a source's samples: within an epoch the same ones, in the same order. The global random
                generators are seeded for it by the epoch and the source, so it may use them.
            shuffle: Whether each epoch takes the sources in another order.
        """
        if isinstance(sources, str | bytes | os.PathLike | Set | Mapping) or not isinstance(sources, Iterable):
            raise TypeError(
                f"Shards(sources={_BRIEF.repr(sources)}) is not valid: pass a list with a fixed order, such as "
                'sorted(Path("data").glob("*.tar")) or range(64).'
            )
        self.sources = list(islice(sources, MOST_SOURCES + 1))
        if not 0 < len(self.sources) <= MOST_SOURCES:
            found = "more" if self.sources else "none: check the path or the pattern that they come from"
            raise ValueError(f"Shards takes from 1 to {MOST_SOURCES:,} sources, and got {found}.")
        if not callable(read):
            raise TypeError(f"Shards(read={_BRIEF.repr(read)}) is not valid: pass a function that takes a source.")
        self.read, self.shuffle = read, shuffle
        self._place, self._passes = (0, 1), 0

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker has no process group to ask."""
        return vars(self) | {"_place": self._rank_and_size()}

    def __iter__(self) -> Iterator[Sample]:
        (rank, ranks), worker = self._rank_and_size(), get_worker_info()
        # A loader's workers share a seed, which is new for each pass unless they are persistent.
        seed = int(torch.randint(2**62, ())) if worker is None else worker.seed - worker.id + self._passes
        self._passes += 1
        own = self.in_order(range(rank, len(self.sources), ranks), seed)
        for number in own if worker is None else own[worker.id :: worker.num_workers]:
            yield from self.samples_of(number)

    def in_order(self, numbers: Iterable[int], seed: int) -> list[int]:
        """Of Python's generator, only `random` is promised to stay the same in later releases."""
        draw = random.Random(seed).random
        return sorted(numbers, key=lambda _: draw()) if self.shuffle else list(numbers)

    def samples_of(self, number: int, offset: int = 0) -> Iterator[Sample]:
        """`read` is not told that it runs in a worker, or a library in it would split the source again."""
        source, count = self.sources[number], 0
        try:
            with as_worker(0, 0, self):
                samples = iter(self.read(source))
            while True:
                with as_worker(0, 0, self):
                    taken = list(islice(samples, 1))
                if not taken:
                    break
                if (count := count + 1) > offset:
                    yield taken[0]
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ReadFailed(f"Reading {_BRIEF.repr(source)} failed after {count} samples. {cause}") from error
        if count < offset:
            raise ReadFailed(
                f"The source {_BRIEF.repr(source)} has {count} samples, and {offset} of it were trained on before. "
                "`read` must give the same samples in the same order within an epoch."
            )

    def _rank_and_size(self) -> tuple[int, int]:
        return (
            (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else self._place
        )
