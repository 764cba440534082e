"""Hands the script the batches of each step that the engine gives this rank, and keeps the clock for it."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import torch
from torch import Tensor

from ..core.protocol import messages
from ..core.report import WindowReport
from ..data.pieces import Pieces
from ..engine.dealing import Dealing
from ..engine.fit.clock import Clock
from ..engine.fit.driver import Driver
from ..engine.fit.epoch import Epoch
from ..engine.loaders.sliced import Sliced
from ..engine.loaders.sources import Source
from ..engine.progress import Extent, Progress
from ..rank.torch_internals import marks_of
from .objects import Objects
from .optimizer_steps import OptimizerSteps
from .schedulers import MOST_MISSED


class LoopClock(Clock):
    """Moves the schedulers that the script steps in its loop, as the cohort's ticks go by."""

    def __init__(
        self, progress: Progress, extent: Extent, dealing: Dealing, objects: Objects, share: Callable[[float], float]
    ) -> None:
        super().__init__(progress, extent, dealing)
        self._objects = objects
        self._share = share

    def share_of_fit(self, tick: float) -> float:
        return self._share(tick)

    def advance(self, tick: int) -> None:
        super().advance(tick)
        for schedule in self._objects.schedules:
            if schedule.follows:
                schedule.move_to(self.global_step)


