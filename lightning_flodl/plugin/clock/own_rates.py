"""Tells a learning rate that the script computes from Lightning's counters from one that follows a count of its own."""

from torch import Tensor

from ...rank.torch_internals import marks_of
from ..lightning.types import Trainer
from .dial import Dial

# A change after so many steps without one must have a cause in the counters.
QUIET_STEPS = 2


class OwnRates:
    """Watches the learning rates through one fit, for changes that Lightning's counters do not explain.

    It sees only changes that hooks make: the clock moves the schedulers between its looks.

    `has_own_count` turns true when a rate changes though the counters repeat, or out of the blue. While the rate
    changes in step after step, `run` has the tick at which that began, and the steps since.
    """

    def __init__(self, trainer: Trainer, dial: Dial) -> None:
        self.has_own_count = False
        self.run: tuple[int, int] | None = None
        self._trainer = trainer
        self._dial = dial
        self._rates: list[object] = []
        self._has_changed = False
        self._shown_before = 0
        self._before_last = 0
        # The clock and the rates at the last step's optimizer, and at its end.
        self._last_step: tuple[int, list[object]] = (-1, [])
        self._last_end: tuple[int, list[object]] = (-1, [])
        self._quiet_steps = 0

    def begin_epoch(self) -> None:
        self.run = None
        self._last_step = (-1, [])
        self._last_end = (-1, [])
        self._quiet_steps = 0

    def begin_step(self) -> None:
        self._rates = self._read()
        self._before_last = self._shown_before
        self._shown_before = self._dial.shown

    def stepped(self, *, may_differ: bool) -> None:
        """A rate that is computed from the counters comes out the same when they repeat, unless they `may_differ`."""
        rates = self._read()
        last_shown, last_rates = self._last_step
        self._has_changed = rates != self._rates
        is_repeat = self._shown_before == last_shown and not may_differ
        self.has_own_count |= self._has_changed and is_repeat and rates != last_rates
        self._last_step = (self._shown_before, rates)

    def clock_moved(self) -> None:
        self._rates = self._read()

    def end_step(self, *, is_awaited: bool) -> None:
        has_moved = self._dial.shown != self._shown_before
        rates = self._read()
        last_shown, last_rates = self._last_end
        changes_late = rates != self._rates
        self.has_own_count |= changes_late and self._dial.shown == last_shown and rates != last_rates
        self._last_end = (self._dial.shown, rates)
        if not (self._has_changed or changes_late):
            self._quiet_steps += has_moved
            self.run = None if self._quiet_steps >= QUIET_STEPS else self.run and (self.run[0], self.run[1] + 1)
        elif self._quiet_steps >= QUIET_STEPS and not (is_awaited or self._has_new_quotient()):
            self.has_own_count = True
        else:
            self._quiet_steps = 0
            first_tick, steps = self.run or (self._shown_before, 0)
            self.run = (first_tick, steps + 1)

    def _has_new_quotient(self) -> bool:
        """Whether `global_step // n` has just changed, for an `n` that the script divides by, as to decay a rate.

        The step before this one may have crossed the multiple.
        """
        scale = self._dial.scale
        before = self._shown_before
        last = scale.step_at(self._dial.shown) + 1
        first = scale.step_at(min(before, self._before_last)) - 1
        return any(last // divisor != first // divisor for divisor in self._dial.steps.divisors)

    def _read(self) -> list[object]:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        return [marks_of(rate) if isinstance(rate := group.get("lr"), Tensor) else rate for group in groups]
