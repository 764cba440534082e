"""The cohort clock: turns ticks into `global_step`, scheduler steps and the steps that loggers see."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...core.protocol.messages import Ticks
from ...core.training.window import Step
from ..lightning.train_loop import TrainLoop
from .dial import Dial
from .hand_counts import HandCounts
from .progress import Extent, Progress


class Clock:
    """In a segment the hooks see the `dial`, which is `watched` unless every rank takes one step in each tick."""

    def __init__(self, loop: TrainLoop, progress: Progress, extent: Extent, dial: Dial) -> None:
        self.loop, self.callbacks, self.progress, self.extent = loop, loop.callbacks, progress, extent
        self.hand = None if loop.trainer.lightning_module.automatic_optimization else HandCounts(loop.trainer)
        self.step_ceiling, self.dial, self.watched = math.inf, dial, False
        # A stream that is read to its end: the rank's own place in it is DDP's.
        self.has_own_batches = not extent.dealt and (extent.batches == math.inf or not loop.is_limited)
        self._in_segment, self._shown = False, 0
        dial.begin_epoch(progress, extent)
        self._averagers, loop.callbacks.batches = loop.callbacks.averagers, self.batches
        self._logged = progress.first_logged + progress.tick
        self.loop.global_step = self.global_step

    @property
    def global_step(self) -> int:
        progress = self.progress
        if self.hand is None:
            return progress.first_step + progress.tick
        return progress.first_step + (progress.counts[0] if progress.counts else 0)

    def batches(self) -> int:
        """The batches that a rank has run by now under DDP."""
        return int(min(self.progress.tick * self.progress.accumulate, self.extent.batches))

    def steps_per_tick(self) -> float | None:
        """None until manual optimization has shown it."""
        progress = self.progress
        if self.hand is None:
            return 1.0
        return progress.tallies[0] / progress.ledger.done if progress.tallies and progress.ledger.done else None

    def ticks(self, stop: float) -> Ticks:
        span = Ticks(nominal=self.progress.nominal, tick=self.progress.tick, stop=stop, tallies=self.progress.tallies)
        rate, earlier = self.steps_per_tick() or 1.0, self.progress.first_logged
        return replace(span, global_step=self.global_step, steps_per_tick=rate, earlier=earlier)

    def share_of_fit(self, tick: float) -> float:
        """How much of the whole `fit` is done by then, as far as `max_steps` and `max_epochs` tell."""
        trainer, progress = self.loop.trainer, self.progress
        tick = tick if math.isfinite(tick) else progress.tick
        shares = [0.0]
        if trainer.max_steps > 0:
            to_come = (tick - progress.tick) * (self.steps_per_tick() or 1.0)
            shares.append((self.global_step + to_come) / trainer.max_steps)
        if trainer.max_epochs and trainer.max_epochs > 0:
            shares.append((progress.epoch + tick / max(1, self.extent.ticks)) / trainer.max_epochs)
        return min(1.0, max(shares))

    def begin_segment(self, stop: float, *, watched: bool) -> None:
        self._in_segment, self.watched = True, watched
        self.dial.begin_segment(stop)
        self._show()

    def end_segment(self) -> None:
        self._in_segment = False
        self._show()

    def stepped(self, step: Step) -> None:
        if self.hand is not None:
            self.dial.set_rate(self.hand.rate(self.progress))
        self.dial.stepped(step)

    def averaged(self, tick: int) -> None:
        self.dial.catch_up(tick)
        self._show()

    def advance(self, tick: int) -> None:
        """Move forward, never back, taking along all that follows the clock step by step."""
        progress = self.progress
        progress.tick = max(progress.tick, min(tick, progress.scheduled))
        self._count_by_hand()
        while progress.tick < tick:
            progress.tick = progress.scheduled = progress.tick + 1
            self._count_by_hand()
            self.loop.global_step = self.global_step
            if self.hand is None:
                self.loop.step_schedulers("step", self.batches())
            if self._averagers:
                self.callbacks.end_batch(self._averagers, self.loop.outputs)
        self._show()

    def finish_epoch(self) -> None:
        self.progress.finished = True
        self._count_by_hand()
        self.loop.global_step = self.global_step
        self.loop.step_schedulers("epoch", self.batches())

    def raise_counts(self, counts: Sequence[int]) -> None:
        assert self.hand is not None
        before = self.progress.counts or (0,) * len(counts)
        for number, (old, new) in enumerate(zip(before[1:], counts[1:], strict=False)):
            self.hand.step_scheduler(number, new - old)
        self.progress.counts = tuple(max(pair) for pair in zip(before, counts, strict=False))
        self.loop.global_step = self.global_step

    def expect(self, tick: int) -> bool:
        """Say whether the step that leads to `tick` is logged: it is if it crosses a multiple of the interval."""
        every = self.loop.trainer.log_every_n_steps
        mark = (self.progress.first_logged + tick) // every * every if every else 0
        crosses = mark > self._logged
        if crosses:
            self._logged, self.loop.logged = mark, max(self.loop.logged, mark - 1)
        self.loop.log_now = crosses
        return crosses

    def present(self, *, in_batch_end: bool = False, closing: bool = False) -> None:
        """Write the clock into Lightning's counters, which checkpoints store. The loggers' lags until `closing`."""
        progress, batches = self.progress, self.batches()
        logged = progress.first_logged + (progress.tick if closing else max(0, progress.tick - 1))
        total = progress.first_batch + batches
        self.loop.set_batches(batches, total, last=progress.finished, in_batch_end=in_batch_end)
        self.loop.set_steps(self.global_step - progress.first_step, self.global_step)
        self.loop.logged = max(logged, self.loop.logged)

    def _count_by_hand(self) -> None:
        if self.hand is not None:
            counts = self.hand.due(self.progress, self.progress.tick, finished=self.progress.finished)
            if not (self.steps_per_tick() or 0.0).is_integer():  # An estimate must not jump over a checkpoint's step.
                counts[0] = int(min(counts[0], self.step_ceiling - self.progress.first_step))
            self.raise_counts(counts)

    def _show(self) -> None:
        value, dial = self.global_step, self.dial
        if self._in_segment:
            if dial.shown != self.progress.tick:
                value = self.progress.first_step + int(dial.shown * dial.rate)
            value = self._shown = max(value, self._shown)
        self.loop.global_step = dial.global_step(value) if self._in_segment and self.watched else value
