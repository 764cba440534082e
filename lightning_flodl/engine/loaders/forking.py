"""Runs the user's code in a fork, so that what it opens, caches or advances does not stay with this process."""

import gc
import os
import signal
import stat
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import TypeVar, cast

from ...wire import linux

_T = TypeVar("_T")


def _detach(keep: int) -> None:
    """In a fork, reopen the files and point all other descriptors but `keep` at the null device.

    A fork shares each file's offset and each connection with its parent, which must find them as it left them.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in linux.open_descriptors() - {keep, nothing}:
        own = nothing
        with suppress(OSError):
            if number > 2 and stat.S_ISREG(os.fstat(number).st_mode):
                own = linux.reopen(number)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number)
        if own != nothing:
            os.close(own)


def run_in_fork(function: Callable[[], _T], seconds: float) -> _T | None:
    """Returns the function's result, or None if it fails or takes longer than `seconds`."""
    reader, writer = Pipe(duplex=False)
    with reader, writer, suppress(OSError, EOFError):
        if (child := os.fork()) == 0:
            try:
                gc.disable()  # The parent's garbage may own files.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, seconds)
                _detach(writer.fileno())
                writer.send(function())
            finally:
                os._exit(0)
        try:
            writer.close()
            return cast(_T, reader.recv()) if reader.poll(seconds) else None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return None
