"""Counts the optimizer steps and the scheduler steps that the script makes by hand, as DDP would have made them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest

from torch.optim.lr_scheduler import LRScheduler

from ...core.protocol.messages import Struct
from ...engine.overrides import Overrides
from ...engine.progress import Extent, Progress
from ..patches.script.own_schedulers import catch_steps
from .rhythm import Rhythm

# The place of the optimizers' steps in every list of counts. The schedulers follow.
OPTIMIZERS = 0


class Estimate(Struct):
    """Holds a rank's `counts` of optimizer and scheduler steps at a segment's end.

    The rank's own steps have got as far as `tick`.
    """

    tick: int
    counts: tuple[int, ...]


class HandCounts:
    """Counts the script's own calls of optimizers and schedulers in one fit, and keeps the schedulers at DDP's count.

    `progress.counts` has the optimizer steps of the epoch, and the steps that each scheduler has taken.

    While the clock `is_exact`, a scheduler steps when it is called. Otherwise the call is only counted, and the
    scheduler takes the steps that its `Rhythm` gives, or else those that the cohort's tallies give.
    """

    _progress: Progress
    _extent: Extent

    def __init__(self) -> None:
        self.is_exact = False
        self.rhythms = [Rhythm()]
        self._schedulers: list[LRScheduler] = []
        self._is_catching = False
        # The calls of this rank since its last snapshot, and its steps.
        self._open = [0]
        self._open_steps = 0
        # The running step's calls, and how many of them a rhythm has been told of.
        self._calls = [0]
        self._told: dict[int, int] = {}
        self._batches = 1
        # Each step that may yet be taken back: the tick that it leads to, and its calls.
        self._recent: list[tuple[int, list[int]]] = []

    def begin_epoch(self, progress: Progress, extent: Extent, schedulers: Sequence[LRScheduler]) -> None:
        known = {id(each): rhythm for each, rhythm in zip(self._schedulers, self.rhythms[1:], strict=True)}
        self.rhythms[1:] = [known.get(id(each)) or Rhythm() for each in schedulers]
        self._schedulers = list(schedulers)
        self._progress = progress
        self._extent = extent
        self._recent = []
        self.hand_in()
        for rhythm in self.rhythms:
            rhythm.begin_epoch()
        self._set_rhythms()

    def catching_schedulers(self) -> Overrides:
        overrides = Overrides()
        for number, scheduler in enumerate(self._schedulers, 1):
            catch_steps(scheduler, partial(self._catch, number), overrides)
        overrides.callback(setattr, self, "_is_catching", False)
        return overrides

    @contextmanager
    def letting_through(self) -> Iterator[None]:
        """Let schedulers step uncounted: for the clock's calls, and for hooks that all ranks run equally often."""
        before = self._is_catching
        self._is_catching = False
        try:
            yield
        finally:
            self._is_catching = before

    def begin_step(self, tick: int) -> None:
        self._calls = [0] * len(self.rhythms)
        self._told = {}
        self._is_catching = True
        if self.is_exact:
            self._recent.append((tick, self._calls))

    def stepped(self, optimizer_steps: int, batches: int, tick: int, *, is_awaited: bool) -> None:
        """A scheduler that has had its usual calls moves now, and any other at the step's end."""
        self._calls[OPTIMIZERS] = optimizer_steps
        self._open[OPTIMIZERS] += optimizer_steps
        self._open_steps += 1
        self._batches = batches
        if self.is_exact:
            self._add_count(OPTIMIZERS, optimizer_steps)
        self._tell(OPTIMIZERS, tick, is_awaited=False)
        for number, rhythm in enumerate(self.rhythms):
            if number not in self._told and self._as_in_full_step(number) == rhythm.usual != 0:
                self._tell(number, tick, is_awaited=is_awaited)

    def end_step(self, tick: int, *, is_awaited: bool) -> None:
        self._is_catching = False
        for number, rhythm in enumerate(self.rhythms):
            if number not in self._told:
                self._tell(number, tick, is_awaited=is_awaited)
            elif late := self._calls[number] - self._told[number]:
                rhythm.add_late(late, is_awaited=is_awaited)

    def follow(self, tick: int, *, in_step: bool = False) -> None:
        """Bring the counts to this tick. `in_step`, a scheduler waits until the running step's calls are known."""
        if not self.is_exact:
            moving = [not in_step or number in self._told for number in range(len(self.rhythms))]
            self._raise_counts([self.estimate(n, tick) if moves else 0 for n, moves in enumerate(moving)])

    def estimate(self, number: int, tick: int) -> int:
        return self._by_rhythm(number, tick) if self.rhythms[number].is_regular else self._by_tallies(number, tick)

    def mean_rate(self) -> float:
        """The optimizers' steps in a tick."""
        steps = self._progress.ledger.done + self._open_steps
        return (self._open[OPTIMIZERS] + sum(self._progress.tallies[:1])) / max(1, steps)

    def hand_in(self) -> tuple[int, ...]:
        tallies = tuple(self._open)
        self._open = [0] * len(self.rhythms)
        self._open_steps = 0
        return tallies if any(tallies) else ()

    def committed(self, tick: int) -> None:
        self._recent = [(reached, calls) for reached, calls in self._recent if reached >= tick]

    def take_back(self, tick: int) -> None:
        """The steps after this tick will be taken again. A scheduler cannot go back, so it lets their calls pass."""
        undone = [sum(column) for column in zip(*(calls for to, calls in self._recent if to > tick), strict=True)]
        self._recent = [(reached, calls) for reached, calls in self._recent if reached <= tick]
        if undone:
            self._add_count(OPTIMIZERS, -undone[OPTIMIZERS])
            self._progress.ahead = tuple(
                map(sum, zip(self._padded(self._progress.ahead), (0, *undone[1:]), strict=True))
            )

    def own_estimate(self, *, finished: bool) -> Estimate:
        progress = self._progress
        if self.is_exact:
            return Estimate(progress.tick, self._due_counts())
        counts = [
            self._by_rhythm(number, progress.tick)
            if rhythm.is_regular
            else self._by_tallies(number, progress.tick, finished)
            for number, rhythm in enumerate(self.rhythms)
        ]
        return Estimate(self.rhythms[OPTIMIZERS].tick, tuple(counts))

    def settle(self, estimates: Sequence[Estimate], *, most_steps: float, is_level: bool) -> None:
        """Give all ranks the counts of those that have got furthest. With `is_level`, all have reached one tick."""
        furthest = max(each.tick for each in estimates)
        counts = [max(column) for column in zip(*(e.counts for e in estimates if e.tick == furthest), strict=True)]
        counts[OPTIMIZERS] = int(min(counts[OPTIMIZERS], most_steps))
        self._raise_counts(counts)
        taken = self._progress.counts
        self._progress.counts = (counts[OPTIMIZERS], *taken[1:])
        self._progress.ahead = (0, *(own - agreed for own, agreed in zip(taken[1:], counts[1:], strict=True)))
        if is_level or counts[OPTIMIZERS] == most_steps:
            self._set_rhythms()

    def fit_to(self, progress: Progress) -> None:
        """Make the counts in this state, which is about to be saved, those of its tick and not those of the dial."""
        if not self.is_exact:
            due = [self.estimate(number, progress.tick) for number in range(len(self.rhythms))]
            taken = self._padded(progress.counts)
            progress.counts = (due[OPTIMIZERS], *taken[1:])
            progress.ahead = (0, *(own - each for own, each in zip(taken[1:], due[1:], strict=True)))

    def catch_up_by_tallies(self) -> None:
        """Step the schedulers up to the clock, since a recovery file has them as they were when its segment began."""
        self._raise_counts([0, *(self._by_tallies(n, self._progress.tick) for n in range(1, len(self.rhythms)))])
        self._progress.ahead = ()
        self._set_rhythms()

    def _catch(self, number: int) -> bool:
        """Returns whether the scheduler is not to step now."""
        if not self._is_catching:
            return False
        self._open[number] += 1
        self._calls[number] += 1
        if not self.is_exact:
            return True
        ahead = list(self._padded(self._progress.ahead))
        if is_ahead := ahead[number] > 0:
            ahead[number] -= 1
            self._progress.ahead = tuple(ahead)
        else:
            self._add_count(number, 1)
        return is_ahead

    def _tell(self, number: int, tick: int, *, is_awaited: bool) -> None:
        self._told[number] = self._calls[number]
        self.rhythms[number].add(self._as_in_full_step(number), tick, is_awaited=is_awaited)

    def _as_in_full_step(self, number: int) -> int:
        """The running step's calls, as they would be if the step had a full accumulation of batches.

        The epoch's last accumulation may be short, and any rank may get it.
        """
        calls = self._calls[number]
        full = self._progress.accumulate
        for_each_batch = min(calls // self._batches, (self.rhythms[number].usual or 0) // full)
        return calls + for_each_batch * (full - self._batches)

    def _by_rhythm(self, number: int, tick: int) -> int:
        return self.rhythms[number].at(tick) - self._calls_beyond_epoch(number, tick)

    def _calls_beyond_epoch(self, number: int, tick: int) -> int:
        """The calls for the batches that the epoch's last accumulation lacks, which a rhythm counts too."""
        full = self._progress.accumulate
        return self.rhythms[number].pace // full * int(max(0, tick * full - self._extent.batches))

    def _by_tallies(self, number: int, tick: int, finished: bool = False) -> int:
        progress = self._progress
        calls = self._open[number] + self._padded(progress.tallies)[number]
        steps = max(1, progress.ledger.done + self._open_steps)
        return round(calls * tick / steps) if finished else calls * tick // steps

    def _padded(self, counts: Sequence[int]) -> tuple[int, ...]:
        return (*counts, *[0] * len(self.rhythms))[: len(self.rhythms)]

    def _due_counts(self) -> tuple[int, ...]:
        pairs = zip_longest(self._padded(self._progress.counts), self._padded(self._progress.ahead))
        return tuple(taken - ahead for taken, ahead in pairs)

    def _set_rhythms(self) -> None:
        tick = self._progress.tick
        for number, count in enumerate(self._due_counts()):
            self.rhythms[number].set(count + self._calls_beyond_epoch(number, tick), tick)

    def _add_count(self, number: int, added: int) -> None:
        counts = list(self._padded(self._progress.counts))
        counts[number] += added
        self._progress.counts = tuple(counts)

    def _raise_counts(self, counts: Sequence[int]) -> None:
        before = self._padded(self._progress.counts)
        for scheduler, old, new in zip(self._schedulers, before[1:], counts[1:], strict=True):
            for _ in range(new - old):
                with self.letting_through():
                    scheduler.step()
        self._progress.counts = tuple(map(max, before, counts))
