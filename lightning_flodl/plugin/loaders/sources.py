"""Where a rank's batches come from: positions that are dealt to it, or a stream of its own."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from ..lightning import loaders
from ..lightning.types import CombinedLoader, Fetcher, Profiler
from .batch_list import Batch, Step


class _Source:
    """`begin_step` returns the step's position, or -1. `fetch_seconds` is the time that its batches took to come."""

    depth = consumed = 0
    fetch_seconds = 0.0
    sized = True

    def lease(self, positions: Sequence[int]) -> None: ...
    def end_epoch(self) -> None: ...
    def close(self) -> None: ...


class Dealt(_Source):
    """Also the fetcher that Lightning's `advance` reads."""

    exhausted = done = False

    def __init__(self, combined: CombinedLoader, profiler: Profiler, micro_batch: int | None) -> None:
        self.fetcher = cast(Fetcher, self)
        self.steps: Sequence[Step] = []
        self._combined, self._profiler = combined, profiler
        self._loaders = [loaders.FedLoader(loader, micro_batch) for loader in combined.flattened]
        self.depth = max(loader.depth for loader in self._loaders)
        self._lease: deque[tuple[int, Step]] = deque()
        self._batches: deque[Batch] = deque()

    def lease(self, positions: Sequence[int]) -> None:
        self._lease = deque((position, self.steps[position]) for position in positions)
        for slot, loader in enumerate(self._loaders):
            batches = (((p, k), batch[slot]) for p, step in self._lease for k, batch in enumerate(step))
            loader.want([(key, indices) for key, indices in batches if indices is not None])

    def begin_step(self) -> int:
        position, step = self._lease.popleft()
        self._batches, self.fetch_seconds = deque(step), 0.0
        return position

    def begin_batch(self) -> None:
        self._wanted = self._batches.popleft()

    def accumulating(self) -> bool:
        return bool(self._batches)

    def __next__(self) -> tuple[object, int, int]:
        started, wanted = time.perf_counter(), self._wanted
        with self._profiler.profile("[_TrainingEpochLoop].train_dataloader_next"):
            parts = [None if i is None else loader.take() for loader, i in zip(self._loaders, wanted, strict=True)]
        self.fetch_seconds += time.perf_counter() - started
        return loaders.unflatten(self._combined, parts), 0, 0

    def end_epoch(self) -> None:
        self.steps = []
        for loader in self._loaders:
            loader.end_epoch()

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()


class Stream(_Source):
    """Lightning's own fetcher, of which the coordinator only counts the steps."""

    def __init__(self, fetcher: Fetcher, *, started: bool) -> None:
        """`started`: the iteration that `setup_data` has begun is good for the first epoch."""
        self.fetcher, self._started = fetcher, started
        self._accumulate, self._step_ends_at = 1, 0
        self._idle = self.sized = False

    @property
    def exhausted(self) -> bool:
        return self._idle or self.fetcher.done

    def begin_epoch(self, accumulate: int, *, length: int | None, skip: int, idle: bool) -> None:
        """`length` is the stream's own. The Trainer's limit is the cohort's, so a fast rank may go beyond it."""
        if not self._started:
            iter(self.fetcher)
        self._started, self._accumulate, self._idle, self.consumed = False, accumulate, idle, 0
        self.sized = length is not None
        loaders.set_length(self.fetcher, length)
        with suppress(StopIteration):
            while self.consumed < skip:
                next(self.fetcher)
                self.consumed += 1

    def begin_step(self) -> int:
        self._step_ends_at = self.consumed + self._accumulate
        return -1

    def begin_batch(self) -> None:
        self.consumed += 1

    def accumulating(self) -> bool:
        return self.consumed < self._step_ends_at and not self.fetcher.done


Source = Dealt | Stream
