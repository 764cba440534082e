"""Works out which ranks are worth using, and with which mode, deal and `wire_dtype`.

docs/performance.md has the runs behind the rules.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ..options import Settings
from . import costs, dealing, slices
from .findings import Findings, Link, Rank
from .forecast import Forecast, forecast

# Of the fastest rank's speed. Averaging may cost 5%, and the time to a loss varies by as much between seeds.
LEAST_GAIN = 0.15
# What a step is worth if its average comes late, as in `cpu_async`.
LATE = 0.9
# Windows that a link makes longer than this many fast steps are worth less, and half once they are longer by HALVING.
LONG_WINDOW = 100
HALVING = 1000
# A plainer setting is preferred while it is worth this much of the best.
NEARLY = 0.97
# `cpu_async` keeps two more models on the device, and the allocator needs some room.
ASYNC_MODELS = 2.5
# What a step in slices is worth, unless the script has chosen them: they change the batch that a step sees.
SLICED = 0.95
MODE = "mode"
WIRE_DTYPE = "averaging.wire_dtype"
DEAL = "pacing.deal"


@dataclass(frozen=True)
class Plan:
    """Describes one way to run the fit: a choice of ranks and settings, with its forecast.

    Its `worth` is its throughput, less what late or rare averages are taken to cost. `deal` is the way of dealing that
    the settings come to. Under `"samples"`, `slices` has the number of samples in each rank's batch.
    """

    ranks: tuple[Rank, ...]
    settings: Settings
    forecast: Forecast
    worth: float
    deal: str
    slices: tuple[int, ...]


@dataclass(frozen=True)
class LeftOut:
    """Names ranks that the advice leaves out, since they add too little.

    They would add `gain` to the throughput, in units of the fastest rank's, under `deal`, which is the best one with
    them. With `link`, their network link is to blame.
    """

    ranks: tuple[Rank, ...]
    gain: float
    link: bool
    deal: str


@dataclass(frozen=True)
class Advice:
    """Holds the result of a probe: the `advised` way to run the fit, and others to compare it with.

    `given` has every rank that ran, and the script's settings. `sliced` is `given` with `deal="samples"`, if that was
    measured. `alone` and `ddp` are the throughputs of the fastest rank alone and of DDP. The ranks that are `too_small`
    hold no whole batch, and the loss was not seen to allow pieces.
    """

    given: Plan
    advised: Plan
    left_out: tuple[LeftOut, ...]
    alone: float
    ddp: float
    sliced: Plan | None
    too_small: tuple[Rank, ...]


def _plan(findings: Findings, ranks: Sequence[Rank], links: Sequence[Link], settings: Settings) -> Plan:
    if ratios := settings.pacing.ratios:
        settings = replace(settings, pacing=replace(settings.pacing, ratios=[ratios[each.rank] for each in ranks]))
    ends = costs.of(findings, links, settings.averaging.wire_dtype)
    work = dealing.of_ranks(findings.work, [findings.ranks.index(each) for each in ranks])
    deal = findings.deal_under(settings)
    seconds = [each.step_seconds for each in ranks]
    sizes: list[int] = []
    if deal == "samples":
        sizes = slices.cut(ranks, findings.batch_size, settings.pacing.ratios)
        seconds = [slices.seconds_at(*each, findings.batch_size) for each in zip(ranks, sizes, strict=True)]
    expected = forecast(_with_deal(settings, deal), work, seconds, ends)
    if sizes:
        expected = replace(expected, shares=tuple(size / sum(sizes) for size in sizes))
    worth = expected.throughput * (LATE if settings.asynchronous and len(ranks) > 1 else 1.0)
    if links:
        worth /= 1 + max(0.0, expected.window - LONG_WINDOW) / HALVING
    if sizes and not findings.settings.slices:
        worth *= SLICED
    return Plan(tuple(ranks), settings, expected, worth, deal, tuple(sizes))


def _with_deal(settings: Settings, deal: str) -> Settings:
    """Equal steps have no use for `ratios`."""
    ratios = None if deal == "equal" else settings.pacing.ratios
    return replace(settings, pacing=replace(settings.pacing, deal=deal, ratios=ratios))


def _can_slice(findings: Findings, ranks: Sequence[Rank]) -> bool:
    """Whether there is anything to share out, and the step was timed at other sizes."""
    return len(ranks) > 1 and not findings.obstacle and all(each.seconds_by_size for each in ranks)


def _deals(findings: Findings, ranks: Sequence[Rank], fixed: Collection[str]) -> list[Settings]:
    """The script's settings with each deal that may be advised. Slices are only a way out of equal steps."""
    given = findings.settings
    if DEAL in fixed:
        return [given]
    if given.slices and (findings.obstacle or (findings.loss.is_no_mean and len(ranks) > 1)):
        return [_with_deal(given, "equal")]
    if findings.deal == "equal" and findings.loss.is_mean and _can_slice(findings, ranks):
        return [given, _with_deal(given, "samples")]
    return [given]


