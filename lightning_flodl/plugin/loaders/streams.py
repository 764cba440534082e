"""Reads a stream that stays with its rank, and keeps the place in it that the model has reached."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import cast

from ...core.pacing.ledger import LedgerState, Read, Reading
from ...data.pieces import count_samples
from ...engine.checkpoint.types import StateDict
from ...engine.loaders.sources import Source
from ...engine.progress import Anchor, Progress
from ..lightning import loaders
from ..lightning.types import Fetcher


def still_needed(anchors: Sequence[Anchor], offset: int) -> list[Anchor]:
    """The last anchor that `offset` has reached, and those beyond it: the fetcher is a batch ahead of the model."""
    reached = [anchor for anchor in anchors if anchor[0] <= offset]
    return [*reached[-1:], *(anchor for anchor in anchors if anchor[0] > offset)]


def anchor_for(progress: Progress, number: int) -> Anchor | None:
    """What the loaders of that stream are to load. Without one, they start afresh."""
    anchors = progress.anchors[number]
    offset = dict(progress.ledger.offsets).get(number, 0)
    return next((each for each in reversed(anchors) if progress.finished or each[0] <= offset), None)


class Stream(Source):
    """Supplies a rank's batches from its own stream, through Lightning's own fetcher.

    `number` says which of the epoch's streams it is. A rank that has joined within the epoch has none.
    """

    keeps_ended = True

    def __init__(self, fetcher: Fetcher, beat: Callable[[], None], *, started: bool) -> None:
        """`started`: the iteration that `setup_data` has begun is good for the first epoch."""
        self._own = fetcher
        self._beat = beat
        self._started = started
        self.fetcher = fetcher if loaders.fetches_itself(fetcher) else cast(Fetcher, self)
        self.is_stateful = loaders.is_stateful(fetcher.combined_loader, any)
        self.number: int | None = None
        self.sized = False
        self._idle = False
        self._step_ends_at = 0
        self._samples = 0
        self._base = 0
        self._stepped: Read | None = None
        self._states: list[StateDict] = []
        self._must_load = False
        self._has_run_out = False

    @property
    def exhausted(self) -> bool:
        return self._idle or self._own.done

    @property
    def done(self) -> bool:
        return self._own.done

    def begin_epoch(self, progress: Progress, number: int | None, length: int | None, loaded: Anchor | None) -> None:
        """`length` is the stream's own. The Trainer's limit is the cohort's, so a fast rank may go beyond it.

        `setup_data` has given the loaders the state that is `loaded`, if any.
        """
        self._progress = progress
        self.number = number
        self._length = length
        self.sized = length is not None
        self._samples = 0
        self._stepped = None
        self.consumed = 0
        base, states = loaded or (0, [])
        if states:
            self._states = states
            self._must_load = not self._started
        if number is None:
            self._idle = True
            self._started = False
            return
        offset = dict(progress.ledger.offsets).get(number, 0)
        ended = number not in progress.ledger.open
        self._idle = progress.finished or (ended and (not self.is_stateful or base == offset))
        if self._idle:  # From a state at the stream's end, `setup_data` has begun the next epoch.
            self._started &= self.is_stateful
        else:
            self._seek(base, offset)

    def first_anchor(self) -> Anchor | None:
        """Where an epoch begins, the state from before its first batch was fetched."""
        fresh = self._states and not (self._idle or self._progress.ledger.done)
        return (0, self._states) if fresh else self.anchor()

    def anchor(self) -> Anchor | None:
        """The loaders' own state, with the offset that it stands for.

        If only some of the loaders are stateful, there is an anchor only at the stream's end.
        """
        combined = self._own.combined_loader
        if not self.is_stateful or self._idle or not (self._own.done or loaders.is_stateful(combined, all)):
            return None
        self._run_out()
        self._states = copy.deepcopy(loaders.states_of(combined))
        return self._base + self._own.fetched, self._states

    def begin_step(self) -> int:
        self._step_ends_at = self.consumed + self._progress.accumulate
        return -1

    def begin_batch(self) -> None:
        self.consumed += 1

    def accumulating(self) -> bool:
        return self.consumed < self._step_ends_at and not self._own.done

    def __next__(self) -> object:
        fetched = next(self._own)
        self._samples += count_samples(fetched[0])
        return fetched

    def take(self) -> list[object]:
        return [next(self)]

    def stepped(self) -> None:
        self._stepped = self._read()
        if self.fetcher is self._own:
            self._samples += count_samples(loaders.latest_batch(self._own))

    def own_reads(self) -> tuple[Read, ...]:
        return () if self._stepped is None else (self._stepped,)

    def hand_in(self) -> Reading:
        read = self._read()
        samples = self._samples
        self._samples = 0
        return Reading(() if read is None else (read,), samples)

    def rewind(self, ledger: LedgerState) -> None:
        if self.number is None:
            return
        anchor = anchor_for(self._progress, self.number) if self._progress.anchors else None
        anchor = anchor or next(iter(self._progress.anchors[self.number] if self._progress.anchors else ()), None)
        self._states, self._must_load = (anchor[1], True) if anchor else ([], False)
        self._samples = 0
        self._stepped = None
        self._seek(anchor[0] if anchor else 0, dict(ledger.offsets).get(self.number, 0))

    def _read(self) -> Read | None:
        if self.number is None or self._idle:
            return None
        return self.number, self._base + loaders.handed_out(self._own), self._own.done

    def _run_out(self) -> None:
        """Lightning stops at a loader's length, and a stateful one would not know that its pass is over."""
        if self.sized and self._own.done and not self._has_run_out:
            self._has_run_out = True
            next(cast(Iterator[object], self._own.iterator), None)

    def _seek(self, base: int, offset: int) -> None:
        """Move the loaders, which stand at `base`, on to `offset` by skipping batches."""
        if self._must_load:
            loaders.load_states(self._own.combined_loader, self._states)
        if not self._started:
            iter(self._own)
        self._must_load = False
        self._has_run_out = False
        self._started = False
        self._base = base
        self.consumed = offset
        self._step_ends_at = 0
        loaders.set_length(self._own, None if self._length is None else self._length - base)
        with suppress(StopIteration):
            while base + loaders.handed_out(self._own) < offset:
                loaders.skip_batch(self._own)
                self._beat()
