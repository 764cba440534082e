"""Looks, after each step that is dealt by speed, for a sign that the script needs every rank to take every step."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ...rank.torch_internals import marks_of
from ..lightning.callbacks import Callbacks
from .dealing import Dealing
from .dial import Dial
from .hand_counts import OPTIMIZERS
from .rhythm import Rhythm
from .watched import Notes, Watched

# A remainder by a smaller number picks what a step does, and ranks that repeat and skip values would pick unevenly.
SMALL_CYCLE = 10
# A rank has too few steps if so many in a row go to values that the code waits for, which lie less than so far apart.
CROWDED_STEPS, CROWDED_GAP = 10, 25


class Signs:
    """One fit's. Its methods follow a step: it begins, its optimizer has stepped, the clock has moved, it ends."""

    def __init__(self, dealing: Dealing, dial: Dial, callbacks: Callbacks) -> None:
        self._dealing = dealing
        self._dial = dial
        self._callbacks = callbacks
        self._counters = {"global_step": dial.steps, "total_batch_idx": dial.totals, "batch_idx": dial.batches}
        self._rates: list[object] = []
        self._shown_before = 0
        self._last_step: tuple[int, list[object]] = (-1, [])
        self._marks_in_a_row = 0
        self._first_of_them = 0

    def begin_epoch(self) -> None:
        self._last_step = (-1, [])
        self._marks_in_a_row = 0

    def begin_step(self) -> None:
        self._rates = self._learning_rates()
        self._shown_before = self._dial.shown
        for notes in self._counters.values():
            notes.lookups.clear()

    def stepped(self, *, is_last: bool) -> None:
        """A rate that is computed from the counters comes out the same when they repeat."""
        rates = self._learning_rates()
        last_shown, last_rates = self._last_step
        if rates != self._rates and self._shown_before == last_shown and rates != last_rates and not is_last:
            self._notice_own_schedule()
        self._last_step = (self._shown_before, rates)

    def clock_moved(self) -> None:
        self._rates = self._learning_rates()

    def end_step(self, *, has_repeated: bool) -> None:
        if has_repeated and self._learning_rates() != self._rates:
            self._notice_own_schedule()
        self._look_at_cycles()
        self._look_at_marks()
        for name, notes in self._counters.items():
            if notes.lookups and not self._are_entries(notes):
                self._dealing.notice(f"the script looks `{name}` up in a set or a dict, whose other keys are unknown")

    def look_at_rhythms(self, rhythms: Sequence[Rhythm]) -> None:
        """Calls that go by `batch_idx % n` come equally often on all ranks, and so can be counted together."""
        for number, rhythm in enumerate(rhythms):
            if not (rhythm.is_regular or self._dial.batches.cycles):
                what = "its optimizers" if number == OPTIMIZERS else "a scheduler"
                sign = f"the script steps {what} on some batches only, and not by `batch_idx % n`"
                self._dealing.notice(sign, is_own_count=True)

    def _learning_rates(self) -> list[object]:
        groups = (group for optimizer in self._callbacks.trainer.optimizers for group in optimizer.param_groups)
        return [marks_of(rate) if isinstance(rate := group.get("lr"), Tensor) else rate for group in groups]

    def _notice_own_schedule(self) -> None:
        self._dealing.notice("the script changes its learning rate by a count of its own steps", is_own_count=True)

    def _look_at_cycles(self) -> None:
        for name, stride in (("global_step", self._dial.scale.rate), ("total_batch_idx", 1)):
            notes = self._counters[name]
            for cycle in (*notes.cycles, *(period for period, _ in notes.periods)):
                if cycle < SMALL_CYCLE and (not stride or stride % cycle):
                    self._dealing.notice(f"the script takes `{name} % {cycle}`")

    def _look_at_marks(self) -> None:
        shown = self._dial.shown
        self._marks_in_a_row = self._marks_in_a_row + 1 if self._dial.is_at_mark and not self._dial.is_at_stop else 0
        if self._marks_in_a_row == 1:
            self._first_of_them = shown
        if self._marks_in_a_row > CROWDED_STEPS:
            self._marks_in_a_row = 0
            if shown - self._first_of_them < CROWDED_STEPS * CROWDED_GAP:
                self._dealing.notice("the script waits for more steps than the slowest rank takes")

    def _are_entries(self, notes: Notes) -> bool:
        """A dict on the module or on a callback whose newest key is this step is a log, which waits for nothing."""
        owners = self._callbacks.users_objects()[0]
        held = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
        keys = [next(reversed(each)) for each in held if isinstance(each, dict) and each]
        entries = Counter(key.counter for key in keys if isinstance(key, Watched) and key.notes is notes)
        return Counter(notes.lookups) <= entries
