"""Computes the figures that `status`, the end of a `fit` and the page all show."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from .history import Call, Member
from .slices import IN_WINDOW, Slice, Work, merged

_IDLE = Work(*[0.0] * len(Work._fields))


class RankFigures(TypedDict):
    """Holds the figures of one rank: its device, its memory, its share of the work and its waits.

    `rank` is None for one that is gone, and any other figure is None until it is known. Memory is in bytes.

    Shares and speeds count samples, in units of the script's own step. Only under `deal="samples"` is there a
    `batch_size`, which is in units of the script's own batch.
    """

    rank: int | None
    host: str
    device: str
    device_name: str | None
    peak_memory: int | None
    memory_capacity: int | None
    steps: int
    batch_size: float | None
    share: float | None
    steps_per_second: float | None
    wait_seconds: float
    waiting: float | None


class Figures(TypedDict):
    """Holds the figures of one Trainer call, in types that JSON takes as they are.

    `activities` divides the `seconds` that the call has taken by what they went into.
    """

    ranks: list[RankFigures]
    steps_per_second: float | None
    speedup: float | None
    done: float | None
    seconds: float
    seconds_left: float | None
    activities: dict[str, float]


class Throughput(NamedTuple):
    """Gives the cohort's speed, and its ratio to that of the fastest rank alone.

    Only the time within windows counts, since validations, checkpoints and epoch changes would cost that rank too.
    """

    steps_per_second: float | None
    speedup: float | None


def throughput(span: Slice) -> Throughput:
    works = span.by_member().values()
    if span.timed_steps and span.timed_seconds:
        rate = span.timed_steps / span.timed_seconds
    else:
        seconds = sum(each for activity, each in span.account().items() if activity in IN_WINDOW)
        rate = sum(work.full_steps for work in works) / seconds if seconds else 0.0
    fastest = max((work.speed for work in works), default=0.0)
    return Throughput(rate or None, rate / fastest if rate and fastest else None)


def _of_rank(member: Member, total: Work, paced: Work, steps: float, *, present: bool, sliced: bool) -> RankFigures:
    waited = total.averaging + total.waiting
    return RankFigures(
        rank=member.rank if present else None,
        host=member.host,
        device=member.device,
        device_name=member.name or None,
        peak_memory=member.peak or None,
        memory_capacity=member.capacity or None,
        steps=round(total.steps),
        batch_size=paced.full_steps / paced.steps if sliced and paced.steps else None,
        share=paced.full_steps / steps if steps else None,
        steps_per_second=paced.speed or total.speed or None,
        wait_seconds=waited,
        waiting=waited / total.seconds if total.seconds else None,
    )


def figures(call: Call, now: float | None = None, cohort: Mapping[int, Member] | None = None) -> Figures:
    """The figures of a whole call.

    For a call that is running, `now` is its age in seconds, and speeds and shares come from its last windows. With a
    `cohort`, only those members are listed.
    """
    whole = merged(call.slices)
    lately = merged(each for each in call.recent if each.end >= call.cohort_since)
    paced = lately if now is not None and lately.windows else whole
    members, present = (call.members, set(call.cohort)) if cohort is None else (cohort, set(cohort))
    totals = whole.by_member()
    works = paced.by_member()
    steps = sum(works.get(member, _IDLE).full_steps for member in members)
    sliced = call.deal == "samples"
    ranks = [
        _of_rank(
            members[each],
            totals.get(each, _IDLE),
            works.get(each, _IDLE),
            steps,
            present=each in present,
            sliced=sliced,
        )
        for each in sorted(members, key=lambda each: (each not in present, members[each].rank))
    ]
    seconds = call.end if now is None else now
    rate = throughput(paced)
    return Figures(
        ranks=ranks,
        steps_per_second=rate.steps_per_second,
        speedup=rate.speedup,
        done=call.outlook.done or None,
        seconds=seconds,
        seconds_left=0.0 if call.finished else call.outlook.seconds_left(seconds),
        activities=whole.account(),
    )
