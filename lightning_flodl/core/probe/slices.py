"""Forecasts `deal="samples"`: a step's time at any size of the batch, and the slices that follow from that."""

import heapq
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from ..pacing.cadence import finish_together
from ..pacing.slices import LEAST_SLICE
from .findings import Rank
from .trial import LEAST_STEP

# A rank is also timed at these multiples of the slice that it would get if time were proportional to samples.
SMALLER = 0.5
LARGER = 1.5


def sizes_to_time(batch_size: int, own_seconds: float, all_seconds: Sequence[float]) -> list[int]:
    """The sizes at which a rank is timed, from the smallest on. The script's own is one of them."""
    whole = batch_size * len(all_seconds)
    expected = whole / own_seconds / sum(1 / each for each in all_seconds)
    sizes = (SMALLER * min(expected, batch_size), expected, min(LARGER * expected, whole))
    return sorted({batch_size, *(max(LEAST_SLICE, round(size)) for size in sizes)})


def whole_steps(
    computing: Mapping[int, float], batch_size: int, step_seconds: float, loading: float
) -> tuple[tuple[int, float], ...]:
    """Turns the seconds of `computing` at each size into those of a whole step.

    At the script's `batch_size` a step took `step_seconds`, of which it spent some in `loading`. That part grows with
    the samples. What is left, such as the optimizer and the hooks, does not.
    """
    own = min(computing[batch_size], max(0.0, step_seconds - loading))
    fixed = max(0.0, step_seconds - loading - own)
    sizes = sorted(computing)
    seconds = [fixed + own * computing[size] / computing[batch_size] + loading * size / batch_size for size in sizes]
    return tuple(zip(sizes, accumulate(seconds, max), strict=True))


def seconds_at(rank: Rank, size: int, batch_size: int) -> float:
    """Estimate a rank's seconds for a step at this `size` of the batch, from the two nearest sizes that were timed.

    Without those, time is taken to be proportional to samples.
    """
    if len(rank.seconds_by_size) < 2:
        return rank.step_seconds * size / batch_size
    lines = list(pairwise(rank.seconds_by_size))
    (low, at_low), (high, at_high) = next((line for line in lines if size <= line[1][0]), lines[-1])
    seconds = at_low + (at_high - at_low) * (size - low) / (high - low)
    # A smaller batch is never cheaper for each sample, and a larger one may find the device full.
    if size < low:
        seconds = max(seconds, at_low * size / low)
    if size > high:
        seconds = at_high * size / high
    return max(LEAST_STEP, seconds)


def cut(ranks: Sequence[Rank], batch_size: int, ratios: Sequence[float] | None = None) -> list[int]:
    """Each rank's samples of a global batch: by the `ratios`, or so that the last rank is done as early as can be."""
    whole = batch_size * len(ranks)
    least = min(LEAST_SLICE, batch_size)
    if ratios:
        costs = {number: 1 / ratio for number, ratio in enumerate(ratios)}
        return list(finish_together(whole, costs, dict.fromkeys(costs, least)).values())
    sizes = [least] * len(ranks)
    queue = [(seconds_at(rank, least + 1, batch_size), least, number) for number, rank in enumerate(ranks)]
    heapq.heapify(queue)
    for _ in range(whole - sum(sizes)):
        number = queue[0][-1]
        sizes[number] += 1
        heapq.heapreplace(queue, (seconds_at(ranks[number], sizes[number] + 1, batch_size), sizes[number], number))
    return sizes
