"""Forecasts the effect of streams that stay with their ranks: one whose stream has ended idles until the epoch does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from .findings import Work


@dataclass(frozen=True)
class SeenStream:
    """Records what the probe has seen of one rank's stream.

    The stream has this many optimizer `steps` in an epoch if it has `ended`, and at least as many if not.
    """

    steps: int
    ended: bool


def with_streams(work: Work, seen: Sequence[SeenStream]) -> Work:
    """Adds what the probe has seen of each rank's stream. One whose end it did not see is taken to be like the rest."""
    if known := [each.steps for each in seen if each.ended and each.steps]:
        usual = round(fmean(known))
        return replace(work, streams=tuple(each.steps if each.ended else max(each.steps, usual) for each in seen))
    # A script whose streams have no end must stop by steps or by the clock, and has no use for a number of epochs.
    has_other_end = work.epochs == math.inf and min(work.ticks, work.seconds) < math.inf
    if has_other_end or work.epoch_steps < math.inf:
        return replace(work, streams_may_end=True)
    return replace(work, even=True)


def of_ranks(work: Work, ranks: Sequence[int]) -> Work:
    """The work of a run that has only these ranks, whose streams grow by what the others would have read."""
    if not work.streams:
        return work
    kept = [max(1, work.streams[rank]) for rank in ranks]
    growth = sum(work.streams) / sum(kept)
    streams = tuple(math.ceil(steps * growth) for steps in kept)
    return replace(work, streams=streams, epoch_steps=min(work.epoch_steps, sum(work.streams)))


def paces(work: Work, step_seconds: Sequence[float]) -> list[float]:
    """The seconds that pass for each step of a rank, over the whole fit, with the time in which it idles."""
    if work.even:
        return [max(step_seconds)] * len(step_seconds)
    if not work.streams:
        return list(step_seconds)
    streams = list(zip(work.streams, step_seconds, strict=True))
    epoch_steps = min(work.epoch_steps, sum(work.streams))
    epoch_seconds = _seconds_for(epoch_steps, streams)
    fit_seconds = min(work.seconds, work.epochs * epoch_seconds)
    if work.ticks < math.inf:
        epochs, steps = divmod(work.ticks * len(streams), epoch_steps)
        fit_seconds = min(fit_seconds, epochs * epoch_seconds + _seconds_for(steps, streams))
    if fit_seconds == math.inf:
        fit_seconds = epoch_seconds
    epochs, rest = divmod(fit_seconds, epoch_seconds)
    counts = [epochs * min(length, epoch_seconds / step) + min(length, rest / step) for length, step in streams]
    return [fit_seconds / count for count in counts]


def _seconds_for(steps: float, streams: Sequence[tuple[int, float]]) -> float:
    """How long the ranks take for an epoch's first `steps`. Each stream is a length and the seconds of a step."""
    reading = sorted(streams, key=lambda stream: stream[0] * stream[1])
    while True:
        seconds = steps / sum(1 / step for _, step in reading)
        length, step = reading[0]
        if len(reading) == 1 or seconds <= length * step:
            return seconds
        steps -= length
        del reading[0]
