"""Cuts a model's flat buffer into the pieces that relays and the root work on, one at a time."""

import numpy as np

from ..core.averaging.layout import Region
from ..core.averaging.outer import Side
from ..core.protocol.messages import Struct

# A chunk on the wire is small, to keep a slow link's pipeline short. Within a host, pieces still fit the cache,
# and are large enough that folding threads rarely meet at the GIL.
CHUNK_BYTES = 2**18
LOCAL_BYTES = 2**20


class Piece(Struct):
    """A range of bytes in the flat buffer, which lies within one region and so has one dtype."""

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
