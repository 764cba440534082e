"""Ends a probed rank's process so that none of the script's later code runs: it might save or upload the model.

This module is loaded before the script, so it imports no torch.
"""

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from ...core.errors import RunAborted
from ...sidecar.config import DEVICES, PROBE
from ...wire import linux
from . import scratch

# The variable that names the process which the agent has started. The script may train in a child of it.
_RANK_PID = "FLODL_PROBE_PID"
# What must be closed before the process ends.
closers: list[Callable[[], None]] = []


def is_probed() -> bool:
    """Only an agent starts a probed rank, and it names the rank's devices."""
    return PROBE in os.environ and DEVICES in os.environ


def take_over() -> None:
    """From now on no exit handler of the script's runs, and a signal raises nothing in it."""
    os.environ.setdefault(_RANK_PID, str(os.getpid()))
    if not _is_child():
        atexit.register(_clean_up)
        # A process that multiprocessing forks flushes its queues in such a handler.
        os.register_at_fork(after_in_child=partial(setattr, atexit, "register", atexit.register))
        vars(atexit)["register"] = lambda function, /, *_, **__: function
        take_signals()


def take_signals() -> None:
    """Replaces the handlers that the script has set by now."""
    if threading.current_thread() is not threading.main_thread():
        return
    owner = os.getpid()

    def on_signal(number: int, _: object) -> None:
        # The code that was interrupted may hold a lock of the closers. A forked worker shares the folder.
        if os.getpid() == owner:
            scratch.remove()
        os._exit(128 + number)

    for number in linux.stop_signals():
        signal.signal(number, on_signal)


def end(code: int) -> NoReturn:
    """Ends the process at once. A `finally`, an `except` or an `on_exception` would see an exception."""
    try:
        _clean_up()
        if _is_child():
            os.kill(int(os.environ[_RANK_PID]), signal.SIGKILL)
    finally:
        os._exit(code)


def fail(error: BaseException) -> NoReturn:
    try:
        if not isinstance(error, RunAborted):  # For that, the launcher says why.
            traceback.print_exception(error)
    finally:
        end(1)


def _is_child() -> bool:
    return os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid())


def _clean_up() -> None:
    for close in (*closers, scratch.remove, sys.stdout.flush, sys.stderr.flush):
        with suppress(Exception):
            close()
