"""Quantizes float32 values to 8 or 4 bits each, and back. Each block of values has its own scale, a bfloat16."""

import numpy as np

BITS = {"int8": 8, "int4": 4}
BLOCK = 64
# Adding this to a small float32 rounds it to a whole number, and leaves that in its lowest bits.
_ROUNDER = np.float32(1.5 * 2**23)
_LEAST_SCALE = np.float32(2.0**-120)


def encode(values: np.ndarray, bits: int, error: np.ndarray) -> bytes:
    """Writes to `error` what the rounding has left out of the float32 `values`."""
    count = len(values)
    levels = 2 ** (bits - 1) - 1
    blocks = (np.pad(values, (0, -count % BLOCK)) if count % BLOCK else values).reshape(-1, BLOCK)
    work = np.abs(blocks)
    # The bits of floats that are not negative are ordered as they are, and integers are compared faster.
    largest = np.maximum.reduceat(work.view(np.int32).ravel(), np.arange(0, work.size, BLOCK)).view(np.float32)
    rounded_up = (np.maximum(largest / np.float32(levels), _LEAST_SCALE).view(np.uint32) + 0xFFFF) >> 16
    scales = (rounded_up << 16).view(np.float32)[:, None]
    np.multiply(blocks, 1 / scales, out=work)
    work += _ROUNDER
    codes = work.view(np.uint32).astype(np.uint8).ravel()
    work -= _ROUNDER
    work *= scales
    np.subtract(values, work.ravel()[:count], out=error)
    if bits == 4:
        low, high = np.split(codes, 2)
        codes = low & 15 | high << 4
    return b"".join([rounded_up.astype(np.uint16).data, codes.data])


def decode(data: bytes, bits: int, count: int) -> np.ndarray:
    blocks = -(-count // BLOCK)
    scales = (np.frombuffer(data, np.uint16, blocks).astype(np.uint32) << 16).view(np.float32)
    codes = np.frombuffer(data, np.int8, offset=2 * blocks)
    if bits == 4:
        codes = np.concatenate([codes * np.int8(16) >> 4, codes >> 4])
    values = codes.astype(np.float32).reshape(blocks, BLOCK)
    values *= scales[:, None]
    return values.ravel()[:count]
