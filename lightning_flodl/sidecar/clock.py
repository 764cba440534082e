"""The time by which a sidecar judges its peers."""

from __future__ import annotations

import time

MAX_GAP = 0.5


class AwakeClock:
    """Stands still while this process was not running, so that its own absence is not blamed on others."""

    def __init__(self) -> None:
        self._last = self._now = time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        self._now += min(real - self._last, MAX_GAP)
        self._last = real
        return self._now
