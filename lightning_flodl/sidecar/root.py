"""Adds up the hosts' chunks of a round on the coordinator, and keeps the last average for a recovery file."""

import os
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..core.averaging.layout import Layout
from ..core.cohort.commands import Committed, OpenRoot
from ..core.protocol import states
from ..core.protocol.messages import Chunk, Handle, Progress
from ..wire.shared import Memory
from .average import Average, stamp_of
from .packing import Packer, unpack
from .pieces import Piece


class Root:
    """Sums each chunk as soon as all hosts have sent it, and sends the sum back to each of them.

    The coordinator has one root for each lane.
    """

    def __init__(self, send: Callable[[int, Chunk], None]) -> None:
        self._send = send
        self._open: OpenRoot | None = None
        self._average: Average | None = None
        self._packer: Packer | None = None
        self._pieces: list[Piece] = []
        self._waiting: dict[int, dict[int, bytes]] = {}
        self._borrowed: dict[int, Memory] = {}
        self._commits: deque[Committed] = deque(maxlen=2)

    def open(self, order: OpenRoot) -> None:
        if self._average is None or self._average.layout != order.layout or order.reduce.anew:
            if self._average is not None and not order.reduce.lane:
                self._keep(self._average.committed)
            self._packer = Packer(order.layout)
            self._average = Average(order.layout)
        assert self._packer is not None
        self._packer.open()
        self._pieces = self._average.open(order.reduce)
        self._open = order
        self._waiting = {}

    def chunk(self, host: int, chunk: Chunk) -> None:
        order = self._open
        average = self._average
        if order is None or average is None or self._packer is None or chunk.round != order.reduce.round:
            return states.PAST.ignore(chunk)
        parts = self._waiting.setdefault(chunk.index, {})
        parts[host] = chunk.data
        if len(parts) < len(order.hosts):
            return
        del self._waiting[chunk.index]
        piece = self._pieces[chunk.index]
        reduce = order.reduce
        total = piece.of(average.staged.bytes)
        total[:] = 0
        for each in order.hosts:  # A fixed order, so that a run can be repeated bit for bit.
            if parts[each]:
                total += unpack(parts[each], piece, reduce)
        result = replace(chunk, data=self._packer.pack(total, piece, reduce))
        if len(result.data) != total.nbytes:  # Keep what the hosts will get, rounded as it is for them.
            average.stage(piece, result.data, reduce)
        for each in order.hosts:
            has_it = each in order.holders or (reduce.seed and parts[each])
            self._send(each, replace(chunk, data=b"") if has_it else result)

    def borrow(self, fd: int, handle: Handle) -> None:
        """Map the average of the relay on this host, so that a recovery file can be written even if the relay dies."""
        if handle.inode in self._borrowed:
            os.close(fd)
        else:
            self._keep(Memory(fd, handle.nbytes))

    def commit(self, committed: Committed) -> None:
        commit = committed.commit
        order = self._open
        average = self._average
        if commit.round and commit.outcome is None and self._commits:  # A seed moves no clock.
            self._commits.append(replace(committed, progress=self._commits[-1].progress))
        elif commit.round:
            self._commits.append(committed)
        if order is not None and average is not None and self._packer and order.reduce.round == commit.round:
            with np.errstate(all="ignore"):
                for piece in self._pieces:
                    average.take_step(piece, order.reduce, commit.scale)
            if commit.lead is not None:
                average.bound(commit.lead)
            average.commit(commit.round)
            self._packer.commit(order.reduce)
            self._open = None

    def move_on(self, progress: Progress) -> None:
        """The ranks have got further with no change to the average."""
        if self._commits and (last := self._commits[-1]).progress is not None:
            self._commits[-1] = replace(last, progress=last.progress | progress)

    def last_average(self) -> tuple[Layout, Progress, np.ndarray] | None:
        memories = [*self._borrowed.values(), *([self._average.committed] if self._average else [])]
        for committed in reversed(self._commits):
            for memory in memories:
                if committed.progress is not None and stamp_of(memory) == committed.commit.round:
                    return committed.layout, committed.progress, memory.bytes
        return None

    def _keep(self, memory: Memory) -> None:
        self._borrowed = dict([*self._borrowed.items(), (memory.handle.inode, memory)][-2:])
