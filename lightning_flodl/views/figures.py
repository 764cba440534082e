"""Computes the figures that `status`, the end of a `fit` and the page all show."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from ..core.cohort.progress import Steps
from .history import Call, Member
from .slices import IN_WINDOW, VALIDATION, Slice, Work, merged
from .validations import Expected

_IDLE = Work(*[0.0] * len(Work._fields))


@dataclass(frozen=True)
class Live:
    """Holds what the coordinator knows of a call beyond its record.

    The call is `seconds` old, and `cohort` has its members as they are now. `steps` has each one's progress in the
    window that is under way.
    """

    seconds: float
    cohort: Mapping[int, Member] | None = None
    steps: Mapping[int, Steps] = field(default_factory=dict)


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
    window_steps_taken: int | None
    window_steps_planned: int | None


class LostHostFigures(TypedDict):
    """Names a host that has no rank in the run any more, with the time into the call at which it went, and why."""

    name: str
    time: float | None
    cause: str


class Figures(TypedDict):
    """Holds the figures of one Trainer call, in types that JSON takes as they are.

    `activities` divides the `seconds` that the call has taken by what they went into. `steady_activities` does so for
    the part of a fit that `steady_time` gives, and the advice quotes from it.
    """

    ranks: list[RankFigures]
    lost_hosts: list[LostHostFigures]
    loss: float | None
    has_had_loss: bool
    evaluated: dict[str, float | None]
    steps_per_second: float | None
    speedup: float | None
    done: float | None
    seconds: float
    seconds_left: float | None
    awaits_validation: bool
    activities: dict[str, float]
    steady_activities: dict[str, float]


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


def steady_time(call: Call, live: Live | None = None) -> Slice:
    """The part of a fit that shows what limits it: all but its start, its end and the time around a change of ranks.

    Of a running fit, only the time on the ranks that it has now counts.
    """
    if live is None or call.is_over:
        return merged(call.settled)
    return merged(call.settled[-1:] if _has_measured_ranks(call, live) else [])


def _has_measured_ranks(call: Call, live: Live) -> bool:
    """Whether the ranks of the last window are those that the call has now."""
    return set(_present(call, live)) == set(call.cohort)


def _present(call: Call, live: Live | None) -> Mapping[int, Member]:
    if live is not None and live.cohort is not None:
        return live.cohort
    return {member: call.members[member] for member in call.cohort if member not in call.gone}


def _of_ranks(call: Call, live: Live | None, whole: Slice, paced: Slice) -> list[RankFigures]:
    """Each rank's totals come from the `whole` call, and its speed and share from the part that is `paced`."""
    present = _present(call, live)
    members = {**call.members, **present}
    totals = whole.by_member()
    works = paced.by_member()
    all_steps = sum(work.full_steps for work in works.values())
    ranks = []
    for number in sorted(members, key=lambda number: (number not in present, members[number].rank)):
        member = members[number]
        total = totals.get(number, _IDLE)
        work = works.get(number, _IDLE)
        waited = total.averaging + total.waiting
        steps = live.steps.get(number) if live else None
        rank = RankFigures(
            rank=member.rank if number in present else None,
            host=member.host,
            device=member.device,
            device_name=member.name or None,
            peak_memory=member.peak or None,
            memory_capacity=member.capacity or None,
            steps=round(total.steps),
            batch_size=work.full_steps / work.steps if call.deal == "samples" and work.steps else None,
            share=work.full_steps / all_steps if all_steps and number in works else None,
            steps_per_second=work.speed or total.speed or None,
            wait_seconds=waited,
            waiting=waited / total.seconds if total.seconds else None,
            window_steps_taken=steps.taken if steps else None,
            window_steps_planned=steps.planned if steps else None,
        )
        ranks.append(rank)
    return ranks


def _expected_validations(call: Call) -> Expected | None:
    speeds = {member: work.speed for member, work in merged(call.lately).by_member().items()}
    shares_first = call.settings is not None and bool(call.settings.pacing.share_evaluation)
    return call.validations.expected(speeds, shares_first=shares_first)


def _awaits_validation(call: Call, expected: Expected | None) -> bool:
    """Whether the time left lacks the validations, since none has been timed and nothing else tells their length."""
    is_known = call.outlook.has_had(VALIDATION) or expected is not None
    return call.validates and not call.is_over and not is_known


def _seconds_left(call: Call, live: Live | None, expected: Expected | None) -> float | None:
    """None if the fit has no known end, or has not yet shown its pace on the ranks that it has."""
    if call.finished:
        return 0.0
    outlook = call.outlook
    now = live.seconds if live and not call.is_over else call.end
    estimates = [] if outlook.deadline is None else [outlook.deadline - now]
    rate = call.recent_rate() if live is None or _has_measured_ranks(call, live) else None
    shares_validation = call.settings is None or call.settings.pacing.share_evaluation is not False
    if rate and (needed := outlook.seconds_needed(rate, expected, shares_validation=shares_validation)) is not None:
        # The time since the last row counts only as far as work explains it. So a stall does not bring the end nearer.
        stepped = sum(steps.taken for steps in live.steps.values()) if live else 0
        paused = outlook.usual_seconds(call.between) if call.last.get("ends") else 0.0
        if expected and call.between == VALIDATION and not outlook.has_had(VALIDATION):
            paused = expected.first
        estimates.append(needed - min(now - call.end, stepped / rate + paused))
    elif outlook.done:
        return None  # The fit may well end before its deadline.
    return max(0.0, min(estimates)) if estimates else None


def figures(call: Call, live: Live | None = None) -> Figures:
    """The figures of a whole call. If it is running and `live`, speeds and shares come from its last windows."""
    whole = merged(call.slices)
    if live is None or call.is_over:
        seconds = call.end
        paced = whole
        rate = throughput(whole)
    else:
        seconds = live.seconds
        paced = merged(call.lately)
        # A cohort's first window has a new rank's warm-up or the wait for a lost one, so it says nothing of the pace.
        is_measured = paced.timed_steps and _has_measured_ranks(call, live)
        rate = throughput(paced) if is_measured else Throughput(None, None)
    ranks = _of_ranks(call, live, whole, paced)
    hosts_at_work = {rank["host"] for rank in ranks if rank["rank"] is not None}
    lost_hosts = [host for host in call.lost_hosts.values() if host.name not in hosts_at_work]
    expected = _expected_validations(call)
    return Figures(
        ranks=ranks,
        lost_hosts=[LostHostFigures(name=host.name, time=host.time, cause=host.cause) for host in lost_hosts],
        loss=call.loss,
        has_had_loss=call.has_had_loss,
        evaluated=dict(call.evaluated),
        steps_per_second=rate.steps_per_second,
        speedup=rate.speedup,
        done=call.outlook.done or None,
        seconds=seconds,
        seconds_left=_seconds_left(call, live, expected),
        awaits_validation=_awaits_validation(call, expected),
        activities=whole.account(),
        steady_activities=steady_time(call, live).costs(),
    )
