"""Hides the cohort from code that shares a rank's process and is no part of the cohort, such as a plain Trainer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum


class Sight(Enum):
    """How much of the cohort a thread sees."""

    COHORT = "all of it"
    GROUP = "only torch's default process group"
    NOTHING = "torch.distributed is not initialized"


class _Thread(threading.local):
    """Holds each thread's own `Sight`."""

    sight = Sight.COHORT


_thread = _Thread()


def current() -> Sight:
    return _thread.sight


@contextmanager
def seeing(sight: Sight) -> Iterator[None]:
    """Set the sight for this thread, and for the processes that it forks meanwhile."""
    before = _thread.sight
    _thread.sight = sight
    try:
        yield
    finally:
        _thread.sight = before
