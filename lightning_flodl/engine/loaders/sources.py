"""Defines where a rank's batches come from, and the usual such source: positions that are dealt to it."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence

from ...core.pacing.ledger import LedgerState, Read, Reading
from ...core.training.window import Lease
from ..progress import Progress
from . import dataloaders
from .batch_list import Batch, Step


class Source(ABC):
    """Supplies a rank's training batches, step by step, and reports how far the rank has read.

    `fetch_seconds` is how long a step's batches took to come.
    """

    depth = 0
    consumed = 0
    fetch_seconds = 0.0
    sized = True
    # Whether the ledger keeps the offset of a stream that has ended.
    keeps_ended = False

    @property
    def exhausted(self) -> bool:
        return False

    @property
    def done(self) -> bool:
        """Whether the batch that was last taken is known to be this rank's last of the epoch."""
        return False

    @property
    def wants(self) -> int:
        """How many sources of `Shards` it would hold."""
        return 0

    @abstractmethod
    def begin_step(self) -> int:
        """Returns the step's position, or -1."""

    @abstractmethod
    def begin_batch(self) -> None: ...
    @abstractmethod
    def take(self) -> list[object]:
        """Load the batch that has begun. It has an entry for each loader."""

    @abstractmethod
    def accumulating(self) -> bool: ...

    def own_reads(self) -> tuple[Read, ...]:
        """How far this rank's own model has got in its streams."""
        return ()

    def with_steps(self, ledger: LedgerState, positions: Sequence[int]) -> LedgerState:
        """The ledger of a model that has this rank's steps at these positions too."""
        return ledger.after(len(positions), Reading(self.own_reads()), keeps_ended=self.keeps_ended)

    def hand_in(self) -> Reading:
        """What it has read since the last snapshot."""
        return Reading()

    def rewind(self, ledger: LedgerState) -> None:
        """Go back to where the ledger stands, because this rank's steps were rejected."""

    def lease(self, lease: Lease) -> None: ...
    def stepped(self) -> None: ...
    def end_epoch(self) -> None: ...
    def close(self) -> None: ...


class Dealt(Source):
    """Supplies the batches at those positions of the epoch's list that are leased to this rank."""

    def __init__(self, loaders: Sequence[dataloaders.Loader], micro_batch: int | None = None) -> None:
        self.steps: Sequence[Step] = []
        self._loaders = [dataloaders.FedLoader(loader, micro_batch) for loader in loaders]
        self.depth = max(loader.depth for loader in self._loaders)
        self._lease: deque[tuple[int, Step]] = deque()
        self._batches: deque[Batch] = deque()

    def fit_ledger(self, progress: Progress) -> None:
        """Bring an epoch's ledger, which another way of dealing may have left, into the form that this one needs."""
        if progress.ledger.owed:
            raise ValueError(
                f"The checkpoint stands in the middle of epoch {progress.epoch}, and holds only slices of some "
                'batches. Resume with Pacing(deal="samples"), or from an epoch\'s end.'
            )

    def lease(self, lease: Lease) -> None:
        self._lease = deque((position, self.steps[position]) for position in lease.positions)
        self._load(lease.positions)

    def with_steps(self, ledger: LedgerState, positions: Sequence[int]) -> LedgerState:
        return ledger.including(positions)

    def _load(self, names: Sequence[Hashable]) -> None:
        """Tell the loaders the lease's batches. `names` identifies each step, so one that is loading is kept."""
        steps = [(name, step) for name, (_, step) in zip(names, self._lease, strict=True)]
        for slot, loader in enumerate(self._loaders):
            batches = (((name, k), batch[slot]) for name, step in steps for k, batch in enumerate(step))
            loader.want([(key, indices) for key, indices in batches if indices is not None])

    def begin_step(self) -> int:
        position, step = self._lease.popleft()
        self._batches = deque(step)
        self.fetch_seconds = 0.0
        return position

    def begin_batch(self) -> None:
        self._wanted = self._batches.popleft()

    def accumulating(self) -> bool:
        return bool(self._batches)

    def take(self) -> list[object]:
        started = time.perf_counter()
        wanted = zip(self._loaders, self._wanted, strict=True)
        parts = [None if indices is None else loader.take() for loader, indices in wanted]
        self.fetch_seconds += time.perf_counter() - started
        return parts

    def end_epoch(self) -> None:
        self.steps = []
        for loader in self._loaders:
            loader.end_epoch()

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()
