"""Holds every call that only Linux has.

This module imports on any system, so that `require` can say what is wrong there. That is why the functions import the
modules that Windows lacks.
"""

import ctypes
import os
import re
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import psutil

from ..core.errors import UsageError

_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_THIS_PROCESS = Path("/proc/self")


def require() -> None:
    if not sys.platform.startswith("linux"):
        system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise UsageError(
            f"lightning-flodl runs on Linux, and this is {system}. On Windows, run it inside WSL2. Elsewhere, use a "
            "Linux host, container or virtual machine."
        )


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


def packet_socket() -> socket.socket:
    """A socket within the host that keeps its messages apart, and can pass descriptors."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def private_address(name: str) -> str:
    """A ZeroMQ address in the abstract namespace, which leaves no file behind."""
    return f"ipc://@lightning-flodl-{name}"


def address_beside(address: str) -> str:
    """The address of the plain Unix socket that goes with a private ZeroMQ address."""
    return f"\0{address.removeprefix('ipc://@')}-files"


def allow_open_files(count: int) -> int:
    """Raise the soft limit to this, as far as the hard one lets it. Returns the limit."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := count if hard < 0 else min(count, hard), hard))
    return count if soft < 0 else soft


def lock(file: BinaryIO) -> None:
    """Lock a file until it is closed. Raises BlockingIOError if another process holds it."""
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def open_descriptors() -> set[int]:
    """The descriptors of this process. One of them served to list them, and is closed again."""
    return {int(name) for name in os.listdir(_THIS_PROCESS / "fd")}


def reopen(fd: int) -> int:
    """A new descriptor that reads the same file, from an offset of its own. The file need not have a name."""
    return os.open(_THIS_PROCESS / "fd" / str(fd), os.O_RDONLY)


def nameless_file(folder: Path) -> BinaryIO:
    """A new file on the folder's disk, which ends with this process unless it gets a name. NFS has no such files."""
    return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")


def give_name(file: BinaryIO, path: Path) -> None:
    """Give a file from `nameless_file` a name that is not taken."""
    descriptors = os.open(_THIS_PROCESS / "fd", os.O_RDONLY)
    try:
        # Without `src_dir_fd`, Python would link the entry in /proc, and not the file that it stands for.
        os.link(str(file.fileno()), path, src_dir_fd=descriptors)
    finally:
        os.close(descriptors)


def open_terminal() -> tuple[int, int]:
    """A terminal that passes bytes on unchanged: the end to read, and the end for a program to write to."""
    import tty

    near, far = os.openpty()
    tty.setraw(far)
    return near, far


def resize_terminal(fd: int, lines: int, columns: int) -> None:
    import fcntl
    import termios

    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))


def process_state(pid: int) -> str:
    """One of running, stopped and gone."""
    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        return "gone"
    if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
        return "gone"
    return "stopped" if status == psutil.STATUS_STOPPED else "running"


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a run to save and end. Under `nohup`, SIGHUP is not among them."""
    hangs_up = signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


def command_stop_signals() -> list[signal.Signals]:
    """The signals that ask a command to save and end. SIGUSR1 is how a scheduler warns a job of its time limit."""
    return [*stop_signals(), signal.SIGUSR1]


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


def _field(path: Path, name: str) -> str:
    """The value in the first line of the form `name: value`, or "" if there is none."""
    text = path.read_text(errors="replace")  # The kernel may cut a process's name in the middle of a letter.
    found = re.search(rf"^{name}\s*:\s*(.+)$", text, re.MULTILINE)
    return found[1] if found else ""


def processor_model() -> str:
    """The processor's name, or "" where the kernel gives none, as on ARM."""
    return _field(Path("/proc/cpuinfo"), "model name")


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    # Not `ru_maxrss`, which a process inherits from the one that started it. A sandbox's kernel may keep no peak.
    peak = _field(_THIS_PROCESS / "status", "VmHWM").removesuffix("kB")
    return int(peak) * 1024 if peak else psutil.Process().memory_info().rss


def total_memory() -> int:
    """The bytes of memory that the host has, or that the container may use if those are fewer."""
    return min([psutil.virtual_memory().total, *(each.limit for each in _memory_limits())])


def available_memory() -> int:
    """The bytes that this process can still get, before the host or its container runs out."""
    return min([psutil.virtual_memory().available, *(each.available for each in _memory_limits())])


@dataclass(frozen=True)
class _MemoryLimit:
    """What one control group allows its processes, and how much of that is left."""

    limit: int
    available: int


def _memory_limits() -> Iterator[_MemoryLimit]:
    """The limit of this process's control group, and those of the groups around it."""
    for folder in _memory_groups():
        # A group without a limit lacks the files, or says "max".
        with suppress(OSError, ValueError):
            yield _memory_limit(folder)


def _memory_limit(folder: Path) -> _MemoryLimit:
    counters = {name: int(value) for name, value in map(str.split, (folder / "memory.stat").read_text().splitlines())}
    if (folder / "memory.max").exists():
        limit = int((folder / "memory.max").read_text())
        used = int((folder / "memory.current").read_text())
        caches = ["active_file", "inactive_file", "slab_reclaimable"]
    else:
        limit = int((folder / "memory.limit_in_bytes").read_text())
        # Version 1 also tells of a limit further out, whose folder a container does not see.
        limit = min(limit, counters.get("hierarchical_memory_limit", limit))
        used = int((folder / "memory.usage_in_bytes").read_text())
        caches = ["total_active_file", "total_inactive_file"]
    # The kernel drops these caches before it kills a process. Shared memory, which it cannot drop, is not among them.
    reclaimable = sum(counters.get(name, 0) for name in caches)
    return _MemoryLimit(limit, max(0, min(limit, limit - used + reclaimable)))


def _memory_groups() -> Iterator[Path]:
    """The folders of the control groups that count this process's memory, in either version of cgroups."""
    try:
        memberships = os.fsdecode((_THIS_PROCESS / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((_THIS_PROCESS / "mountinfo").read_bytes()).splitlines()
    except OSError:
        return
    group_by_file_system = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            group_by_file_system["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            group_by_file_system["cgroup"] = PurePosixPath(path)
    for mount in mounts:
        place, _, source = mount.partition(" - ")
        group = group_by_file_system.get(source.partition(" ")[0])
        if group is None:
            continue
        # A container's mount shows only the groups from its own down. Those of other controllers have no memory files.
        top_group, mount_point = place.split(" ")[3:5]
        for each in (group, *group.parents):
            if each.is_relative_to(top_group):
                yield Path(mount_point) / each.relative_to(top_group)
