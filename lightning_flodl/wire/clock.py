"""The time by which a process judges its peers."""

import time

TICK_SECONDS = 0.05
MAX_GAP = 0.5


class AwakeClock:
    """Stands still while this process was not running, so that its own absence is not blamed on others."""

    def __init__(self) -> None:
        self._last = self._now = self._due = time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        self._now += min(real - self._last, MAX_GAP)
        self._last = real
        return self._now

    def tick_is_due(self) -> bool:
        if due := self.now() >= self._due:
            self._due = self._now + TICK_SECONDS
        return due
