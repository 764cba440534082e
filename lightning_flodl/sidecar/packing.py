"""Turns a piece of a step into the bytes that cross between hosts: unchanged, as bfloat16, or quantized."""

import numpy as np

from ..core.averaging.layout import CARRIED, TRAINED, Layout
from ..core.protocol.messages import Reduce
from ..wire import quantize
from .pieces import Piece, round_to_bfloat16


def _is_narrowed(piece: Piece, reduce: Reduce) -> bool:
    # Statistics stay wide: a rounded step could take a running variance below zero.
    narrow = reduce.wire_dtype != "float32" and not reduce.seed
    return narrow and piece.region.dtype == "float32" and piece.region.kind in (TRAINED, CARRIED)


class Packer:
    """Packs the pieces that one relay or root sends, and adds what quantizing has rounded away to its next step.

    That error is carried over only from a round that was committed. A sender that is `near` the root uses no network
    link, and so does not quantize.
    """

    def __init__(self, layout: Layout, *, near: bool = False) -> None:
        self._nbytes = layout.model_bytes
        self._near = near
        self._errors: list[np.ndarray] = []
        self._has_staged = False

    def open(self) -> None:
        self._has_staged = False

    def pack(self, values: np.ndarray, piece: Piece, reduce: Reduce) -> bytes:
        """The bytes to send for `values`, which may be changed in place. A piece of zeros gives no bytes."""
        narrowed = _is_narrowed(piece, reduce)
        if bits := narrowed and not self._near and quantize.BITS.get(reduce.wire_dtype):
            self._errors = self._errors or [np.zeros(self._nbytes, np.uint8) for _ in range(2)]
            carried, staged = (piece.of(each) for each in self._errors)
            values += carried
            self._has_staged = True
        if not values[0] and not values.view(np.uint8).max():
            if bits:
                staged[:] = 0
            return b""
        if bits:
            return quantize.encode(values, bits, staged)
        if narrowed and reduce.wire_dtype == "bfloat16":
            values = (round_to_bfloat16(values) >> 16).astype(np.uint16)
        return values.tobytes()

    def commit(self, reduce: Reduce) -> None:
        if reduce.seed and not reduce.keeps_start:  # The errors were those of another model.
            self._errors = []
        elif self._has_staged:
            self._errors.reverse()
        self._has_staged = False


def unpack(data: bytes, piece: Piece, reduce: Reduce) -> np.ndarray:
    if len(data) == piece.stop - piece.start:
        return np.frombuffer(data, piece.region.dtype)
    if bits := quantize.BITS.get(reduce.wire_dtype):
        return quantize.decode(data, bits, (piece.stop - piece.start) // 4)
    return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
