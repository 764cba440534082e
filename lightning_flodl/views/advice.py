"""Says in a sentence what limits a run, and what to change."""

from collections.abc import Sequence

from .record import Row, Totals

# Below this share of the steps, a rank adds less than averaging with it tends to cost.
WORTH_KEEPING = 0.05
_NOTICEABLE = 0.1


def advise(rows: Sequence[Row]) -> str:
    if not rows:
        return "No window has ended yet."
    # The first windows are short on purpose, and say little about the run.
    settled = rows[len(rows) // 4 :]
    totals = Totals(settled)
    ranks = [each for each in totals.ranks.values() if each.present]
    steps = sum(each.steps for each in ranks)
    if not steps or not totals.seconds:
        return "No rank has finished a step lately: check the data loader."
    if len(ranks) == 1:
        return "One rank does all the work, so its speed is the limit: add a rank to go faster."
    speed = sum(each.speed for each in ranks)
    lost = sum(each.waiting * each.speed for each in ranks) / speed
    reducing = totals.reduce_seconds / totals.seconds
    outside = 1 - totals.seconds / (settled[-1]["time"] - settled[0]["time"] + settled[0]["seconds"])
    weakest = min(ranks, key=lambda each: each.steps)
    slowest = min(ranks, key=lambda each: each.speed)
    fair = steps / len(ranks)
    if weakest.steps < 2 * WORTH_KEEPING * fair:
        return (
            f"Rank {weakest.rank} on {weakest.host} takes only {weakest.steps / steps:.1%} of the steps, "
            "too few to be worth keeping: leave it out."
        )
    if lost > _NOTICEABLE and reducing > lost / 2:
        several = len({each.host for each in ranks}) > 1
        fix = 'wire_dtype="int8" or "int4", or mode="cpu_async"' if several else 'mode="cpu_async"'
        return f"Averaging limits the run, at {reducing:.0%} of its time: try longer windows, {fix}."
    if lost > _NOTICEABLE:
        even = all(max(row["steps"]) <= 1 for row in settled)
        fix = 'use mode="cpu_cadence"' if even else "let windows be longer, with fewer validations and checkpoints"
        return f"Waiting for rank {slowest.rank} on {slowest.host} costs {lost:.0%} of the throughput: {fix}."
    if outside > 2 * _NOTICEABLE:
        return f"Validation, checkpoints and epoch starts take {outside:.0%} of the time: do them less often."
    return (
        f"Compute limits the run, with {1 - lost:.0%} of the ranks' speed in use: only more or faster ranks will help."
    )
