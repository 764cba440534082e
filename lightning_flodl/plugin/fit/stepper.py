"""One optimizer step: its batches go through Lightning's own `advance`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ...core.protocol.messages import PATIENT, STEPPING
from ...core.training.window import Step
from ...wire.shared import Pulse
from ..clock.clock import Clock
from ..lightning.train_loop import TrainLoop
from ..loaders.sources import Source

# A rank's first steps may compile, or start workers.
FIRST_STEPS = 3


class Stepper:
    """`batches` and `steps` count this rank's in the epoch. With `skip`, a hook has asked to skip the rest of it."""

    _step: Step

    def __init__(self, loop: TrainLoop, source: Source, clock: Clock, pulse: Pulse) -> None:
        self.loop, self.source = loop, source
        self.batches = self.steps = self.position = 0
        self.skip = self.logs_due = False
        self._clock, self._pulse = clock, pulse
        self._manual_steps, self._compiled = 0, loop.compiled_step()

    @contextmanager
    def stepping(self, after_step: Callable[[], None]) -> Iterator[None]:
        """`after_step` runs between the optimizer's step and `on_train_batch_end`."""
        loop, hand = self.loop, self._clock.hand

        def stepped() -> None:
            self.steps += 1
            if hand is not None:
                hand.count_step(loop.manual_steps - self._manual_steps)
            self._clock.stepped(self._step)
            after_step()

        loop.accumulating, loop.after_step, loop.stepping = self.source.accumulating, stepped, True
        loop.count_locally(self.batches)
        try:
            with hand.catching_schedulers() if hand else nullcontext():
                yield
        finally:
            loop.stepping, loop.batch_idx, loop.callbacks.at_stop = False, None, bool

    def step(self, step: Step, stop: float) -> None:
        loop, source, clock = self.loop, self.source, self._clock
        self.logs_due |= clock.expect(step.tick)
        loop.log_now |= loop.trainer.should_stop
        activity = STEPPING if loop.steps_taken >= FIRST_STEPS else PATIENT
        self._step, self._manual_steps, self.position = step, loop.manual_steps, source.begin_step()
        loop.callbacks.at_stop = lambda: step.tick == stop and not source.accumulating()
        self._pulse.beat(activity, self.position)
        # Compiled code compares plain numbers, so what it waits for shows only in a step that is not compiled.
        eager = clock.watched and not loop.steps_taken and self._compiled and "global_step" in self._compiled.co_names
        try:
            with torch.compiler.set_stance("force_eager") if eager else nullcontext():
                self._run_batches(last=step.tick == clock.extent.ticks)
        except StopIteration:
            self.skip = loop.skipped
            if not (self.skip or source.exhausted):
                raise RuntimeError("A training hook raised StopIteration, which would end the epoch early.") from None
        self._pulse.beat(activity)

    def loss(self) -> Tensor | None:
        outputs = self.loop.outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return None
        return loss * (self._clock.progress.accumulate if self._clock.hand is None else 1)

    def _run_batches(self, *, last: bool) -> None:
        loop, source, clock, first = self.loop, self.source, self._clock, self.batches
        while self.batches == first or source.accumulating():
            source.begin_batch()
            if clock.has_own_batches:
                index, loop.is_last = source.consumed - 1, False
            else:
                loop.is_last = last and not source.accumulating()
                index = clock.dial.batch_idx(self.steps, self.batches - first, last=loop.is_last)
            if clock.watched and not clock.has_own_batches:
                by_hand = self._compiled and clock.hand  # Compiled code would take remainders of the plain number.
                index = self.batches if by_hand else clock.dial.watched_batch_idx(index, self.batches)
            loop.batch_idx = index - 1  # Lightning adds one.
            loop.epochs.advance(source.fetcher)
            self.batches += 1
