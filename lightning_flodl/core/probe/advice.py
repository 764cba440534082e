"""Which ranks pay, and in which mode and `wire_dtype`. docs/performance.md has the runs that the rules lean on."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ..options import Settings
from . import costs, dealing
from .findings import Findings, Link, Rank
from .forecast import Forecast, forecast

# Of the fastest rank's speed. About half of what a rank adds in steps shows in the time to a loss, and one that is ten
# times slower saves next to nothing.
LEAST_GAIN = 0.15
# What a step is worth if its average comes late, as in `cpu_async`.
LATE = 0.9
# Windows that a link makes longer than this many fast steps are worth less, and half once they are longer by HALVING.
LONG_WINDOW, HALVING = 100, 1000
# A plainer setting is preferred while it is worth this much of the best.
NEARLY = 0.97
# `cpu_async` keeps two more models on the device, and the allocator needs some room.
ASYNC_MODELS = 2.5
MODE, WIRE_DTYPE = "mode", "averaging.wire_dtype"


@dataclass(frozen=True)
class Plan:
    """Its `worth` is its throughput, less what late or rare averages are taken to cost."""

    ranks: tuple[Rank, ...]
    settings: Settings
    forecast: Forecast
    worth: float


@dataclass(frozen=True)
class LeftOut:
    """These ranks would add `gain` to the throughput, in units of the fastest rank's. Their `link` may be to blame."""

    ranks: tuple[Rank, ...]
    gain: float
    link: bool


@dataclass(frozen=True)
class Advice:
    """`given` has every rank that ran, and the script's settings. `alone` and `ddp` are throughputs."""

    given: Plan
    advised: Plan
    left_out: tuple[LeftOut, ...]
    alone: float
    ddp: float


def _plan(findings: Findings, ranks: Sequence[Rank], links: Sequence[Link], settings: Settings) -> Plan:
    if ratios := settings.pacing.ratios:
        settings = replace(settings, pacing=replace(settings.pacing, ratios=[ratios[each.rank] for each in ranks]))
    ends = costs.of(findings, links, settings.averaging.wire_dtype)
    work = dealing.of_ranks(findings.work, [findings.ranks.index(each) for each in ranks])
    expected = forecast(settings, work, [each.step_seconds for each in ranks], ends)
    worth = expected.throughput * (LATE if settings.asynchronous and len(ranks) > 1 else 1.0)
    if links:
        worth /= 1 + max(0.0, expected.window - LONG_WINDOW) / HALVING
    return Plan(tuple(ranks), settings, expected, worth)


def _choices(findings: Findings, ranks: Sequence[Rank], fixed: Collection[str]) -> Iterator[Settings]:
    """The script's own first, and then from the plainest on. A sync mode is kept: the script may depend on it."""
    given = findings.settings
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
    plans = [_plan(findings, ranks, links, settings) for settings in dict.fromkeys(_choices(findings, ranks, fixed))]
    return next(each for each in plans if each.worth >= NEARLY * max(other.worth for other in plans))


def _doubtful(findings: Findings, ranks: tuple[Rank, ...]) -> list[tuple[Rank, ...]]:
    """The slowest rank, the host with the worst link, and all hosts but the one that does most."""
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
    """It is granted a gradient that crosses the links wholly behind the step."""
    ranks, links = findings.able, costs.links_of(findings, findings.able)
    crossing = costs.crossing(links, findings.model_bytes) + costs.round_trip(links)
    return len(ranks) / max(crossing, *(each.step_seconds for each in ranks))


def advise(findings: Findings, fixed: Collection[str] = ()) -> Advice:
    """`fixed` has the keys of `--set`, which stay as they are."""
    alone = 1 / min(each.step_seconds for each in findings.able)
    advised, left_out = _best(findings, findings.able, fixed), []
    while not findings.work.needs_all_ranks and (groups := _doubtful(findings, advised.ranks)):
        without = {g: _best(findings, [each for each in advised.ranks if each not in g], fixed) for g in groups}
        group = max(without, key=lambda each: without[each].worth)
        if advised.worth - without[group].worth >= LEAST_GAIN * alone:
            break
        gain = (advised.forecast.throughput - without[group].forecast.throughput) / alone
        fast_enough = sum(1 / each.step_seconds for each in group) >= LEAST_GAIN * alone
        cut = costs.links_of(findings, advised.ranks) != costs.links_of(findings, without[group].ranks)
        held_up = findings.settings.sync or (findings.work.has_finite_streams and _is_slowest(group, advised.ranks))
        left_out.append(LeftOut(group, gain, link=fast_enough and cut and not held_up))
        advised = without[group]
    given = _plan(findings, findings.able, costs.probed_links(findings), findings.settings)
    return Advice(given, advised, tuple(left_out), alone, _ddp(findings))
