"""Has all ranks try the step at other sizes, where that may matter, and adds what they find to the findings."""

from collections.abc import Sequence
from dataclasses import replace

from ...core.probe import loss, slices
from ...core.probe.findings import Findings, Rank
from ...rank.cohort import CohortHandle
from .sizing import Sized, Sizing

# Steps that take longer than this are run at other sizes only if the advice may depend on it.
QUICK_STEP = 1.0


def try_other_sizes(findings: Findings, sizing: Sizing, cohort: CohortHandle, members: Sequence[int]) -> Findings:
    """Every rank calls this, with the same findings. `members` has the member number of each of their ranks."""
    able = findings.able
    may_matter = findings.deal != "batches" or all(rank.step_seconds <= QUICK_STEP for rank in able)
    may_slice = len(able) > 1 and not findings.obstacle and may_matter
    if may_slice or any(rank.micro_batch for rank in able):
        judged = cohort.exchange("the verdicts on the loss", sizing.judge_loss(), regroup=True)
        findings = replace(findings, loss=loss.agreed(judged.values()))
    if not may_slice or (findings.loss.is_no_mean and not findings.settings.slices):
        return findings

    own = findings.ranks[members.index(cohort.member)]
    sized = Sized()
    if sizing.batch_size and not own.failure:
        sized = sizing.time(slices.sizes_to_time(sizing.batch_size, own.step_seconds, [r.step_seconds for r in able]))
    by_member = cohort.exchange("the timings at other sizes", sized, regroup=True)
    ranks = (
        _with_sizes(rank, by_member.get(member, Sized()), findings.accumulate)
        for rank, member in zip(findings.ranks, members, strict=True)
    )
    obstacle = next((each.failure for each in by_member.values() if each.failure), "")
    return replace(findings, ranks=tuple(ranks), obstacle=obstacle)


def _with_sizes(rank: Rank, sized: Sized, accumulate: int) -> Rank:
    if not sized.seconds:
        return rank
    computing = {size: seconds * accumulate for size, seconds in sized.seconds}
    steps = slices.whole_steps(computing, sized.batch_size, rank.step_seconds, rank.loading_seconds)
    return replace(rank, seconds_by_size=steps, largest_batch=sized.largest)
