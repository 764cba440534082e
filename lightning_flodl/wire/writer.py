"""Carries out writes to the disk in the order in which they are asked for, at once or on a thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from typing_extensions import override

_T = TypeVar("_T")


class Writer:
    """Carries out each write at once, for a caller that may wait for the disk."""

    def submit(self, write: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        future.set_result(write())
        return future

    def so_far(self) -> Future[None]:
        """A future that is done when every write so far is."""
        return self.submit(lambda: None)


class BackgroundWriter(Writer):
    """Carries out writes on a thread of its own, so that the coordinator goes on answering while the disk is busy."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "flodl-writer")

    @override
    def submit(self, write: Callable[[], _T]) -> Future[_T]:
        future = self._thread.submit(write)
        future.add_done_callback(Future.result)  # This logs an error, which nobody else may look at.
        return future

    def close(self) -> None:
        """Finish the writes that are left, and end the thread."""
        self._thread.shutdown()
