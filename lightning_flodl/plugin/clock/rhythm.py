"""Estimates from one rank's own calls how often DDP would have stepped an optimizer or a scheduler by some tick."""

# A script that changes its number of calls more often in an epoch has no rhythm.
MOST_CHANGES = 4
# A slow rank may take only steps that the script waits for. So many alike in a row show what is usual too.
AWAITED_IN_A_ROW = 3


class Rhythm:
    """Counts the calls of the optimizers or of one scheduler, and fills in those of the ticks that this rank skips.

    It assumes that the script makes its `usual` number of calls in each step, also in the skipped ticks. That number
    may change for good, as when a warm-up ends. It may also differ in a step that the script waits for. After any other
    difference the rhythm `is_regular` no more, and only the calls of all ranks together tell the count.
    """

    def __init__(self) -> None:
        self.usual: int | None = None
        self.is_regular = True
        self.tick = 0
        self._count = 0
        self._changes = 0
        self._last: int | None = None
        self._alike_in_a_row = 0
        self._steps_since_change = 2
        # Skipped ticks for which it is not yet known what is usual, and the calls that have been counted for them.
        self._open_ticks = 0
        self._open_calls = 0

    def begin_epoch(self) -> None:
        self._changes = 0
        self._last = None

    def set(self, count: int, tick: int) -> None:
        self._count = count
        self.tick = tick
        self._open_ticks = 0
        self._open_calls = 0

    @property
    def pace(self) -> int:
        """The calls that are sure to come in each further tick."""
        return min(self.usual or 0, self._last or 0)

    def at(self, tick: int) -> int:
        return self._count + self.pace * (tick - self.tick)

    def add(self, calls: int, tick: int, *, is_awaited: bool) -> None:
        """A step with these calls has brought the clock to `tick`."""
        self._alike_in_a_row = self._alike_in_a_row + 1 if calls == self._last else 1
        self._steps_since_change += 1
        if calls != self.usual and (not is_awaited or self._alike_in_a_row >= AWAITED_IN_A_ROW):
            if self.usual is not None:
                self._changes += 1
                self.is_regular &= self._changes <= MOST_CHANGES and self._steps_since_change > 1
                self._steps_since_change = 0
            self.usual = calls
        if (ticks := tick - self.tick) > 0:
            sure = min(calls, self.usual or 0) * (ticks - 1)
            self._count += calls + sure
            self._open_ticks += ticks - 1
            self._open_calls += sure
            self.tick = tick
        if calls == self.usual:
            self._count += max(0, calls * self._open_ticks - self._open_calls)
            self._open_ticks = 0
            self._open_calls = 0
        self._last = calls

    def add_late(self, calls: int, *, is_awaited: bool) -> None:
        """The last step has made these further calls after its usual ones."""
        self._count += calls
        self.is_regular &= is_awaited
