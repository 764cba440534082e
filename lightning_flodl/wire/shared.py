"""Provides shared memory, and the pulse through which an agent and a rank watch each other."""

import mmap
import os
import time
import weakref

import numpy as np

from ..core.protocol.messages import PATIENT, Handle
from . import linux
from .descriptors import DescriptorSocket


class SharedMemoryShortage(RuntimeError):
    """The host cannot provide the shared memory that was asked for."""


class Memory:
    """Maps a block of shared memory, which another process can map too if it is passed the descriptor `fd`.

    The mapping is freed when the last array on it is gone. `fd` is open while this object lives.
    """

    def __init__(self, fd: int, nbytes: int) -> None:
        weakref.finalize(self, os.close, fd)
        self.fd = fd
        self.handle = Handle(os.fstat(fd).st_ino, nbytes)
        self.map = mmap.mmap(fd, nbytes)
        self.bytes = np.frombuffer(self.map, np.uint8)

    @classmethod
    def create(cls, nbytes: int) -> "Memory":
        try:
            if nbytes > 2**24 and nbytes > (free := linux.available_memory()):
                raise OSError(f"{free / 2**20:.0f} MiB are free")
            return cls(linux.anonymous_memory(nbytes), nbytes)
        except OSError as error:
            raise SharedMemoryShortage(
                f"Cannot get {nbytes / 2**20:.1f} MiB of shared memory ({error}). A host needs two float32 copies of "
                "the trained parameters for each rank, and two more. Free some memory, raise the container's limit "
                'or `ulimit -f`, or use mode="nccl_cadence".'
            ) from error

    @classmethod
    def receive(cls, descriptor_socket: DescriptorSocket, handle: Handle) -> "Memory":
        return cls(descriptor_socket.receive(handle), handle.nbytes)


class Pulse:
    """Holds a few numbers in shared memory, by which a rank shows its progress and its agent shows that it lives.

    That costs no message per batch, and the agent can read them even while the rank holds the GIL.
    """

    _COUNT, _ACTIVITY, _POSITION, _AGENT_TIME, _EVICTED, _WINDOW, _STEPS = range(7)

    def __init__(self, memory: Memory | None = None) -> None:
        self.memory = memory or Memory.create(mmap.PAGESIZE)
        self._cells = memoryview(self.memory.map).cast("d")
        if memory is None:
            self.beat(PATIENT)

    def beat(self, activity: int, position: int = -1) -> None:
        cells = self._cells
        cells[self._ACTIVITY] = activity
        cells[self._POSITION] = position
        cells[self._COUNT] += 1

    def read(self) -> tuple[int, int, int]:
        """The count of beats, the activity and the position being stepped."""
        return int(self._cells[self._COUNT]), int(self._cells[self._ACTIVITY]), int(self._cells[self._POSITION])

    def count_steps(self, window: int, steps: int) -> None:
        """Show how many steps the rank has taken in this window."""
        # The window is written last and read first, so that a new window is never seen with an old count.
        self._cells[self._STEPS] = steps
        self._cells[self._WINDOW] = window

    def read_steps(self) -> tuple[int, int]:
        """The window of the rank's last step, and its steps in that window."""
        return int(self._cells[self._WINDOW]), int(self._cells[self._STEPS])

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
