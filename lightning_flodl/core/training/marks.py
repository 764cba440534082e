"""Makes each rank show each of its marks, the ticks that its hooks wait for, after exactly one step.

Left alone, a fast rank's clock repeats and a slow rank's jumps. So a rank times what it shows, and the coordinator
plans a step for each mark. Neither needs an average.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..protocol.messages import Ticks
from .round_steps import Scale
from .window import Step

# A rank names this many marks ahead at most, and no window goes beyond the last of them.
MOST = 64


def upcoming(found: Iterable[int], shown: int, stop: float) -> list[int]:
    """List the marks from `shown` to the `stop`, in order.

    If there are any, the stop is one too, so that a step is left for the hooks that come before it.
    """
    marks = {tick for tick in found if shown <= tick <= stop}
    return sorted(marks | {int(stop)} if marks and stop < math.inf else marks)[: MOST + 1]


def with_round_steps(marks: Sequence[int], scale: Scale, grain: int, shown: int, until: int, stop: float) -> list[int]:
    """The `marks`, and the ticks of round steps from `shown` as far as `until`, in order."""
    found = {*marks, *scale.round_ticks(grain, shown, int(min(until, stop)))}
    return sorted(found | {int(stop)} if found and stop <= until else found)


def crowded(marks: Sequence[int], tick: int) -> bool:
    """Whether steps taken ahead of the average might find no tick between the marks to show."""
    return any(marks[at] - tick <= 2 * at for at in range(2, len(marks)))


def after_step(shown: int, marks: Sequence[int], step: Step, stop: float) -> int:
    """The tick to show next. `marks` are in order, from `shown` on."""
    if not marks:
        return max(shown, step.tick)
    passed = bisect_right(marks, shown)
    following = marks[passed] if passed < len(marks) else stop
    if bisect_right(marks, step.end) - passed > step.left:
        return int(following)
    # Marks right before the stop leave no tick to linger on, so they are kept for the last steps.
    hold = stop if step.tick == stop else stop - 1
    while step.tick < stop and hold > shown and hold in marks:
        hold -= 1
    return int(min(max(min(step.tick, hold), shown + passed), following))


def after_average(shown: int, marks: Sequence[int], tick: int) -> int:
    """Catch up with the cohort, but neither leave a mark nor reach one: hooks before and after a step must see it."""
    return max(shown, min(tick, marks[0] - 1) if marks else tick)


def horizon(waiting: Iterable[Sequence[int]]) -> float:
    """The last tick up to which every rank's marks are known."""
    return min((marks[-1] for marks in waiting if len(marks) >= MOST), default=math.inf)


def honour(
    shares: Mapping[int, int],
    waiting: Mapping[int, Sequence[int]],
    kept: Mapping[int, int],
    ticks: Ticks,
    done: int,
    remaining: float,
    *,
    owed: Collection[int],
) -> dict[int, int]:
    """Move steps to the ranks that have more marks in this window than steps, beyond the `kept` ones taken ahead.

    The members in `owed` also need a step in the last window.
    """
    shares = dict(shares)
    total = sum(shares.values())
    end = min((done + total) // ticks.nominal, ticks.stop - 1)
    due = {member: bisect_right(waiting.get(member, ()), end) for member in shares}
    later = {member: max(member in owed, len(waiting.get(member, ())) - due[member]) for member in shares}
    # What is left must do for the marks after this window.
    if total >= remaining or (remaining - total < sum(later.values()) and horizon(waiting.values()) >= ticks.stop):
        shares[max(shares, key=shares.__getitem__)] += int(remaining - total)
        due = {member: due[member] + later[member] for member in shares}
    spare = {member: shares[member] - kept[member] - due[member] for member in shares}
    for member in shares:
        while spare[member] < 0 < spare[donor := max(spare, key=spare.__getitem__)]:
            spare[member] = spare[member] + 1
            spare[donor] = spare[donor] - 1
    return {member: kept[member] + due[member] + spare[member] for member in shares}