def _choices(findings: Findings, given: Settings, ranks: Sequence[Rank], fixed: Collection[str]) -> Iterator[Settings]:
    """Yield the settings to try: the `given` ones first, and then from the plainest on.

    A sync mode stays a sync mode, since the script may depend on that.
    """
    yield given
    needed = ASYNC_MODELS * findings.model_bytes
    has_room = given.asynchronous or all(each.capacity_bytes - each.peak_bytes > needed for each in ranks)
    modes = ["cpu_sync"] if given.sync else ["cpu_cadence", *["cpu_async"] * has_room]
    wires = [] if WIRE_DTYPE in fixed or not costs.links_of(findings, ranks) else ["int8", "int4"]
    for mode in [given.mode] if MODE in fixed else modes:
        for wire_dtype in (given.averaging.wire_dtype, *wires):
            with suppress(ValueError):  # Another of the script's options rules it out.
                yield replace(given, mode=mode, averaging=replace(given.averaging, wire_dtype=wire_dtype))


def _best(findings: Findings, ranks: Sequence[Rank], fixed: Collection[str]) -> Plan:
    links = costs.links_of(findings, ranks)
    choices = (each for given in _deals(findings, ranks, fixed) for each in _choices(findings, given, ranks, fixed))
    plans = [_plan(findings, ranks, links, settings) for settings in dict.fromkeys(choices)]
    return next(each for each in plans if each.worth >= NEARLY * max(other.worth for other in plans))


def _doubtful(findings: Findings, ranks: tuple[Rank, ...]) -> list[tuple[Rank, ...]]:
    """List the groups that may not pay: the slowest rank, the host with the worst link, all hosts but the strongest."""
    hosts = {rank.host: tuple(each for each in ranks if each.host == rank.host) for rank in ranks}
    strongest = max(hosts, key=lambda host: sum(1 / each.step_seconds for each in hosts[host]))
    links = sorted(costs.links_of(findings, ranks), key=lambda link: min(link.up, link.down))
    groups = [(max(ranks[::-1], key=lambda each: each.step_seconds),), *(hosts[link.host] for link in links[:1])]
    groups.append(tuple(each for each in ranks if each.host != strongest))
    return [group for group in dict.fromkeys(groups) if 0 < len(group) < len(ranks)]


def _is_slowest(group: Sequence[Rank], ranks: Sequence[Rank]) -> bool:
    """Whether the group has a rank that is clearly slower than all others."""
    others = max(each.step_seconds for each in ranks if each not in group)
    return NEARLY * max(each.step_seconds for each in group) > others


def _ddp(findings: Findings) -> float:
    """Estimate DDP's throughput, granting that its gradients cross the links while the step is being computed."""
    ranks = findings.able
    links = costs.links_of(findings, findings.able)
    crossing = costs.crossing(links, findings.model_bytes) + costs.round_trip(links)
    return len(ranks) / max(crossing, *(each.step_seconds for each in ranks))


def _with_pieces(findings: Findings, plan: Plan) -> Plan:
    """Gives each rank the `micro_batch` to advise. A slice may be larger than what its device was seen to hold."""
    ranks = []
    for rank, size in zip(plan.ranks, plan.slices or [0] * len(plan.ranks), strict=True):
        if not findings.loss.is_mean:
            ranks.append(replace(rank, micro_batch=None) if rank.needs_pieces else rank)
        else:
            is_too_large = 0 < rank.largest_batch < size and not rank.micro_batch
            ranks.append(replace(rank, micro_batch=rank.largest_batch) if is_too_large else rank)
    return replace(plan, ranks=tuple(ranks))


def advise(findings: Findings, fixed: Collection[str] = ()) -> Advice:
    """Choose the ranks and the settings for the fit. `fixed` has the keys of `--set`, which stay as they are."""
    alone = 1 / min(each.step_seconds for each in findings.able)
    too_small = tuple(each for each in findings.able if each.needs_pieces and not findings.loss.is_mean)
    usable = [each for each in findings.able if each not in too_small or findings.work.needs_all_ranks]
    advised = _best(findings, usable or findings.able, fixed)
    left_out = []
    while not findings.work.needs_all_ranks and (groups := _doubtful(findings, advised.ranks)):
        without = {g: _best(findings, [each for each in advised.ranks if each not in g], fixed) for g in groups}
        group = max(without, key=lambda each: without[each].worth)
        if advised.worth - without[group].worth >= LEAST_GAIN * alone:
            break
        gain = (advised.forecast.throughput - without[group].forecast.throughput) / alone
        fast_enough = sum(1 / each.step_seconds for each in group) >= LEAST_GAIN * alone
        cut = costs.links_of(findings, advised.ranks) != costs.links_of(findings, without[group].ranks)
        has_one_pace = findings.work.has_finite_streams or advised.deal == "equal"
        in_lockstep = findings.settings.sync and not advised.slices
        held_up = in_lockstep or (has_one_pace and _is_slowest(group, advised.ranks))
        left_out.append(LeftOut(group, gain, link=fast_enough and cut and not held_up, deal=advised.deal))
        advised = without[group]
    links = costs.probed_links(findings)
    given = _plan(findings, findings.able, links, findings.settings)
    sliced = None
    if _can_slice(findings, findings.able) and not findings.loss.is_no_mean:
        sliced = _plan(findings, findings.able, links, _with_deal(findings.settings, "samples"))
    return Advice(given, _with_pieces(findings, advised), tuple(left_out), alone, _ddp(findings), sliced, too_small)
