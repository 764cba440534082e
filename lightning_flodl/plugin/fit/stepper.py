"""One optimizer step: its batches go through Lightning's own `advance`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

from torch import Tensor

from ...core.protocol.messages import PATIENT, STEPPING
from ...wire.shared import Pulse
from ..clock.clock import Clock
from ..lightning.train_loop import TrainLoop
from ..loaders.sources import Source

# A rank's first steps may compile, or start workers.
FIRST_STEPS = 3


class Stepper:
    """`batches` and `steps` count this rank's in the epoch. With `skip`, a hook has asked to skip the rest of it."""

    def __init__(self, loop: TrainLoop, source: Source, clock: Clock, pulse: Pulse) -> None:
        self.loop, self.source = loop, source
        self.batches = self.steps = 0
        self.skip = self.logs_due = False
        self._clock, self._pulse = clock, pulse
        self._manual_steps = 0

    @contextmanager
    def stepping(self, after_step: Callable[[], None]) -> Iterator[None]:
        """`after_step` runs between the optimizer's step and `on_train_batch_end`."""
        loop, hand = self.loop, self._clock.hand

        def stepped() -> None:
            self.steps += 1
            if hand is not None:
                hand.count_step(loop.manual_steps - self._manual_steps)
            after_step()

        loop.accumulating, loop.after_step, loop.stepping = self.source.accumulating, stepped, True
        loop.count_locally(self.batches)
        try:
            with hand.catching_schedulers() if hand else nullcontext():
                yield
        finally:
            loop.stepping = False

    def step(self, tick: int) -> None:
        loop, source, clock = self.loop, self.source, self._clock
        self.logs_due |= clock.expect(tick)
        loop.log_now |= loop.trainer.should_stop
        activity = STEPPING if loop.steps_taken >= FIRST_STEPS else PATIENT
        self._pulse.beat(activity, source.begin_step(last=tick == clock.extent.ticks))
        self._manual_steps, loop.first_of_step = loop.manual_steps, True
        try:
            while loop.first_of_step or source.accumulating():
                source.begin_batch()
                loop.epochs.advance(source.fetcher)
                loop.first_of_step = False
                self.batches += 1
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
