"""Fits windows to a script that accumulates gradients by hand, so that no stop falls within an accumulation."""

from collections.abc import Mapping

from .cadence import finish_together


def in_whole_accumulations(
    shares: Mapping[int, int],
    costs: Mapping[int, float],
    begun: Mapping[int, int],
    length: int,
    remaining: float,
    leftover: int,
) -> dict[int, int]:
    """Change `shares` so that each rank ends on an optimizer step, of which it takes one in every `length` batches.

    `begun` has the batches that each rank has in its open accumulation. At the end of the cohort's `remaining` batches,
    each of DDP's ranks would have `leftover` batches in an open accumulation, and these ranks get the same.
    """
    to_finish = {member: -begun[member] % length for member in shares}
    free = remaining - sum(to_finish.values()) - leftover * len(shares)
    if free < 0:
        return _levelled(int(remaining), {member: begun[member] for member in shares})
    stretch = max(1.0, length / max(1, min(shares.values())))
    whole = {member: max(0, round((count * stretch - to_finish[member]) / length)) for member, count in shares.items()}
    # The last window must be able to give every rank an accumulation, so that each can tell its last batch.
    if free - length * sum(whole.values()) >= length * len(shares):
        steps = {member: to_finish[member] + length * whole[member] for member in shares}
        return steps if any(steps.values()) else dict.fromkeys(shares, length)
    idle = [member for member in shares if not to_finish[member] + leftover]
    accumulations = int(free // length)
    whole = finish_together(accumulations, costs, dict.fromkeys(idle[:accumulations], 1))
    spare = _levelled(int(free % length), dict.fromkeys(shares, 0))
    return {member: to_finish[member] + length * whole[member] + leftover + spare[member] for member in shares}


def _levelled(total: int, begun: Mapping[int, int]) -> dict[int, int]:
    """Each batch goes to the rank that is least far into its accumulation."""
    steps = dict.fromkeys(begun, 0)
    for _ in range(total):
        steps[min(steps, key=lambda member: begun[member] + steps[member])] += 1
    return steps
