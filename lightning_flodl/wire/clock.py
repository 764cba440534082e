"""Provides the clock by which a process judges whether its peers have been silent for too long."""

import time

TICK_SECONDS = 0.05
MAX_GAP = 0.5


class AwakeClock:
    """A clock that skips the time in which this process was not running, so that it blames no peer for that gap."""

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
