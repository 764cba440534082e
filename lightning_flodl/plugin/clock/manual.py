"""Learns how fast `global_step` moves under manual optimization, and whether the script accumulates by hand."""

from collections.abc import Sequence

from ...core.protocol.messages import Struct
from .hand_counts import OPTIMIZERS, HandCounts
from .watched import Notes


class Habit(Struct):
    """Describes how a script steps its optimizers under manual optimization, as one rank has seen it.

    The optimizers take `rate` steps in a tick, which is 0 if unknown, and step once in `accumulation` batches. The rate
    `is_new` if it has changed since the ranks last agreed on it.
    """

    rate: float
    accumulation: int
    is_new: bool


def agreed_habit(habits: Sequence[Habit]) -> Habit:
    """The habit that all ranks go on with. Its accumulation is the largest of theirs.

    Its rate is that of the first rank which has seen the rate change, or else of the first which knows it at all.
    """
    known = sorted(habits, key=lambda habit: (not habit.is_new, not habit.rate))[0]
    return Habit(known.rate, max(habit.accumulation for habit in habits), is_new=False)


class Manual:
    """Watches the optimizer steps of one fit under manual optimization, to learn their rate and their accumulation.

    `has_changed` says whether the rate has changed since the ranks last agreed on it. The script `skips_batches` if it
    has stepped no optimizer on one. It `has_own_count` if `batch_idx` does not tell when it steps.
    """

    def __init__(self, hand: HandCounts) -> None:
        self.accumulation = 1
        self.has_changed = False
        self.skips_batches = False
        self.has_own_count = False
        self._hand = hand
        self._steady_rate: float | None = None
        self._batches_since_step = 0
        self._has_stepped = False

    def begin_epoch(self) -> None:
        self._batches_since_step = 0
        self._has_stepped = False

    def stepped(self, optimizer_steps: int, batch_idx: Notes, *, is_last: bool) -> None:
        cycles = batch_idx.cycles | {period for period, _ in batch_idx.periods}
        rhythm = self._hand.rhythms[OPTIMIZERS]
        rate = self._steady_rate
        self._batches_since_step += 1
        batches = self._batches_since_step
        if not optimizer_steps:
            rhythm.is_regular = False
            self.skips_batches = True
            if self.accumulation == 1:
                self.accumulation = min((cycle for cycle in cycles if cycle > 1), default=1)
        elif batches > 1 and batches in cycles and not is_last:
            self.accumulation = batches
        elif batches > 1 and self._has_stepped and not is_last:
            self.has_own_count = True
        self.has_own_count |= not (rhythm.is_regular or cycles)
        if rhythm.is_regular:
            rate = rhythm.usual
        elif self.accumulation == 1:
            rate = None
        elif optimizer_steps and not is_last:
            rate = optimizer_steps / batches if batches == self.accumulation else None
        if optimizer_steps:
            self._batches_since_step = 0
            self._has_stepped = True
        self.has_changed |= None not in (rate, self._steady_rate) and rate != self._steady_rate
        self._steady_rate = rate

    def rate(self) -> float:
        return self._hand.mean_rate() if self._steady_rate is None else self._steady_rate

    def habit(self) -> Habit:
        habit = Habit(self.rate(), self.accumulation, self.has_changed)
        self.has_changed = False
        return habit
