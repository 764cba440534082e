"""The committed average and the next one, staged beside it, as a relay and the root both keep them."""

import numpy as np

from ..core.averaging.layout import CARRIED, EXACT, TRAINED, Layout, Region
from ..core.averaging.outer import Side, outer_step
from ..core.protocol.messages import Reduce, Struct
from ..wire.shared import Memory

# A chunk on the wire is small, to keep a slow link's pipeline short. Within a host, pieces still fit the cache,
# and are large enough that folding threads rarely meet at the GIL.
CHUNK_BYTES, LOCAL_BYTES = 2**18, 2**20
_STAMP_BYTES = 64


class Piece(Struct):
    """A chunk's worth of one region, in bytes."""

    region: Region
    start: int
    stop: int

    def of(self, memory: np.ndarray, shift: int = 0) -> np.ndarray:
        return memory[self.start + shift : self.stop + shift].view(self.region.dtype)

    def side(self, memory: np.ndarray) -> Side[np.ndarray]:
        region = self.region
        return Side(self.of(memory), self.of(memory, region.momentum - region.offset) if region.momentum >= 0 else None)


def cut(regions: tuple[Region, ...], size: int) -> list[Piece]:
    return [Piece(each, at, min(at + size, each.end)) for each in regions for at in range(each.offset, each.end, size)]


def round_to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round float32 values to nearest even, and return their bits as uint32."""
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded &= 0xFFFF0000
    return rounded


def _narrowed(piece: Piece, reduce: Reduce) -> bool:
    # Statistics stay wide: a rounded step could take a running variance below zero.
    narrow = reduce.wire_dtype == "bfloat16" and not reduce.seed
    return narrow and piece.region.dtype == "float32" and piece.region.kind in (TRAINED, CARRIED)


def pack(values: np.ndarray, piece: Piece, reduce: Reduce) -> bytes:
    if not values[0] and not values.view(np.uint8).max():
        return b""
    if _narrowed(piece, reduce):
        values = (round_to_bfloat16(values) >> 16).astype(np.uint16)
    return values.tobytes()


def unpack(data: bytes, piece: Piece, reduce: Reduce) -> np.ndarray:
    if _narrowed(piece, reduce):
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, piece.region.dtype)


def stamp_of(memory: Memory) -> int:
    """The round whose average this memory holds, or 0 while it is being written."""
    return int(memory.bytes[-8:].view(np.int64)[0])


class Average:
    """A round writes only to the staged side, so the committed one is whole whenever a process dies."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.committed, self.staged = (Memory.create(layout.nbytes + _STAMP_BYTES) for _ in range(2))
        self._chunks = cut(layout.regions, CHUNK_BYTES)
        self.pieces = cut(layout.regions, LOCAL_BYTES)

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

    def commit(self, number: int) -> None:
        self.staged.bytes[-8:].view(np.int64)[0] = number
        self.committed, self.staged = self.staged, self.committed
