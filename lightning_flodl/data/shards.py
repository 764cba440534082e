"""A stream that is made of sources, so that it can be dealt."""

import os
import random
import reprlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from itertools import islice
from typing import ClassVar, Generic, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from .randomness import OwnGenerators
from .workers import as_worker

Source = TypeVar("Source")
Sample = TypeVar("Sample")
MOST_SOURCES = 10**7
_AT_ONCE = 8
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 300
_BRIEF.maxother = 300


class ReadFailed(RuntimeError):
    """Never the fault of one machine: the next rank would fail on that source too."""


class Shards(IterableDataset[Sample], Generic[Source, Sample]):
    # In a `fit`, this gives the run's seed plus the epoch, so that a resume finds the same order.
    epoch_seed: ClassVar[Callable[[], int | None]] = staticmethod(lambda: None)

    def __init__(
        self, sources: Iterable[Source], read: Callable[[Source], Iterable[Sample]], *, shuffle: bool = True
    ) -> None:
        """An iterable dataset that is made of sources, such as files, so that a faster rank can read more of them.

        Under any other strategy than ElCheStrategy, it splits the sources by rank and worker.

        Args:
            sources: Files, URLs, numbers or anything else, in the same order on every host.
            read: A function that yields the samples of one source. Within an epoch it must give the same samples in the
                same order each time. It may use the global random generators, which are seeded for it.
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
        self.read = read
        self.shuffle = shuffle
        self._place = (0, 1)
        self._passes = 0
        self._seed: int | None = None

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker has no process group to ask."""
        return vars(self) | {"_place": self._rank_and_size(), "_seed": Shards.epoch_seed()}

    def __iter__(self) -> Iterator[Sample]:
        (rank, ranks) = self._rank_and_size()
        worker = get_worker_info()
        # A loader's workers share a seed, which is new for each pass unless they are persistent.
        seed = int(torch.randint(2**62, ())) if worker is None else worker.seed - worker.id
        given = Shards.epoch_seed() if self._seed is None else self._seed
        seed = self._passes + (seed if given is None else given)
        self._passes += worker is not None
        own = self.in_order(range(rank, len(self.sources), ranks), seed)
        for number in own if worker is None else own[worker.id :: worker.num_workers]:
            reading = Reading(self, number, seed)
            while not reading.has_ended:
                yield from reading.take(_AT_ONCE)

    def in_order(self, numbers: Iterable[int], seed: int) -> list[int]:
        """Of Python's generator, only `random` is promised to stay the same in later releases."""
        draw = random.Random(seed).random
        return sorted(numbers, key=lambda _: draw()) if self.shuffle else list(numbers)

    def _rank_and_size(self) -> tuple[int, int]:
        return (
            (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else self._place
        )


class Reading(Generic[Sample]):
    """A source's samples, of which `count` are read. `read` gets random numbers of its own, and is not told that it
    runs in a worker, or a library in it would split the source again.
    """

    def __init__(self, shards: Shards[Source, Sample], number: int, seed: int) -> None:
        self.count = 0
        self.has_ended = False
        self._shards = shards
        self._source = shards.sources[number]
        self._generators = OwnGenerators(seed, number)
        self._samples: Iterator[Sample] | None = None

    def take(self, most: int) -> list[Sample]:
        taken: list[Sample] = []
        try:
            with self._generators.in_use(), as_worker(0, 0, self._shards):
                self._samples = iter(self._shards.read(self._source)) if self._samples is None else self._samples
                taken += islice(self._samples, most)
        except Exception as error:
            where = f"{_BRIEF.repr(self._source)} failed after {self.count + len(taken)} samples"
            raise ReadFailed(f"Reading {where}. {type(error).__name__}: {error}") from error
        self.count = self.count + len(taken)
        self.has_ended = len(taken) < most
        return taken

    def skip_towards(self, offset: int, seconds: float) -> bool:
        """Returns whether it has got there."""
        deadline = time.monotonic() + seconds
        while self.count < offset and time.monotonic() < deadline:
            self.take(min(offset - self.count, 4 * _AT_ONCE))
            if self.has_ended:
                raise ReadFailed(
                    f"The source {_BRIEF.repr(self._source)} has {self.count} samples, and {offset} of it were "
                    "trained on before. `read` must give the same samples in the same order within an epoch."
                )
        return self.count >= offset
