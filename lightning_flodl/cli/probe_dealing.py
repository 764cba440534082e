"""Words a probe's notes on the deal and on `micro_batch`: which will be in force, which fit the script, and why."""

from ..core.probe.advice import NEARLY, Advice
from ..core.probe.findings import Findings
from ..core.probe.loss import MEAN, OTHER, SUM, TOKEN_MEAN, UNKNOWN

_SAMPLES = 'deal="samples"'
_LOSSES = {
    MEAN: "The loss is a mean over samples",
    TOKEN_MEAN: "The loss is a mean over tokens, or another weighted mean",
    SUM: "The loss is a sum over samples",
    OTHER: "The loss is no mean over samples",
}
_HARMS = {
    SUM: "a step in n parts would be only 1/n as long",
    OTHER: "a step in parts would train on another loss",
}


def why_too_small(findings: Findings) -> str:
    verdict = "does not fit the loss" if findings.loss.is_no_mean else "may not fit the loss"
    return f"a batch does not fit its memory, and micro_batch {verdict}"


def notes(findings: Findings, advice: Advice) -> list[str]:
    said = (_sign(findings, advice), _slices(findings, advice), _loss(findings, advice), _pieces(findings, advice))
    return list(filter(None, said))


def _loses_speed(findings: Findings, advice: Advice) -> bool:
    """Whether equal steps keep a faster rank waiting."""
    seconds = [rank.step_seconds for rank in findings.able]
    return advice.given.deal == "equal" and min(seconds) < 0.9 * max(seconds)


def _sign(findings: Findings, advice: Advice) -> str:
    if not findings.sign or findings.settings.sync or len(findings.able) < 2:
        return ""
    fixes = ["change that in the script", 'set deal="batches" if the script is right without equal steps']
    if advice.advised.slices:
        fixes.insert(0, f"set {_SAMPLES}")
    elif findings.loss.kind == UNKNOWN and not findings.obstacle:
        fixes.insert(0, "deal samples if you know that each loss is a mean over samples")
    return (
        f'deal="auto" will give every rank equal steps, at the slowest one\'s pace, because {findings.sign}. '
        f"To get the speed back, {', or '.join(fixes)}."
    )


def _slices(findings: Findings, advice: Advice) -> str:
    plan = advice.advised
    if findings.obstacle and findings.settings.slices:
        return f"The fit cannot run with {_SAMPLES}: {findings.obstacle}. The forecast is for equal steps."
    if findings.obstacle and _loses_speed(findings, advice):
        return f"{_SAMPLES} cannot give the fast ranks more to do: {findings.obstacle}."
    if len(plan.slices) < 2:
        return ""
    sizes = ", ".join(map(str, plan.slices))
    said = f"With {_SAMPLES} the ranks' batches have about {sizes} samples, in place of {findings.batch_size} each."
    if not all(rank.seconds_by_size for rank in plan.ranks):
        said += " The step could not be timed at those sizes, so the forecast takes its time to follow its samples."
    return said


def _at_stake(findings: Findings, advice: Advice) -> list[str]:
    """The options that the script has or would gain by, and that need the loss to be a mean."""
    plan = advice.advised
    sliced = advice.sliced
    would_gain = _loses_speed(findings, advice) and (sliced is None or NEARLY * sliced.worth > advice.given.worth)
    has_slices = len(findings.able) > 1 and (findings.settings.slices or bool(plan.slices))
    wants_slices = has_slices or (would_gain and not findings.loss.is_mean)
    wants_pieces = bool(advice.too_small) or any(rank.micro_batch for rank in plan.ranks)
    return [_SAMPLES] * (wants_slices and not findings.obstacle) + ["micro_batch"] * wants_pieces


def _loss(findings: Findings, advice: Advice) -> str:
    loss = findings.loss
    if not (options := " or ".join(_at_stake(findings, advice))):
        return ""
    if loss.is_mean:
        return f"{_LOSSES[loss.kind]}, as {options} needs: {loss.evidence}. BatchNorm sees only a part at a time."
    if loss.is_no_mean:
        return f"{_LOSSES[loss.kind]}: {loss.evidence}. So do not use {options}, with which {_HARMS[loss.kind]}."
    return (
        f"The probe could not tell whether the loss is a mean over samples or tokens: {loss.evidence}. "
        f"Use {options} only if you know that it is."
    )


def _pieces(findings: Findings, advice: Advice) -> str:
    if not advice.too_small:
        return ""
    held = ", and ".join(f"rank {rank.rank} holds {rank.micro_batch} at once" for rank in advice.too_small)
    kept = {rank.rank for rank in advice.advised.ranks}
    if any(rank.rank in kept for rank in advice.too_small):
        return (
            f"Of a batch's samples, {held}. The command below will run out of memory unless you lower the batch size."
        )
    return f"Of a batch's samples, {held}. With a batch size that small, no micro_batch is needed."
