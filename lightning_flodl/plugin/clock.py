"""The cohort clock: turns ticks into `global_step`, scheduler steps and the steps that loggers see."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from .data import Extent
from .internals.callbacks import Callbacks
from .internals.patches import Patches
from .internals.train_loop import Counters, TrainLoop
from .progress import Progress


class HandCounts:
    """Under manual optimization, counts the user's calls of optimizers and schedulers.

    The cohort's calls per step say how many DDP would have made by a tick. The tallies are the optimizers' steps,
    each scheduler's calls, and then its calls on a rank's last batch, which may mean "once per epoch".
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.open = [0] * (1 + 2 * len(self.schedulers))
        self.steps = 0
        self._catching = False

    @contextmanager
    def catching_schedulers(self) -> Iterator[None]:
        patches = Patches()
        for number, scheduler in enumerate(self.schedulers):
            patches.subclass(scheduler, step=self._counting(number, type(scheduler).step))
        self._catching = True
        try:
            yield
        finally:
            patches.undo()

    def _counting(self, number: int, stock: Any) -> Any:
        def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or not self._catching:  # A metric or an epoch is the user's own clock.
                return stock(scheduler, *args, **kwargs)
            self.open[1 + number + len(self.schedulers) * self._trainer.is_last_batch] += 1
            return None

        return step

    def step_scheduler(self, number: int, times: int) -> None:
        catching, self._catching = self._catching, False
        for _ in range(times):
            self.schedulers[number].step()
        self._catching = catching

    def hand_in(self) -> tuple[int, ...]:
        tallies, self.open, self.steps = tuple(self.open), [0] * len(self.open), 0
        return tallies

    def due(self, progress: Progress, tick: int, *, finished: bool) -> list[int]:
        """DDP's count of optimizer steps, and of each scheduler's, after `tick` steps of the epoch."""
        tallies = [sum(pair) for pair in zip_longest(self.open, progress.tallies, fillvalue=0)]
        steps, count = max(1, progress.ledger.done + self.steps), len(self.schedulers)
        calls = [tallies[0]]
        for usual, last in zip(tallies[1 : 1 + count], tallies[1 + count :], strict=False):
            calls.append(usual + last if usual else 0)
        if not finished:
            return [each * tick // steps for each in calls]
        once = [0, *(int(last > 0) for last in tallies[1 + count :])]
        return [max(least, round(each * tick / steps)) for each, least in zip(calls, once, strict=False)]


class Clock:
    def __init__(self, trainer: Any, loop: TrainLoop, callbacks: Callbacks, progress: Progress, extent: Extent) -> None:
        self.progress = progress
        self.extent = extent
        self.hand = None if trainer.lightning_module.automatic_optimization else HandCounts(trainer)
        self.step_ceiling: float = math.inf
        self._trainer = trainer
        self._loop = loop
        self._callbacks = callbacks
        self._averagers = callbacks.of("WeightAveraging")
        self._logged = progress.first_logged + progress.tick
        self._show()

    @property
    def global_step(self) -> int:
        progress = self.progress
        if self.hand is None:
            return progress.first_step + progress.tick
        return progress.first_step + (progress.counts[0] if progress.counts else 0)

    def batches(self, tick: int | None = None) -> int:
        """The batches that a rank has run by then under DDP."""
        ticks = self.progress.tick if tick is None else tick
        return int(min(ticks * self.progress.accumulate, self.extent.batches))

    def steps_per_tick(self) -> float | None:
        """None until manual optimization has shown it."""
        progress = self.progress
        if self.hand is None:
            return 1.0
        return progress.tallies[0] / progress.ledger.done if progress.tallies and progress.ledger.done else None

    def share_of_fit(self, tick: float) -> float:
        """How much of the whole `fit` is done by then, as far as `max_steps` and `max_epochs` tell."""
        trainer, progress = self._trainer, self.progress
        tick = tick if math.isfinite(tick) else progress.tick
        shares = [0.0]
        if trainer.max_steps > 0:
            to_come = (tick - progress.tick) * (self.steps_per_tick() or 1.0)
            shares.append((self.global_step + to_come) / trainer.max_steps)
        if (trainer.max_epochs or 0) > 0:
            shares.append((progress.epoch + tick / max(1, self.extent.ticks)) / trainer.max_epochs)
        return min(1.0, max(shares))

    def advance(self, tick: int) -> None:
        """Move forward, never back, taking along all that follows the clock step by step."""
        progress = self.progress
        progress.tick = max(progress.tick, min(tick, progress.scheduled))
        self._count_by_hand()
        while progress.tick < tick:
            progress.tick = progress.scheduled = progress.tick + 1
            self._count_by_hand()
            self._show()
            if self.hand is None:
                self._loop.step_schedulers("step", self.batches())
            if self._averagers:
                self._callbacks.end_batch(self._averagers, self._loop.outputs, self.batches() - 1)
        self._show()

    def finish_epoch(self) -> None:
        self.progress.finished = True
        self._count_by_hand()
        self._show()
        self._loop.step_schedulers("epoch", self.batches())

    def raise_counts(self, counts: Sequence[int]) -> None:
        assert self.hand is not None
        before = self.progress.counts or (0,) * len(counts)
        for number, (old, new) in enumerate(zip(before[1:], counts[1:], strict=False)):
            self.hand.step_scheduler(number, new - old)
        self.progress.counts = tuple(max(pair) for pair in zip(before, counts, strict=False))
        self._show()

    def expect(self, tick: int) -> bool:
        """Say whether the step that leads to `tick` is logged: it is if it crosses a multiple of the interval."""
        every = self._trainer.log_every_n_steps
        mark = (self.progress.first_logged + tick) // every * every if every else 0
        crosses = mark > self._logged
        if crosses:
            self._logged, self._loop.logged = mark, max(self._loop.logged, mark - 1)
        self._loop.log_now = crosses
        return crosses

    def present(self, *, in_batch_end: bool = False, closing: bool = False) -> None:
        """Until an epoch is `closing`, Lightning has not yet counted its latest step for the loggers."""
        progress, batches = self.progress, self.batches()
        logged = progress.first_logged + (progress.tick if closing else max(0, progress.tick - 1))
        counters = Counters(
            batches=batches,
            total_batches=progress.first_batch + batches,
            steps=self.global_step - progress.first_step,
            global_step=self.global_step,
            logged=max(logged, self._loop.logged),
            last=progress.finished,
        )
        self._loop.present(counters, in_batch_end=in_batch_end)

    def _count_by_hand(self) -> None:
        if self.hand is not None:
            counts = self.hand.due(self.progress, self.progress.tick, finished=self.progress.finished)
            if not (self.steps_per_tick() or 0.0).is_integer():  # An estimate must not jump over a checkpoint's step.
                counts[0] = int(min(counts[0], self.step_ceiling - self.progress.first_step))
            self.raise_counts(counts)

    def _show(self) -> None:
        self._loop.global_step = self.global_step
