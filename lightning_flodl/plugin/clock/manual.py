"""Under manual optimization: how fast `global_step` moves, and whether the script accumulates gradients by hand."""

from collections.abc import Collection, Sequence

from ...rank.cohort import Record
from .hand_counts import OPTIMIZERS, HandCounts


class Habit(Record):
    """The optimizers take `rate` steps in a tick, which is 0 if unknown, and step once in `accumulation` batches."""

    rate: float
    accumulation: int
    is_new: bool


def agreed_habit(habits: Sequence[Habit]) -> Habit:
    """That of the first rank which has seen it change, or which knows it at all."""
    known = sorted(habits, key=lambda habit: (not habit.is_new, not habit.rate))[0]
    return Habit(known.rate, max(habit.accumulation for habit in habits), is_new=False)


class Manual:
    """One fit's. Its rate `has_changed` since the ranks last agreed on it."""

    def __init__(self, hand: HandCounts) -> None:
        self.accumulation = 1
        self.has_changed = False
        self._hand = hand
        self._steady_rate: float | None = None
        self._batches_since_step = 0

    def begin_epoch(self) -> None:
        self._batches_since_step = 0

    def stepped(self, optimizer_steps: int, cycles: Collection[int], *, is_last: bool) -> None:
        """The script has taken remainders of `batch_idx` by the numbers in `cycles`."""
        rhythm, rate = self._hand.rhythms[OPTIMIZERS], self._steady_rate
        self._batches_since_step += 1
        batches = self._batches_since_step
        if not optimizer_steps:
            rhythm.is_regular = False
            if self.accumulation == 1:
                self.accumulation = min((cycle for cycle in cycles if cycle > 1), default=1)
        elif batches > 1 and batches in cycles and not is_last:
            self.accumulation = batches
        if rhythm.is_regular:
            rate = rhythm.usual
        elif self.accumulation == 1:
            rate = None
        elif optimizer_steps and not is_last:
            rate = optimizer_steps / batches if batches == self.accumulation else None
        if optimizer_steps:
            self._batches_since_step = 0
        self.has_changed |= None not in (rate, self._steady_rate) and rate != self._steady_rate
        self._steady_rate = rate

    def rate(self) -> float:
        return self._hand.mean_rate() if self._steady_rate is None else self._steady_rate

    def habit(self) -> Habit:
        habit = Habit(self.rate(), self.accumulation, self.has_changed)
        self.has_changed = False
        return habit