class Stepping(Driver):
    """The engine's `Driver` for a loop of the user's own. It lasts for one call of `train`.

    While the script has a batch, `loss_weight` is that batch's part in the step. The script `must_weigh` its loss by
    that if the parts differ. It `wants_stop` once it has asked to end the training. With `checks_habits`, a
    script is refused if it changes a rate or accumulates by a count of its own.
    """

    def __init__(self, objects: Objects, optimizers: OptimizerSteps, *, must_weigh: bool, checks_habits: bool) -> None:
        self.loss_weight = 1.0
        self.last_loss: Tensor | None = None
        self.wants_stop = False
        self.has_read_weight = False
        self.has_read_step = False
        self.recovery: Callable[[], messages.Progress] = dict
        self.listeners: list[Callable[[WindowReport], None]] = []
        self._objects = objects
        self._optimizers = optimizers
        self._must_weigh = must_weigh
        self._checks_habits = checks_habits
        # The learning rates as the script's code is expected to leave them, or None if they are not checked now.
        self._rates: list[object] | None = None
        self._moved_to: list[int] = []
        self._has_optimized = False
        self._steps_with_optimizer = 0
        self._steps_without = 0
        optimizers.before = self._check_rates
        optimizers.after = self._optimizer_stepped
        optimizers.is_training = True

    @property
    def ends_step(self) -> bool:
        return self._optimizers.is_due

    def end(self) -> None:
        self._optimizers.is_training = False

    def for_recovery(self) -> messages.Progress:
        return self.recovery()

    def is_stopping(self) -> bool:
        return self.wants_stop

    def loss(self) -> Tensor | None:
        loss = self.last_loss
        self.last_loss = None
        return loss

    def window_ended(self, report: WindowReport) -> None:
        for listener in self.listeners:
            listener(report)

    def batches(self, epoch: Epoch, source: Source, clock: Clock) -> Generator[object, None, None]:
        """Run the planned segment. The script has finished with a batch when it asks for the next."""
        optimizers = self._optimizers
        progress = clock.progress
        is_first = True
        optimizers.is_engines_turn = True
        try:
            with closing(epoch.steps()) as steps:
                for step in steps:
                    optimizers.mass = source.mass if isinstance(source, Sliced) else 1
                    self.has_read_step = False
                    has_batch = False
                    for batch in self._batches_of_step(source, progress.accumulate):
                        has_batch = True
                        tick = step.tick if optimizers.is_due else progress.tick
                        # A span's first step may set a rate for the span or for its epoch.
                        self._hand_out(progress.first_step + tick, checks_rates=not (is_first or clock.is_exact))
                        yield batch
                        self._take_back()
                    is_first = False
                    for schedule in self._objects.schedules if has_batch else ():
                        schedule.end_step()
                    if has_batch and not clock.is_exact and self._checks_habits:
                        self._count_step()
                    optimizers.end_step()
                    epoch.windows.stepped()
        finally:
            optimizers.is_engines_turn = False
            optimizers.is_running = False

    def _batches_of_step(self, source: Source, accumulate: int) -> Iterator[object]:
        has_more = True
        while has_more:
            source.begin_batch()
            (batch,) = source.take()
            has_more = source.accumulating()
            scale = source.slice.scale if isinstance(source, Sliced) else 1.0
            is_last = not (source.has_weight_left if isinstance(source, Sliced) else has_more)
            pieces = batch if isinstance(batch, Pieces) else Pieces([batch], [1])
            for number, (part, size) in enumerate(zip(pieces.parts, pieces.sizes, strict=True), 1) if scale else ():
                self.loss_weight = scale * size / sum(pieces.sizes) / accumulate
                self._optimizers.is_due = is_last and number == len(pieces.parts)
                yield part

    def _hand_out(self, step: int, *, checks_rates: bool) -> None:
        for schedule in self._objects.schedules:
            schedule.target = step
        self._rates = [] if checks_rates and self._checks_habits else None
        self._note_rates()
        self._optimizers.is_engines_turn = False
        self._optimizers.is_running = True

    def _take_back(self) -> None:
        self._optimizers.is_running = False
        self._optimizers.is_engines_turn = True
        for schedule in self._objects.schedules:
            schedule.target = None
        self._check_rates()
        if self._must_weigh and not self.has_read_weight:
            raise RuntimeError(
                'With micro_batch, and with deal="samples" and accumulation, the batches of a step differ in size. '
                "Multiply each loss by span.loss_weight, and step the optimizer only `if span.ends_step`."
            )

    def _optimizer_stepped(self) -> None:
        self._has_optimized = True
        self._note_rates()

    def _count_step(self) -> None:
        """A step now and then may have no optimizer's step, as after an overflow. An accumulation by hand has many."""
        self._steps_with_optimizer += self._has_optimized
        self._steps_without += not self._has_optimized
        self._has_optimized = False
        if self._steps_without > max(MOST_MISSED, self._steps_with_optimizer / 2):
            raise RuntimeError(
                f"No optimizer has stepped in {self._steps_without} of this rank's "
                f"{self._steps_without + self._steps_with_optimizer} steps, so cohort.step counts steps that were not "
                "taken. To accumulate gradients, pass train(accumulate=...), and step only "
                '`if span.ends_step`. Pacing(deal="batches") turns this check off.'
            )

    def _read_rates(self) -> list[object]:
        groups = self._objects.groups
        return [marks_of(rate) if isinstance(rate := group.get("lr"), Tensor) else rate for group in groups]

    def _note_rates(self) -> None:
        if self._rates is not None:
            self._rates = self._read_rates()
            self._moved_to = [schedule.moved_to for schedule in self._objects.schedules]

    def _check_rates(self) -> None:
        """A rate that changes must follow the cohort's step: through a scheduler of ours, or by reading that step."""
        if self._rates is None or self.has_read_step or self._rates == self._read_rates():
            return
        if self._moved_to == [schedule.moved_to for schedule in self._objects.schedules]:
            raise RuntimeError(
                "A learning rate has changed inside a span, and not by the cohort's step. A fast rank takes more steps "
                "than a slow one, so a count of the script's own goes wrong. Compute the rate from cohort.step, or "
                'step the scheduler that setup has returned. Pacing(deal="equal") gives every rank the same steps, and '
                'Pacing(deal="batches") turns this check off.'
            )


def as_loss(value: Tensor | float) -> Tensor:
    """One number, which stays on its device until the window ends."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach()
    if isinstance(value, Tensor):
        raise ValueError(f"log_loss takes one number, and got a tensor of shape {list(value.shape)}. Take its mean.")
    return torch.tensor(float(value), device="cpu")
