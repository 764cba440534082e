"""Looks, after each step that is dealt by speed, for a sign that the script needs every rank to take every step."""

from collections import Counter
from collections.abc import Sequence

from ...engine.dealing import Dealing
from ..lightning.callbacks import Callbacks
from .dial import Dial
from .hand_counts import OPTIMIZERS
from .manual import Manual
from .own_rates import OwnRates
from .rhythm import Rhythm
from .watched import SMALL_CYCLE, Notes, Watched

# A rank has too few steps if so many in a row go to values that the code waits for, which lie less than so far apart.
CROWDED_STEPS = 10
CROWDED_GAP = 25


class Signs:
    """Checks the steps of one fit for signs that the script needs equal steps, and reports them to `Dealing`.

    The caller must tell `rates` of each part of a step.
    """

    def __init__(self, dealing: Dealing, dial: Dial, callbacks: Callbacks) -> None:
        self.rates = OwnRates(callbacks.trainer, dial)
        self._dealing = dealing
        self._dial = dial
        self._callbacks = callbacks
        self._counters = {"global_step": dial.steps, "total_batch_idx": dial.totals, "batch_idx": dial.batches}
        self._marks_in_a_row = 0
        self._first_of_them = 0

    def begin_epoch(self) -> None:
        self.rates.begin_epoch()
        self._marks_in_a_row = 0

    def begin_step(self) -> None:
        self.rates.begin_step()
        for notes in self._counters.values():
            notes.lookups.clear()

    def end_step(self, rhythms: Sequence[Rhythm], manual: Manual | None) -> None:
        if self.rates.has_own_count:
            self._dealing.notice("the script changes its learning rate by a count of its own steps", is_own_count=True)
        if self._dealing.streams_end and self._dial.steps.has_waited:
            self._dealing.wishes_equal = True
        self._look_at_calls(rhythms, manual)
        self._look_at_cycles()
        self._look_at_marks()
        for name, notes in self._counters.items():
            if notes.lookups and not self._are_entries(notes):
                self._dealing.notice(f"the script looks `{name}` up in a set or a dict, whose other keys are unknown")

    def _look_at_calls(self, rhythms: Sequence[Rhythm], manual: Manual | None) -> None:
        """Calls that go by `batch_idx % n` come equally often on all ranks, and so can be counted together."""
        own_count = "the script steps {} on some batches only, and not by `batch_idx % n`"
        if manual is not None and manual.has_own_count:
            self._dealing.notice(own_count.format("its optimizers"), is_own_count=True)
        if not rhythms[OPTIMIZERS].is_regular and self._dial.steps.has_waited:
            self._dealing.notice("the script waits for values of `global_step`, which its optimizers move unevenly")
        if not (all(rhythm.is_regular for rhythm in rhythms[1:]) or self._dial.batches.cycles):
            self._dealing.notice(own_count.format("a scheduler"), is_own_count=True)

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
