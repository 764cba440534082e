"""Sums the snapshots of a host's ranks into one weighted step, and measures the ranks' steps on a sample."""

from collections.abc import Mapping

import numpy as np

from ..core.averaging.layout import TRAINED, Layout, Region, sample_stride, sampled
from ..core.averaging.mass import MeanProducts, Products, Weight
from .pieces import Piece, round_to_bfloat16


class NotFinite(Exception):
    """A rank's step has a NaN or an infinity. The argument is that rank's member number."""


def _on_grid(average: np.ndarray, region: Region) -> np.ndarray:
    """The average rounded to the ranks' half precision, if they use one, which is what they started from.

    The average itself keeps its full precision, so that small steps add up.
    """
    if region.grid == "bfloat16":
        return round_to_bfloat16(average).view(np.float32)
    return average.astype(np.float16).astype(np.float32) if region.grid else average


def _careful_step(start: np.ndarray, values: np.ndarray, member: int) -> np.ndarray:
    bits = f"u{values.itemsize}"
    step = np.where(start.view(bits) == values.view(bits), 0, start - values)
    if not np.isfinite(step).all():
        raise NotFinite(member)
    return step


def fold(
    piece: Piece,
    average: np.ndarray,
    slots: Mapping[int, np.ndarray],
    weights: Mapping[int, Weight],
    out: np.ndarray,
    scratch: np.ndarray,
    scale: float = 1.0,
) -> None:
    """Write the sum of `scale * weight * (average - snapshot)` to `out`. Bytes wrap around, which is exact."""
    region = piece.region
    start = _on_grid(piece.of(average), region)
    factor = scale if region.kind == TRAINED else 1
    shares = [(member, share * factor) for member, weight in weights.items() if (share := weight.of(region.kind))]
    if not shares:
        out[:] = 0
        return
    term = scratch[: out.nbytes].view(out.dtype)
    # Horner's scheme, which needs one multiplication for a run of equal shares.
    for order, (member, share) in enumerate(shares):
        np.subtract(start, piece.of(slots[member]), out=term if order else out)
        if order:
            out += term
        following = shares[order + 1][1] if order + 1 < len(shares) else 1
        if share != following:
            out *= share / following
    # One pass in cache proves the usual case. A constant infinity fails it too, and is sorted out below.
    if region.dtype != "uint8" and not np.isfinite(np.dot(out, out)):
        out[:] = 0
        for member, share in shares:
            out += share * _careful_step(start, piece.of(slots[member]), member)


class Sample:
    """Picks the same spread of trained values from every snapshot, and estimates inner products from those."""

    def __init__(self, layout: Layout) -> None:
        self._regions = layout.trained_regions
        self._stride = sample_stride(layout)

    def of(self, memory: np.ndarray, *, on_grid: bool = False) -> np.ndarray:
        parts = [np.zeros(0, np.float32)]
        for region in self._regions:
            values = sampled(memory[region.offset : region.end].view(region.dtype), self._stride)
            parts.append(_on_grid(values, region) if on_grid else values)
        return parts[1] if len(parts) == 2 else np.concatenate(parts)

    def products(
        self, start: np.ndarray, steps: Mapping[int, np.ndarray], mean: np.ndarray
    ) -> tuple[dict[int, Products], MeanProducts]:
        if not np.isfinite(np.dot(start, start)):
            start, mean = (np.nan_to_num(values, posinf=0, neginf=0) for values in (start, mean))
            steps = {member: np.nan_to_num(step) for member, step in steps.items()}

        def dot(left: np.ndarray, right: np.ndarray) -> float:
            return float(np.dot(left, right)) * self._stride

        ranks = {member: Products(dot(d, d), dot(d, mean), dot(d, start)) for member, d in steps.items()}
        return ranks, MeanProducts(dot(mean, mean), dot(mean, start), dot(start, start))
