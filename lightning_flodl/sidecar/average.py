"""The committed average and the next one, staged beside it, as a relay and the root both keep them."""

import math
from collections.abc import Iterator
from itertools import repeat

import numpy as np

from ..core.averaging.layout import EXACT, TRAINED, WIDTH, Layout, Region, storage_of, trained_part
from ..core.averaging.outer import Lead, keep_within, lead_step, outer_step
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


class Start:
    """Where a host's ranks start a window, ahead of the average. No round depends on it, so one copy is enough."""

    def __init__(self, layout: Layout) -> None:
        self.layout = trained_part(layout)
        self.memory = Memory.create(self.layout.nbytes)
        self.tensors = list(trained_tensors(self.layout, self.memory.bytes))
        regions = [region for region in layout.regions if region.kind == TRAINED]
        self._shifts = {each: own.offset - each.offset for each, own in zip(regions, self.layout.regions, strict=True)}
        self.leads = False

    def move(self, lead: Lead, piece: Piece, average: "Average", scratch: np.ndarray) -> None:
        if piece.region.kind == TRAINED:
            last, new = piece.of(average.committed.bytes), piece.of(average.staged.bytes)
            start = piece.of(self.memory.bytes, self._shifts[piece.region])
            if not self.leads:
                start[:] = last
            lead_step(lead, new, np.subtract(last, new, out=scratch[: new.nbytes].view(new.dtype)), start)


class Average:
    """A round writes only to the staged side, so the committed one is whole whenever a process dies."""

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
            last, new = piece.side(self.committed.bytes), piece.side(self.staged.bytes)
            outer_step(reduce.rule, piece.region.kind, new.values, scale, last, new, np.subtract)

    def bound(self, lead: Lead, start: Start | None) -> None:
        keep_within(lead, self._tensors[1], start.tensors if start else repeat(None), _clamp)

    def commit(self, number: int) -> None:
        self._tensors.reverse()
        self.staged.bytes[-8:].view(np.int64)[0] = number
        self.committed, self.staged = self.staged, self.committed
