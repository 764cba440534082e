"""Reads `Shards` on a rank: it hands the leased sources to lanes, and counts what the rank has stepped on."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import cast

from ...core.pacing.ledger import LedgerState, Read, Reading
from ...core.training.window import Lease
from ...data.lanes import AnyShards, Lane, Loaded, Request, Ticket
from ...data.shards import Shards
from ..progress import Progress
from . import dataloaders
from .sources import Source


def has_shards(loader: object) -> bool:
    """Whether the loader reads `Shards`, and its batches are made of what `read` yields and of nothing else."""
    dataset = getattr(loader, "dataset", None)
    plain = isinstance(dataset, Shards) and type(dataset).__iter__ is Shards.__iter__
    return plain and dataloaders.iterates_plainly(cast(dataloaders.Loader, loader))


class LeasedSources(Source):
    """Supplies a rank's batches from the sources of `Shards` that are leased to it.

    A source's position is its place in the epoch's order.

    Lanes read ahead, so a batch may come that has samples of a source which has since gone to another rank. That batch
    is dropped, and its other sources get new tickets from where the rank stands in them.
    """

    sized = False
    # Each maps a source's position to an offset, and to whether that is the source's end. They stand for what has
    # been taken, what has been stepped on, and what is not yet handed in.
    _at: dict[int, tuple[int, bool]]
    _stepped: dict[int, tuple[int, bool]]
    _unreported: dict[int, tuple[int, bool]]
    # For each ticket that is still valid, by its number, the position of its source.
    _tickets: dict[int, int]
    _next: Loaded | None
    _latest: Loaded | None
    _samples: int

    def __init__(
        self, loader: dataloaders.Loader, micro_batch: int | None, beat: Callable[[], None], *, lockstep: bool
    ) -> None:
        self._beat = beat
        self._loader = loader
        self._shards = cast(AnyShards, self._loader.dataset)
        collate = dataloaders.collate_of(self._loader, micro_batch)
        self._lanes = deque(Lane(self._loader, n, collate) for n in range(max(1, self._loader.num_workers)))
        self.sources = len(self._shards.sources)
        self._numbers = itertools.count()
        self._spare = 1
        # No rank may run dry in a step with collectives, even if each source has one sample.
        self._least = 2 * (self._loader.batch_size or 1) * len(self._lanes) if lockstep else 0
        self._forget()

    @property
    def exhausted(self) -> bool:
        return self._peek() is None and not (self._repeats and self._latest)

    @property
    def done(self) -> bool:
        return self._last and self._peek() is None

    @property
    def wants(self) -> int:
        """How many sources to hold. That allows for the next window, which is at most twice as long as the last."""
        ended = sum(ended for _, ended in self._unreported.values())
        return max(self._least, len(self._lanes) * (1 + self._spare) + 3 * ended)

    def begin_epoch(self, progress: Progress) -> None:
        self._seed = progress.seed + progress.epoch
        self._accumulate = progress.accumulate
        self.consumed = 0
        self._order = self._shards.in_order(range(self.sources), self._seed)

    def lease(self, lease: Lease) -> None:
        assert lease.sources is not None
        offsets = dict(lease.sources.offsets)
        self._last = lease.sources.last
        self._repeats = lease.sources.repeats
        self._at = {position: self._at.get(position, (offset, False)) for position, offset in offsets.items()}
        self._stepped = {position: each for position, each in self._stepped.items() if position in offsets}
        self._tickets = {number: position for number, position in self._tickets.items() if position in offsets}
        if self._next is not None and not self._is_good(self._next):
            self._next = None
        self._assign()
        for lane in (lane for lane in self._lanes if not lane.is_idle):
            lane.start()

    def begin_step(self) -> int:
        self._step_ends_at = self.consumed + self._accumulate
        self.fetch_seconds = 0.0
        return -1

    def begin_batch(self) -> None:
        self.consumed += 1
        if (loaded := self._peek()) is not None:
            self._next = None
            self._latest = loaded
            self._use(loaded)

    def accumulating(self) -> bool:
        return self.consumed < self._step_ends_at and self._peek() is not None

    def take(self) -> list[object]:
        assert self._latest is not None
        return [self._latest.batch]

    def stepped(self) -> None:
        self._stepped |= self._unreported

    def own_reads(self) -> tuple[Read, ...]:
        return tuple((position, *each) for position, each in self._stepped.items())

    def hand_in(self) -> Reading:
        self._spare *= 1 + (self._peek() is None and not self._last and self._spare < self.sources)
        reads = tuple((position, *each) for position, each in self._unreported.items())
        reading = Reading(reads, self._samples, self.wants)
        self._unreported = {}
        self._samples = 0
        return reading

    def rewind(self, ledger: LedgerState) -> None:
        self._forget()

    def end_epoch(self) -> None:
        self._forget()
        for lane in () if self._loader.persistent_workers else self._lanes:
            lane.stop()

    def close(self) -> None:
        for lane in self._lanes:
            lane.stop()

    def _forget(self) -> None:
        self._at = {}
        self._stepped = {}
        self._unreported = {}
        self._tickets = {}
        self._next = None
        self._latest = None
        self._last = False
        self._repeats = False
        self._samples = 0
        self._step_ends_at = 0
        self._assign()

    def _assign(self) -> None:
        """Lanes with the fewest tickets get the sources that have none, until each has `spare` ones."""
        tickets = {
            lane: [each for each in lane.request.tickets if each.number in self._tickets] for lane in self._lanes
        }
        given = set(self._tickets.values())
        free = deque(position for position, (_, ended) in self._at.items() if not ended and position not in given)
        while free and len(fewest := min(tickets.values(), key=len)) <= self._spare:
            position = free.popleft()
            number = next(self._numbers)
            self._tickets[number] = position
            fewest.append(Ticket(number, self._order[position], self._at[position][0], self._seed))
        for lane, own in tickets.items():
            lane.request = Request(tuple(own), flush=self._last and not free)
        self._has_free = bool(free)

    def _is_good(self, loaded: Loaded) -> bool:
        if loaded.spans.keys() <= self._tickets.keys():
            return True
        self._tickets = {number: each for number, each in self._tickets.items() if number not in loaded.spans}
        return False

    def _use(self, loaded: Loaded) -> None:
        self._samples += loaded.samples
        for number, (count, ended) in loaded.spans.items():
            position = self._tickets.pop(number) if ended else self._tickets[number]
            self._at[position] = self._unreported[position] = (self._at[position][0] + count, ended)
        if any(ended for _, ended in loaded.spans.values()):
            self._assign()

    def _peek(self) -> Loaded | None:
        while self._next is None and (self._has_free or not all(lane.is_idle for lane in self._lanes)):
            self._lanes.rotate(-1)
            if (lane := self._lanes[-1]).is_idle:
                if self._has_free:  # Its sources were too short for a batch.
                    self._spare *= 2
                    self._assign()
                continue
            started = time.perf_counter()
            loaded = lane.take()
            self.fetch_seconds += time.perf_counter() - started
            lane.dry_on = loaded.dry
            if not self._is_good(loaded):
                self._assign()
            elif loaded.samples:
                self._next = loaded
            else:
                self._use(loaded)
                self._beat()
        return self._next
