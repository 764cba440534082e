"""Holds the committed average and the next one, staged beside it. Relays and the root both keep theirs this way."""

import math
from collections.abc import Iterator

import numpy as np

from ..core.averaging.layout import EXACT, TRAINED, WIDTH, Layout, Region, storage_of
from ..core.averaging.outer import Lead, keep_within, outer_step
from ..core.protocol.messages import Reduce
from ..wire.shared import Memory
from .packing import unpack
from .pieces import CHUNK_BYTES, LOCAL_BYTES, Piece, cut

_STAMP_BYTES = 64


def trained_tensors(layout: Layout, memory: np.ndarray) -> Iterator[np.ndarray]:
    for spec, offset in zip(layout.tensors, layout.offsets, strict=True):
        if spec.kind == TRAINED:
            dtype = storage_of(spec)[0]
            yield memory[offset : offset + math.prod(spec.shape) * WIDTH[dtype]].view(dtype)


def _clamp(values: np.ndarray, low: float, high: float) -> None:
    values.clip(low, high, values)


def stamp_of(memory: Memory) -> int:
    """The round whose average this memory holds, or 0 while it is being written."""
    return int(memory.bytes[-8:].view(np.int64)[0])


class Average:
    """Keeps two buffers in shared memory: the `committed` average, and the `staged` one that a round is building.

    A round writes only to the staged side, so the committed one is whole whenever a process dies.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.committed, self.staged = (Memory.create(layout.nbytes + _STAMP_BYTES) for _ in range(2))
        self._chunks = cut(layout.regions, CHUNK_BYTES)
        self.pieces = cut(layout.regions, LOCAL_BYTES)
        self._tensors = [list(trained_tensors(layout, side.bytes)) for side in (self.committed, self.staged)]

    def open(self, reduce: Reduce) -> list[Piece]:
        self.staged.bytes[-8:] = 0
        if reduce.seed:
            return cut((Region(EXACT, "uint8", "", 0, self.layout.nbytes),), CHUNK_BYTES)
        return self._chunks if reduce.hosts else self.pieces

    def stage(self, piece: Piece, data: bytes, reduce: Reduce) -> None:
        piece.of(self.staged.bytes)[:] = unpack(data, piece, reduce) if data else 0

    def take_step(self, piece: Piece, reduce: Reduce, scale: float) -> None:
        """Turn a staged piece of the mean step into that piece of the next average."""
        if not reduce.seed:
            last = piece.side(self.committed.bytes)
            new = piece.side(self.staged.bytes)
            outer_step(reduce.rule, piece.region, new.values, scale, last, new, np.subtract)

    def bound(self, lead: Lead) -> None:
        keep_within(lead, self._tensors[1], _clamp)

    def commit(self, number: int) -> None:
        self._tensors.reverse()
        self.staged.bytes[-8:].view(np.int64)[0] = number
        self.committed, self.staged = self.staged, self.committed
