"""Times a window's steps: on the host's clock, or with a few CUDA events and no synchronize of its own."""

from __future__ import annotations

import time
from typing import Any

import torch

from ..core.pacing.speed import Timing


class WindowTimer:
    """`fetch`, `copy` and `blocked` are added to from outside."""

    def __init__(self, device: torch.device) -> None:
        self.fetch = self.copy = self.blocked = 0.0
        self._device = device
        self._cuda = device.type == "cuda"
        self._spans: list[tuple[Any, Any]] = []
        self._first: tuple[Any, Any] | None = None
        self._start: Any = None
        self._host_start = self._host_busy = 0.0

    def step_begins(self) -> None:
        if self._start is None:
            self._start, self._host_start = self._mark(), time.perf_counter()

    def step_ended(self) -> None:
        if self._first is None:
            self._first = (self._start, self._mark())

    def suspend(self) -> None:
        if self._start is not None:
            self._host_busy = self.elapsed()
            self._spans.append((self._start, self._mark()))
            self._start = None

    def elapsed(self) -> float:
        """The time in steps so far, as the host sees it."""
        return self._host_busy + (0.0 if self._start is None else time.perf_counter() - self._host_start)

    def read(self) -> Timing:
        """The device must have finished the window's work."""
        busy = sum((self._between(*span) for span in self._spans), 0.0)
        first = self._between(*self._first) if self._first else 0.0
        return Timing(busy, first, min(self.fetch, busy), self.copy, self.blocked)

    def _mark(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self._cuda else end - start
