"""Times a window's steps: on the host's clock, or with a few CUDA events and no synchronize of its own."""

import time
import weakref
from collections import defaultdict
from typing import cast

import torch

from ..core.pacing.speed import Timing

_Mark = float | torch.cuda.Event
# Events are used again, and never destroyed. A forked DataLoader worker that collected one as garbage would abort.
_spare_events: defaultdict[torch.device, list[torch.cuda.Event]] = defaultdict(list)


class WindowTimer:
    """Measures the time that a rank spends on the steps of one window.

    Callers add the seconds for fetching batches to `fetch`, for copying the model to `copy`, for awaiting the average
    to `blocked`, and for collective calls inside steps to `collectives`.
    """

    def __init__(self, device: torch.device) -> None:
        self.fetch = 0.0
        self.copy = 0.0
        self.blocked = 0.0
        self.collectives = 0.0
        self._device = device
        self._cuda = device.type == "cuda"
        self._spans: list[tuple[_Mark, _Mark]] = []
        self._first: tuple[_Mark, _Mark] | None = None
        self._start: _Mark | None = None
        self._host_start = 0.0
        self._host_busy = 0.0
        self._events: list[torch.cuda.Event] = []
        if self._cuda:
            weakref.finalize(self, _spare_events[device].extend, self._events)

    def step_begins(self) -> None:
        if self._start is None:
            self._start = self._mark()
            self._host_start = time.perf_counter()

    def step_ended(self) -> None:
        if self._first is None and self._start is not None:
            self._first = (self._start, self._mark())

    def suspend(self) -> None:
        if self._start is not None:
            self.step_ended()
            self._host_busy = self.elapsed()
            self._spans.append((self._start, self._mark()))
            self._start = None

    def elapsed(self) -> float:
        """The time in steps so far, as the host sees it."""
        return self._host_busy + (0.0 if self._start is None else time.perf_counter() - self._host_start)

    def read(self) -> Timing:
        """The window's times. The device must have finished the window's work."""
        busy = sum((self._between(*span) for span in self._spans), 0.0)
        first = self._between(*self._first) if self._first else 0.0
        return Timing(busy, first, min(self.fetch, busy), self.copy, self.blocked, min(self.collectives, busy))

    def _mark(self) -> _Mark:
        if not self._cuda:
            return time.perf_counter()
        spare = _spare_events[self._device]
        event = spare.pop() if spare else torch.cuda.Event(enable_timing=True)
        self._events.append(event)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _between(self, start: _Mark, end: _Mark) -> float:
        if isinstance(start, float):
            return cast(float, end) - start
        return float(start.elapsed_time(cast(torch.cuda.Event, end))) / 1000
