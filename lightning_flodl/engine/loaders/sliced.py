"""Turns the slices that a rank is dealt under `deal="samples"` into batches of indices."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NoReturn, cast

import numpy as np

from ...core.pacing import spans
from ...core.pacing.ledger import LedgerState
from ...core.pacing.slices import GlobalBatches, Slice, SlicedStep, own_samples
from ...core.training.window import Lease
from ..progress import Progress
from . import dataloaders, packing
from .batch_list import Batch, EpochList
from .sources import Dealt


def refuse(what: str, fix: str = "Use a DataLoader with a batch_size, over a dataset with indices") -> NoReturn:
    raise ValueError(
        f'Pacing(deal="samples") cannot cut the batches of {what}. {fix}, or use Pacing(deal="equal") to give every '
        "rank DDP's batches."
    )


def check_cuttable(given: Sequence[dataloaders.Loader]) -> None:
    if any(loader.batch_sampler is None for loader in given):
        refuse("a loader whose dataset gives whole batches")
    if any(map(dataloaders.has_own_batch_sampler, given)):
        refuse("a batch sampler of your own, which chooses the samples that go together")


class SampleOrder:
    """Numbers the samples of an epoch's list: global batch by global batch, and within each by DDP's ranks."""

    def __init__(self, steps: EpochList, nominal: int, accumulate: int) -> None:
        self.steps = steps
        positions = np.repeat(np.arange(len(steps)), np.diff(steps.bounds))
        global_batch = positions // nominal * accumulate + np.arange(len(positions)) - steps.bounds[positions]
        order = np.argsort(global_batch, kind="stable")
        self._rows = steps.table[order]
        self._positions = positions[order]
        sizes = [packing.sizes(each)[self._rows[:, slot]] for slot, each in enumerate(steps.loaders)]
        if (self._rows < 0).any() or any((each != sizes[0]).any() for each in sizes):
            refuse("several loaders whose batches differ in size", "Give them one batch size and one length")
        self._starts = np.r_[0, np.cumsum(sizes[0])]
        totals = np.bincount(global_batch[order], sizes[0]).astype(np.int64).tolist()
        runs = tuple((len(list(run)), size) for size, run in groupby(totals))
        self.batches = GlobalBatches(runs, accumulate, nominal, len(steps))

    def batch(self, samples: spans.Spans) -> Batch:
        indices: list[list[Hashable]] = [[] for _ in self.steps.loaders]
        for start, stop in samples:
            first_row = int(np.searchsorted(self._starts, start, side="right")) - 1
            for row in range(first_row, int(np.searchsorted(self._starts, stop))):
                offset = int(self._starts[row])
                for own, batches, number in zip(indices, self.steps.loaders, self._rows[row], strict=True):
                    own += cast(list[Hashable], batches[number])[max(0, start - offset) : stop - offset]
        return tuple(indices)

    def by_ticks(self, ledger: LedgerState) -> LedgerState:
        """Converts a ledger of whole batches into one of slices. What the ticks that have begun still lack is owed."""
        missing = set(ledger.open)
        cursor = ledger.cursor
        while cursor - 1 in missing:
            cursor -= 1
        end = min(len(self.steps), cursor + -cursor % self.batches.nominal)
        missing = {position for position in missing if position < cursor} | set(range(cursor, end))
        rows = np.flatnonzero(np.isin(self._positions, list(missing)))
        owed = spans.merged([*ledger.owed, *((int(self._starts[row]), int(self._starts[row + 1])) for row in rows)])
        return replace(ledger, done=min(end, len(self.steps) - bool(owed)), cursor=end, open=(), owed=owed)


class Sliced(Dealt):
    """Supplies a rank's batches under `deal="samples"`, where each is its slice of a global batch.

    A step's position is its tick. `slice` is that of the running batch, and `mass` counts the step's samples.
    """

    slice = Slice((), 1.0)
    mass = 0
    _order: SampleOrder | None = None

    @property
    def has_weight_left(self) -> bool:
        """Whether a later batch of the step counts. A rank that has no part in a batch gets a slice of scale 0."""
        return any(part.scale for part in self._parts)

    def fit_ledger(self, progress: Progress) -> None:
        progress.ledger = self.order(progress).by_ticks(progress.ledger)

    def order(self, progress: Progress) -> SampleOrder:
        if self._order is None or self._order.steps is not self.steps:
            self._order = SampleOrder(cast(EpochList, self.steps), progress.nominal, progress.accumulate)
            self._slices: dict[int, SlicedStep] = {}
        return self._order

    def lease(self, lease: Lease) -> None:
        assert self._order is not None
        order = self._order
        self._slices.update(zip(lease.positions, lease.slices, strict=True))
        steps = ([order.batch(part.samples) for part in step] for step in lease.slices)
        self._lease = deque(zip(lease.positions, steps, strict=True))
        self._load(lease.slices)

    def begin_step(self) -> int:
        tick = super().begin_step()
        self._parts = deque(self._slices[tick])
        self.mass = spans.size(own_samples([self._slices[tick]]))
        return tick

    def begin_batch(self) -> None:
        super().begin_batch()
        self.slice = self._parts.popleft()

    def with_steps(self, ledger: LedgerState, positions: Sequence[int]) -> LedgerState:
        assert self._order is not None
        samples = own_samples(self._slices[tick] for tick in positions)
        return self._order.batches.after(ledger, max(positions, default=-1) + 1, samples)

    def end_epoch(self) -> None:
        super().end_epoch()
        self._order = None
