"""Every call that only Linux has."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from ..core.errors import UsageError

_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def require() -> None:
    if not sys.platform.startswith("linux"):
        raise UsageError(f"lightning-flodl runs on Linux, and this is {sys.platform}. On Windows, use WSL 2.")


def anonymous_memory(nbytes: int) -> int:
    """A descriptor of memory that has no name, so it ends with the last process that maps it."""
    # From libc, because conda-forge's Python has no `os.memfd_create`.
    fd = int(ctypes.CDLL(None, use_errno=True).memfd_create(b"lightning-flodl", _MFD_CLOEXEC))
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        # Reserve it now: a shortage found at first touch is a SIGBUS, not an exception.
        os.posix_fallocate(fd, 0, nbytes)
    except OSError:
        os.close(fd)
        raise
    return fd


def private_address(name: str) -> str:
    """A ZeroMQ address in the abstract namespace, which leaves no file behind."""
    return f"ipc://@lightning-flodl-{name}"


def address_beside(address: str) -> str:
    """For a plain socket that goes with a private address."""
    return f"\0{address.removeprefix('ipc://@')}-files"


def allow_open_files(count: int) -> int:
    """Raise the soft limit to this, as far as the hard one lets it. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := count if hard < 0 else min(count, hard), hard))
    return count if soft < 0 else soft


def process_state(pid: int) -> str:
    """One of running, stopped and gone."""
    try:
        letter = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (OSError, IndexError):
        return "gone"
    return {"Z": "gone", "X": "gone", "T": "stopped"}.get(letter, "running")


def stop_signals() -> list[signal.Signals]:
    """Those that ask a run to save and end. Under `nohup` a hangup is none of them."""
    hangs_up = signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


def keep_freed_memory(nbytes: int) -> None:
    """Up to this much stays with the process, so that temporary arrays are not mapped and zeroed anew each time."""
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, nbytes)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def dying_with_parent() -> Callable[[], None]:
    """A `preexec_fn` that has the child killed when this process ends, however it ends."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    parent = os.getpid()

    def arm() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    return arm
