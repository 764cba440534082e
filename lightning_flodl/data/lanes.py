"""Reads the sources of `Shards` in lanes.

A lane is one DataLoader worker that reads the sources which it is given, one after the other, into batches.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from torch.utils.data import DataLoader, Dataset

from .pieces import Collate
from .shards import Reading, Shards
from .workers import as_worker, pinned

AnyShards = Shards[Any, object]
# A lane that is on its way to an offset answers this often, so that its rank can show progress.
_SKIP_SECONDS = 1.0


class Ticket(NamedTuple):
    """An order to a lane to read `source` from `offset` on.

    A source that is to be read anew gets a ticket with another `number`.
    """

    number: int
    source: int
    offset: int
    seed: int


@dataclass(frozen=True)
class Request:
    """Asks a lane for its next batch, to be read from these `tickets`.

    With `flush` no more tickets will follow, so the batch may be short.
    """

    tickets: tuple[Ticket, ...]
    flush: bool


@dataclass(frozen=True)
class Loaded:
    """A lane's answer to a request: a `batch` of so many `samples`, if it has one, and how far it has read.

    `spans` has, by ticket, how many samples were used up, and whether the source has ended. If the tickets did not fill
    a batch, `dry` is the request on which the lane ran dry.
    """

    spans: dict[int, tuple[int, bool]]
    samples: int = 0
    batch: object = None
    dry: Request | None = None

    def pin_memory(self) -> "Loaded":
        return replace(self, batch=pinned(self.batch))


class Reader(Dataset[Loaded]):
    """The worker's side of a lane: a dataset that takes a `Request` as its index, and reads the next batch.

    A `batch_size` of None means that each sample is a batch.
    """

    def __init__(self, shards: AnyShards, batch_size: int | None, collate: Collate, *, drop_last: bool) -> None:
        self._shards = shards
        self._batch_size = batch_size
        self._collate = collate
        self._drop_last = drop_last
        self._open: dict[int, Reading[object]] = {}
        self._read: dict[int, list[object]] = {}
        self._ended: set[int] = set()

    def __getitem__(self, request: Request) -> Loaded:
        live = {ticket.number for ticket in request.tickets}
        size = self._batch_size or 1
        self._open = {number: each for number, each in self._open.items() if number in live}
        self._read = {number: each for number, each in self._read.items() if number in live}
        self._ended &= live
        lacking = size - sum(map(len, self._read.values()))
        for ticket in (ticket for ticket in request.tickets if ticket.number not in self._ended):
            if not lacking:
                break
            if ticket.number not in self._open:
                self._open[ticket.number] = Reading(self._shards, ticket.source, ticket.seed)
            if not self._open[ticket.number].skip_towards(ticket.offset, _SKIP_SECONDS):
                return Loaded({})
            lacking -= self._take(ticket.number, lacking)
        if 0 < lacking < size and not request.flush:
            return Loaded({}, dry=request)
        read = self._read
        self._read = {}
        dry = request if lacking else None
        spans = {number: (len(samples), number in self._ended) for number, samples in read.items()}
        samples = [sample for each in read.values() for sample in each]
        if not samples or (lacking and self._drop_last):
            return Loaded(spans, dry=dry)
        return Loaded(spans, len(samples), self._collate(samples if self._batch_size else samples[0]), dry)

    def _take(self, number: int, most: int) -> int:
        self._read.setdefault(number, []).extend(taken := self._open[number].take(most))
        if len(taken) < most:
            self._ended.add(number)
            del self._open[number]
        return len(taken)


@dataclass(frozen=True)
class _Start:
    """Calls the user's `worker_init_fn` with the worker's number and info that it would find in their own loader."""

    function: Callable[[int], object]
    number: int
    count: int
    shards: AnyShards

    def __call__(self, _: int) -> None:
        with as_worker(self.number, self.count, self.shards):
            self.function(self.number)


def _as_it_is(loaded: Loaded) -> Loaded:
    return loaded


class Lane:
    """The rank's side of a lane: it starts the worker, and takes its batches.

    torch asks for a request each time that it hands a batch over, and gets the present `request`.
    """

    def __init__(self, loader: DataLoader[object], number: int, collate: Collate) -> None:
        self.request = Request((), flush=False)
        self.dry_on = cast(Request | None, None)
        self._loader = loader
        self._number = number
        self._collate = collate
        self._batches: Iterator[Loaded] | None = None

    @property
    def is_idle(self) -> bool:
        dry = self.dry_on
        request = self.request
        spent = dry is not None and dry.flush >= request.flush and set(dry.tickets).issuperset(request.tickets)
        return spent or not request.tickets

    def start(self) -> None:
        if self._batches is not None:
            return
        own = self._loader
        shards = cast(AnyShards, self._loader.dataset)
        start = own.worker_init_fn and _Start(own.worker_init_fn, self._number, own.num_workers, shards)
        loader = DataLoader(
            Reader(shards, own.batch_size, self._collate, drop_last=own.drop_last),
            batch_size=None,
            sampler=iter(lambda: self.request, None),
            num_workers=min(1, own.num_workers),
            collate_fn=cast(Collate, _as_it_is),
            pin_memory=own.pin_memory,
            timeout=own.timeout,
            worker_init_fn=start,
            multiprocessing_context=own.multiprocessing_context,
            generator=own.generator,
            prefetch_factor=own.prefetch_factor,
        )
        self._batches = iter(loader)

    def take(self) -> Loaded:
        self.start()
        assert self._batches is not None
        return next(self._batches)

    def stop(self) -> None:
        """torch ends the worker when its iterator goes."""
        self._batches = None
        self.dry_on = None
