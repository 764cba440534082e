"""Shared memory, and the pulse through which an agent and a rank watch each other."""

import mmap
import os
import time
import weakref

import numpy as np
import psutil

from ..core.protocol.messages import PATIENT, Handle
from . import linux


class SharedMemoryShortage(RuntimeError):
    pass


class Memory:
    """A mapping, freed when the last array on it is gone. Its handle opens while this object lives."""

    def __init__(self, fd: int, nbytes: int) -> None:
        weakref.finalize(self, os.close, fd)
        self.handle = Handle(pid=os.getpid(), fd=fd, nbytes=nbytes, inode=os.fstat(fd).st_ino)
        self.map = mmap.mmap(fd, nbytes)
        self.bytes = np.frombuffer(self.map, np.uint8)

    @classmethod
    def create(cls, nbytes: int) -> "Memory":
        try:
            if nbytes > 2**24 and nbytes > (free := psutil.virtual_memory().available):
                raise OSError(f"{free / 2**20:.0f} MiB are free")
            return cls(linux.anonymous_memory(nbytes), nbytes)
        except OSError as error:
            raise SharedMemoryShortage(
                f"Cannot get {nbytes / 2**20:.1f} MiB of shared memory ({error}). A host needs one float32 copy of "
                "the trained parameters for each rank, and three more. Free some memory, raise the container's limit "
                'or `ulimit -f`, or use mode="nccl_cadence".'
            ) from error

    @classmethod
    def open(cls, handle: Handle) -> "Memory":
        fd = linux.open_descriptor_of(handle.pid, handle.fd)
        if os.fstat(fd).st_ino != handle.inode:
            os.close(fd)
            raise FileNotFoundError(f"process {handle.pid} no longer holds that shared memory")
        return cls(fd, handle.nbytes)


class Pulse:
    """Five numbers in shared memory. A rank shows progress with them at no cost per batch, even if it holds the GIL."""

    _COUNT, _ACTIVITY, _POSITION, _AGENT_TIME, _EVICTED = range(5)

    def __init__(self, handle: Handle | None = None) -> None:
        self._memory = Memory.open(handle) if handle else Memory.create(mmap.PAGESIZE)
        self._cells = memoryview(self._memory.map).cast("d")
        self.handle = self._memory.handle
        if handle is None:
            self.beat(PATIENT)

    def beat(self, activity: int, position: int = -1) -> None:
        cells = self._cells
        cells[self._ACTIVITY], cells[self._POSITION] = activity, position
        cells[self._COUNT] += 1

    def read(self) -> tuple[int, int, int]:
        """The count of beats, the activity and the position being stepped."""
        return int(self._cells[self._COUNT]), int(self._cells[self._ACTIVITY]), int(self._cells[self._POSITION])

    def touch(self) -> None:
        self._cells[self._AGENT_TIME] = time.monotonic()

    @property
    def touched(self) -> float:
        return self._cells[self._AGENT_TIME]

    def evict(self) -> None:
        self._cells[self._EVICTED] = 1

    @property
    def evicted(self) -> bool:
        return bool(self._cells[self._EVICTED])
