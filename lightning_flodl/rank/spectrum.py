"""Flattens a step: makes the singular values of each matrix about equal, with the same bits on every device.

The idea is from IsoLoCo (arXiv 2607.03011), and the Newton-Schulz iteration from Muon. That iteration magnifies weak
directions a hundredfold. Each rank computes it for itself, and its result goes into its next input, so ranks that
rounded differently would soon be far apart. Therefore nothing here depends on the order of a sum: matrices are
multiplied as whole numbers, which are so small that float32, and TF32 too, hold every partial sum exactly.
"""

import torch
from torch import Tensor

ROUNDS = 5
# Each round turns a singular value s into LINEAR * s + CUBIC * s**3 + QUINTIC * s**5.
_LINEAR = 3.4445
_CUBIC = -4.775
_QUINTIC = 2.0315
# Rows are scaled to this length before they are rounded. TF32 holds whole numbers up to 2048.
_WHOLE_LENGTH = 2000.0
_LEAST_LENGTH = 1e-20


def flattened(steps: Tensor) -> Tensor:
    """Takes a batch of float32 matrices, and keeps the length and the singular vectors of each."""
    is_tall = steps.shape[1] > steps.shape[2]
    length = _length(steps, (1, 2))
    matrices = (steps.mT.contiguous() if is_tall else steps) / length.clamp_min(_LEAST_LENGTH)
    with torch.autocast(steps.device.type, enabled=False):
        for _ in range(ROUNDS):
            gram = _times_own_transpose(matrices)
            factor = _times_own_transpose(gram).mul_(_QUINTIC).add_(gram.mul_(_CUBIC))
            matrices = _times(factor, matrices).add_(matrices.mul_(_LINEAR))
    matrices *= length / _length(matrices, (1, 2)).clamp_min_(_LEAST_LENGTH)
    return matrices.mT if is_tall else matrices


def _length(matrices: Tensor, over: int | tuple[int, int]) -> Tensor:
    """The Euclidean norm. It is summed finely and then rounded coarsely, which hides the order of the sum."""
    fine: Tensor = torch.linalg.vector_norm(matrices, dim=over, keepdim=True, dtype=torch.float64)
    return fine.float().bfloat16().float()


def _in_whole_numbers(matrices: Tensor, over: int) -> tuple[Tensor, Tensor]:
    """The matrices scaled and rounded to whole numbers, and the unit of each row or column."""
    unit = _length(matrices, over).clamp_min_(_LEAST_LENGTH).mul_(1 / _WHOLE_LENGTH)
    return (matrices / unit).round_(), unit


def _times(left: Tensor, right: Tensor) -> Tensor:
    rows, row_units = _in_whole_numbers(left, 2)
    columns, column_units = _in_whole_numbers(right, 1)
    return (rows @ columns).mul_(row_units).mul_(column_units)


def _times_own_transpose(matrices: Tensor) -> Tensor:
    rows, units = _in_whole_numbers(matrices, 2)
    return (rows @ rows.mT).mul_(units).mul_(units.mT)
