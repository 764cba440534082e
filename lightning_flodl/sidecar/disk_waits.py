"""Lets the coordinator's answers wait for the disk, while its loop goes on with heartbeats, transfers and `status`."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_T = TypeVar("_T")
# How often the loop looks at a write that it waits for.
POLL_SECONDS = 0.002


class DiskWaits:
    """Runs actions in the order in which they were given, and none before the writes that were given before it."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[float | None], bool], Callable[[], None]]] = deque()

    @property
    def is_waiting(self) -> bool:
        return bool(self._queue)

    def after(self, write: Future[_T], action: Callable[[_T], None] = lambda _: None) -> None:
        """Hold back all later actions until the write is done. `action` then gets its result."""
        self._queue.append((lambda seconds: bool(wait([write], seconds).done), lambda: action(write.result())))

    def in_turn(self, action: Callable[[], None]) -> None:
        """Run the action now, unless it has a write to wait for."""
        if self._queue:
            self._queue.append((lambda _: True, action))
        else:
            action()

    def run_due(self) -> None:
        self._run(0.0)

    def finish(self) -> None:
        """Wait for the disk after all, since what the actions need is about to be closed."""
        self._run(None)

    def _run(self, seconds: float | None) -> None:
        while self._queue and self._queue[0][0](seconds):
            _, action = self._queue.popleft()
            action()
