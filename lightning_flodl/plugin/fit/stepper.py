"""Runs one optimizer step on a rank, by passing each of the step's batches through Lightning's own `advance`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import cast

import torch
from torch import Tensor

from ...core.training.window import Step
from ...engine.loaders.sources import Source
from ..clock.clock import TrainerClock
from ..lightning.loaders import SourceFetcher
from ..lightning.train_loop import TrainLoop
from ..lightning.types import Fetcher
from ..loaders.streams import Stream


class Stepper:
    """Runs this rank's optimizer steps in one epoch, and sets the counters that each batch's hooks see.

    With `skip`, a hook has asked to skip the rest of the epoch. With `logs_due`, a step of this window has been logged.
    """

    def __init__(self, loop: TrainLoop, source: Source, clock: TrainerClock) -> None:
        self.loop = loop
        self.source = source
        self.skip = False
        self.logs_due = False
        self._clock = clock
        self._manual_steps = 0
        self._batches_before = 0
        if isinstance(source, Stream):
            self._fetcher = source.fetcher
        else:
            self._fetcher = cast(Fetcher, SourceFetcher(source, loop.fetcher.combined_loader, loop.trainer.profiler))

    @contextmanager
    def stepping(self, after_step: Callable[[], None]) -> Iterator[None]:
        """`after_step` runs between the optimizer's step and `on_train_batch_end`."""
        loop = self.loop
        clock = self._clock

        def stepped() -> None:
            clock.stepped(loop.manual_steps - self._manual_steps, clock.own_batches - self._batches_before + 1)
            with clock.hand.letting_through():
                after_step()
            clock.before_batch_end()

        loop.accumulating = self.source.accumulating
        loop.after_step = stepped
        loop.stepping = True
        loop.after_optimizer = lambda: clock.optimizer_stepped(loop.manual_steps - self._manual_steps)
        try:
            with clock.hand.catching_schedulers():
                yield
        finally:
            loop.stepping = False
            loop.batch_idx = None
            loop.callbacks.at_stop = bool

    def step(self, step: Step, stop: float, taken: int) -> None:
        """Take a step in a segment that ends at the tick `stop`, after so many have been `taken` in the epoch."""
        loop = self.loop
        source = self.source
        clock = self._clock
        self.logs_due |= clock.begin_step(step, is_first=not taken)
        loop.log_now |= loop.trainer.should_stop
        self._manual_steps = loop.manual_steps
        self._batches_before = clock.own_batches
        loop.callbacks.at_stop = lambda: (step.tick == stop or clock.is_at_ceiling) and not source.accumulating()
        is_eager = not clock.is_exact and clock.dial.takes_eager_step()
        try:
            with torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
                self._run_batches(step, taken, is_eager=is_eager)
            clock.end_step()
        except StopIteration:
            self.skip = loop.skipped
            if not (self.skip or source.exhausted):
                raise RuntimeError("A training hook raised StopIteration, which would end the epoch early.") from None

    def loss(self) -> Tensor | None:
        outputs = self.loop.outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return None
        return loss * (self._clock.progress.accumulate if self._clock.manual is None else 1)

    def _run_batches(self, step: Step, taken: int, *, is_eager: bool) -> None:
        loop = self.loop
        source = self.source
        clock = self._clock
        first = self._batches_before
        progress = clock.progress
        while clock.own_batches == first or source.accumulating():
            source.begin_batch()
            within = clock.own_batches - first
            by_clock = int(min(clock.shown * progress.accumulate + within, clock.extent.batches - 1))
            loop.is_last = not clock.has_own_batches and step.tick == clock.extent.ticks and not source.accumulating()
            if clock.has_own_batches:
                index = source.consumed - 1
                if clock.manual is not None and not (clock.is_exact or loop.is_step_compiled):
                    index = clock.dial.watched_batch_idx(index, index, accumulates=True)
            elif clock.is_exact:
                index = int(clock.extent.batches - 1) if loop.is_last else by_clock
            else:
                index = by_clock = clock.dial.batch_idx(taken, within, last=loop.is_last)
                # Compiled code would take remainders of the plain number.
                is_plain = clock.manual is not None and loop.is_step_compiled and not is_eager
                clock.dial.batches.is_compiled |= is_plain
                accumulates = clock.manual is not None and clock.manual.skips_batches
                watched = clock.dial.watched_batch_idx(index, clock.own_batches, accumulates=accumulates)
                index = clock.own_batches if is_plain else watched
            loop.set_batches(int(index), progress.first_batch + by_clock, last=False, in_batch_end=False)
            loop.batch_idx = index - 1  # Lightning adds one.
            loop.epochs.advance(self._fetcher)
            clock.own_batches += 1
