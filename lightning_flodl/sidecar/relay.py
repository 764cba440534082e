"""Does a host's part in a round: sums its ranks' steps, trades that sum with the root, and keeps the average."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from ..core.averaging import mass
from ..core.averaging.layout import Layout, trained_part
from ..core.protocol import states
from ..core.protocol.messages import Chunk, Commit, Handle, Reduce, Spoiled, Staged
from ..wire import linux
from ..wire.shared import Memory
from .average import Average
from .fold import NotFinite, Sample, fold
from .packing import Packer
from .pieces import LOCAL_BYTES, Piece

# The most chunks on their way: from the root's own host, and from all others together, whose links may be long.
# This bounds the root's memory.
NEAR_IN_FLIGHT = 16
IN_FLIGHT = 256
LEAST_IN_FLIGHT = 8
MAX_THREADS = 8
PIECES_PER_THREAD = 4


class Relay:
    """Averages the snapshots of one host's ranks in shared memory, together with the other hosts if there are any.

    An agent has one relay for each lane. `tell` takes a message for the coordinator, and `stream` a chunk for the root.
    A relay is `near` if it runs on the root's own host.
    """

    _packer: Packer

    def __init__(
        self, tell: Callable[[Staged | Spoiled], None], stream: Callable[[Chunk], None], *, near: bool = False
    ) -> None:
        self._tell = tell
        self._stream = stream
        self._near = near
        self._slots: dict[int, np.ndarray] = {}
        self._layout: Layout | None = None
        self._average: Average | None = None
        self._next: Average | None = None
        self._starts: dict[int, np.ndarray] = {}
        self._reduce: Reduce | None = None
        self._staged: Reduce | None = None
        self._pieces: list[Piece] = []
        self._sent = 0
        self._received = 0
        self._began = 0.0
        self._scratch = [np.empty(LOCAL_BYTES, np.uint8) for _ in range(MAX_THREADS + 1)]
        self._pool = ThreadPoolExecutor(MAX_THREADS)
        linux.keep_freed_memory(16 * LOCAL_BYTES)

    def share(self, member: int, layout: Layout, slot: Memory, start: Memory | None = None) -> None:
        self._slots[member] = slot.bytes
        self._layout = layout
        self._starts.pop(member, None)
        if start is not None:
            self._starts[member] = start.bytes

    def memory(self, handle: Handle) -> Memory:
        """The shared memory that a `Staged` or a `Commit` from this relay names by this handle."""
        sides = [side for each in (self._average, self._next) if each for side in (each.committed, each.staged)]
        return next(each for each in sides if each.handle == handle)

    def forget(self, member: int) -> None:
        if self._reduce is not None and member in self._reduce.weights:
            self._reduce = None
        self._slots.pop(member, None)
        self._starts.pop(member, None)

    def release(self, member: int) -> None:
        """The member is done with this lane, or with its Trainer call. The averages are freed with the last member."""
        self.forget(member)
        if not self._slots:
            self._average = None
            self._next = None
            vars(self).pop("_packer", None)

    def reduce(self, reduce: Reduce) -> None:
        self._reduce = None
        self._began = time.thread_time()
        if self._layout is None or not reduce.weights.keys() <= self._slots.keys():
            return states.PAST.ignore(reduce)  # A contributor has just died, and the round will be repeated.
        self._next = self._average
        if self._next is None or reduce.anew or (reduce.seed and self._next.layout != self._layout):
            self._next = Average(self._layout)
            self._packer = Packer(self._layout, near=self._near)
        self._packer.open()
        self._pieces = self._next.open(reduce)
        self._reduce = reduce
        self._sent = 0
        self._received = 0
        self._guarded(self._send_more if reduce.hosts else self._reduce_alone)

    def chunk(self, chunk: Chunk) -> None:
        reduce = self._reduce
        average = self._next
        if reduce is None or average is None or chunk.round != reduce.round:
            return states.PAST.ignore(chunk)
        piece = self._pieces[chunk.index]
        if reduce.seed and reduce.weights:
            self._fold(piece, reduce, average, piece.of(average.staged.bytes), self._scratch[0])
        else:
            average.stage(piece, chunk.data, reduce)
        self._received += 1
        self._guarded(self._send_more)

    def commit(self, commit: Commit) -> Commit:
        """Make the staged average the current one. Returns the commit with the memory in which ranks find it."""
        reduce = self._staged
        average = self._next
        if reduce is not None and average is not None and commit.round == reduce.round:
            if reduce.hosts:
                self._in_parallel(reduce, average.pieces, lambda part, _: average.take_step(part, reduce, commit.scale))
            if commit.lead is not None:
                average.bound(commit.lead)
            average.commit(commit.round)
            self._packer.commit(reduce)
            self._average = average
            self._reduce = None
            self._staged = None
        return replace(commit, average=self._average.committed.handle if self._average else None)

    def _guarded(self, work: Callable[[Reduce, Average], None]) -> None:
        assert self._reduce is not None and self._next is not None
        try:
            with np.errstate(all="ignore"):
                work(self._reduce, self._next)
        except NotFinite as error:
            self._tell(Spoiled(self._reduce.round, error.args))
            self._reduce = None

    def _fold(
        self, piece: Piece, reduce: Reduce, average: Average, out: np.ndarray, scratch: np.ndarray, scale: float = 1.0
    ) -> None:
        if reduce.seed:
            out[:] = piece.of(self._slots[next(iter(reduce.weights))]) if reduce.weights else 0
        else:
            fold(piece, average.committed.bytes, self._slots, reduce.weights, out, scratch, scale)

    def _reduce_alone(self, reduce: Reduce, average: Average) -> None:
        """With no other host the outer scale is known beforehand, so one pass over memory does everything."""
        staged = self._measure(reduce, average)
        scale = mass.step_scale(reduce.rule, staged.ranks, staged.mean)

        def work(piece: Piece, scratch: np.ndarray) -> None:
            self._fold(piece, reduce, average, piece.of(average.staged.bytes), scratch, scale)
            average.take_step(piece, reduce, 1.0)

        self._in_parallel(reduce, self._pieces, work)
        self._staged = reduce
        self._tell(staged)

    def _send_more(self, reduce: Reduce, average: Average) -> None:
        most = NEAR_IN_FLIGHT if self._near else max(LEAST_IN_FLIGHT, IN_FLIGHT // max(1, reduce.hosts - 1))
        limit = min(len(self._pieces), self._received + most)
        while self._sent < limit:
            piece = self._pieces[self._sent]
            data = b""
            if reduce.weights and not reduce.has_seed:
                out = self._scratch[-1][: piece.stop - piece.start].view(piece.region.dtype)
                self._fold(piece, reduce, average, out, self._scratch[0])
                data = self._packer.pack(out, piece, reduce)
            self._stream(Chunk(reduce.round, self._sent, data, reduce.lane))
            self._sent += 1
        if self._received == len(self._pieces):
            self._staged = reduce
            self._tell(self._measure(reduce, average))

    def _measure(self, reduce: Reduce, average: Average) -> Staged:
        handle = None if reduce.lane else average.staged.handle
        if reduce.seed or reduce.lane:
            return Staged(round=reduce.round, ranks={}, mean=mass.MeanProducts(0.0, 0.0, 0.0), handle=handle)
        sample = Sample(average.layout)
        start = last = sample.of(average.committed.bytes, on_grid=True)
        if self._starts:  # They are alike, unless a rank has just joined.
            start = Sample(trained_part(average.layout)).of(next(iter(self._starts.values())), on_grid=True)
        steps = {member: start - sample.of(self._slots[member]) for member in reduce.weights}
        if reduce.hosts:
            mean = sample.of(average.staged.bytes)
            mean = mean if start is last else mean + (start - last)
        else:
            mean = np.zeros_like(start)
            for member, step in steps.items():
                mean += reduce.weights[member].parameters * step
        ranks, products = sample.products(start, steps, mean)
        seconds = time.thread_time() - self._began
        return Staged(round=reduce.round, ranks=ranks, mean=products, handle=handle, seconds=seconds)

    def _in_parallel(self, reduce: Reduce, pieces: list[Piece], work: Callable[[Piece, np.ndarray], None]) -> None:
        # Ranks that wait for the average leave their cores free.
        cores = linux.usable_cores() - (len(self._slots) if reduce.overlapped else 0)
        threads = max(1, min(MAX_THREADS, cores, len(pieces) // PIECES_PER_THREAD))

        def run(part: Sequence[Piece], scratch: np.ndarray) -> None:
            with np.errstate(all="ignore"):
                for piece in part:
                    work(piece, scratch)

        parts = [pieces[len(pieces) * i // threads : len(pieces) * (i + 1) // threads] for i in range(threads)]
        others = [self._pool.submit(run, parts[i], self._scratch[i]) for i in range(1, threads)]
        try:
            run(parts[0], self._scratch[0])
        finally:
            wait(others)
        for other in others:
            other.result()
