"""Builds a probe's answer: the object that `--json` prints, and the text that is made from it."""

import math
from dataclasses import asdict

from ..core.probe import costs
from ..core.probe.advice import NEARLY, Advice, LeftOut, Plan
from ..core.probe.findings import Findings, Rank
from ..core.probe.trial import WARM_UP
from ..core.values import JsonObject
from ..views.record import as_text as as_table
from ..views.text import duration, memory, percent, speed
from . import probe_dealing
from .probe_command import Commands

VERSION = 1
# With fewer steps of the fastest rank, a run reaches its loss hardly sooner for having more ranks.
SHORT_RUN = 1000
Report = JsonObject


def _plan(plan: Plan, advice: Advice) -> Report:
    expected = plan.forecast
    return {
        "ranks": [rank.rank for rank in plan.ranks],
        "mode": plan.settings.mode,
        "deal": plan.deal,
        "slices": list(plan.slices),
        "wire_dtype": plan.settings.averaging.wire_dtype,
        "throughput": expected.throughput,
        "of_fastest_alone": expected.throughput / advice.alone,
        "of_ddp": expected.throughput / advice.ddp,
        "shares": list(expected.shares),
        "seconds": expected.seconds if math.isfinite(expected.seconds) else None,
    }


def _reason(left: LeftOut, findings: Findings) -> str:
    if left.link:
        added = f"adds {left.gain:.0%} to the throughput at best" if left.gain > 0 else "lowers the throughput"
        return f"its link is too slow for this model: it {added}, and makes the averages late or rare"
    if left.deal == "equal":
        why = f"in {findings.settings.mode}" if findings.settings.sync else "since all ranks take equal steps"
        return f"the others must keep its pace, {why}"
    if findings.work.has_finite_streams:
        return "the others must keep its pace, since the data are not dealt"
    if left.gain < 0.005:
        return "the others do as much without it"
    return f"it adds only {left.gain:.0%} of what the fastest rank does alone, which hardly shows in the time to a loss"


def _fast_steps(plan: Plan) -> float:
    return plan.forecast.seconds * plan.forecast.throughput * max(plan.forecast.shares)


def _is_short(plan: Plan) -> bool:
    return len(plan.ranks) > 1 and _fast_steps(plan) < SHORT_RUN


def _data_notes(findings: Findings) -> list[str]:
    work = findings.work
    notes = []
    if work.has_finite_streams:
        notes.append("Each rank reads a stream of its own, so a fast one idles. With `Shards` they are dealt by speed.")
    if work.even:
        notes.append("The probe saw no stream's end, and takes them to be equally long.")
    if work.streams_may_end:
        notes.append(
            "Each rank reads a stream of its own, which is taken to last until the Trainer's limit. If they end "
            "before that, expect DDP's throughput, or use `Shards`."
        )
    if work.needs_all_ranks and findings.able != findings.ranks:
        notes.append("The streams do not ask for the world size, so the data of a rank that is left out go unread.")
    if work.sources and work.sources < len(findings.ranks):
        notes.append(f"`Shards` has {work.sources} source(s), so no more ranks than that can step at once.")
    return notes


def _notes(findings: Findings, advice: Advice) -> list[str]:
    plan = advice.advised
    notes = probe_dealing.notes(findings, advice)
    if _is_short(plan):
        steps = _fast_steps(plan)
        notes.append(
            f"This fit is short: the fastest rank takes about {steps:,.0f} steps. Below {SHORT_RUN:,}, more ranks get "
            "through the data sooner, but reach a given loss hardly sooner."
        )
    if len(plan.ranks) < len(findings.ranks) and findings.work.ticks < math.inf:
        notes.append(
            "max_steps counts a step of every rank as one, so with fewer ranks it takes more for as many samples."
        )
    if few := [str(rank.rank) for rank in findings.able if rank.timed < WARM_UP]:
        notes.append(f"Rank {', '.join(few)} was timed on fewer than {WARM_UP} steps, which may hold its warm-up.")
    may_deal_batches = findings.settings.pacing.deal == "auto" and not (findings.collectives or findings.sign)
    if findings.settings.sync and len(findings.able) > 1 and may_deal_batches:
        notes.append(
            f"No step needed {findings.settings.mode}. Probe with --set mode=cpu_cadence to let fast ranks do more."
        )
    if len(plan.ranks) == 1 and plan.forecast.throughput < NEARLY * advice.alone:
        notes.append(f"On its own, that rank is faster without this strategy than in {plan.settings.mode}.")
    if len(findings.ranks) > 1:
        notes += _data_notes(findings)
    return notes


def of(findings: Findings, advice: Advice, commands: Commands) -> Report:
    shares = dict(zip(advice.given.ranks, advice.given.forecast.shares, strict=True))
    left: list[tuple[tuple[Rank, ...], str]] = [((rank,), rank.failure) for rank in findings.ranks if rank.failure]
    kept = {rank.rank for rank in advice.advised.ranks} | {rank.rank for each in advice.left_out for rank in each.ranks}
    left += [((rank,), probe_dealing.why_too_small(findings)) for rank in advice.too_small if rank.rank not in kept]
    left += [(each.ranks, _reason(each, findings)) for each in advice.left_out]
    return {
        "version": VERSION,
        "ranks": [asdict(rank) | {"share": shares.get(rank, 0.0)} for rank in findings.ranks],
        "links": [
            asdict(link) | {"model_seconds": costs.crossing([link], findings.model_bytes)} for link in findings.links
        ],
        "model_bytes": findings.model_bytes,
        "step_samples": findings.step_samples,
        "fastest_alone": advice.alone,
        "ddp": advice.ddp,
        "given": _plan(advice.given, advice),
        "advised": _plan(advice.advised, advice),
        "sliced": advice.sliced and _plan(advice.sliced, advice),
        "sign": findings.sign,
        "obstacle": findings.obstacle,
        "loss": asdict(findings.loss),
        "leave_out": [
            {
                "ranks": [rank.rank for rank in ranks],
                "hosts": list(dict.fromkeys(rank.host for rank in ranks)),
                "reason": why,
            }
            for ranks, why in left
        ],
        "needs_all_ranks": findings.work.needs_all_ranks,
        "short": _is_short(advice.advised),
        "notes": _notes(findings, advice),
        "command": commands.launch,
        "command_host": commands.host,
        "joins": commands.joins,
        "cluster_changes": commands.changes,
    }


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _ranks(report: Report) -> str:
    rows = [("rank", "host", "step", "share", "micro_batch", "memory", "device")]
    for rank in report["ranks"]:
        used = memory(rank["peak_bytes"], rank["capacity_bytes"])
        step = f"{_figure(1000 * rank['step_seconds'])} ms"
        figures = (
            ("-",) * 4 if rank["failure"] else (step, percent(rank["share"]), str(rank["micro_batch"] or "none"), used)
        )
        rows.append((str(rank["rank"]), rank["host"], *figures, f"{rank['name']} ({rank['device']})"))
    return as_table(rows)


def _links(report: Report) -> str:
    rows = [("link", "up", "down", "round trip", f"one model of {_figure(report['model_bytes'] / 2**20)} MiB")]
    for link in report["links"]:
        up, down = (f"{_figure(link[way] * 8 / 1e6)} Mbit/s" for way in ("up", "down"))
        rows.append(
            (link["host"], up, down, f"{_figure(1000 * link['round_trip'])} ms", duration(link["model_seconds"]))
        )
    return as_table(rows) if report["links"] else ""


def _listed(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _throughputs(report: Report) -> str:
    """The table of speeds to expect. Its times are all for the steps that the fit has with every rank."""
    alone = report["fastest_alone"]
    ddp = report["ddp"]
    samples = report["step_samples"]
    given = report["given"]
    runs = {"the fastest rank alone": alone, "DDP": ddp}
    plans = [("", given)]
    if report["sliced"] not in (None, given, report["advised"]):
        plans.append(("", report["sliced"]))
    if report["advised"] != given:
        plans.append(("advised: ", report["advised"]))
    for label, plan in plans:
        deal = f", {plan['deal']}" * (plan["deal"] != "batches" and len(plan["ranks"]) > 1)
        wire = f", {plan['wire_dtype']}" * bool(report["links"] and len(plan["ranks"]) > 1)
        who = "all ranks" if len(plan["ranks"]) == len(report["ranks"]) else _listed(plan["ranks"])
        runs[f"{label}{who}, {plan['mode']}{deal}{wire}"] = plan["throughput"]
    rows = [("to expect", "steps/s", "samples/s", "of the fastest alone", "of DDP", "fit, less validation")]
    for name, rate in runs.items():
        whole = duration(given["seconds"] * given["throughput"] / rate) if given["seconds"] else "-"
        ratios = (f"{rate / alone:.2f}x", f"{rate / ddp:.2f}x")
        rows.append((name, speed(rate), speed(samples and rate * samples), *ratios, whole))
    return as_table(rows)


def _verdict(report: Report) -> str:
    lines = [
        f"Leave out {_listed(each['ranks'])} on {', '.join(each['hosts'])}: {each['reason']}."
        for each in report["leave_out"]
    ]
    pays = "Every rank pays in throughput." if report["short"] else "Every rank pays."
    if report["needs_all_ranks"]:
        pays = (
            f"Together the ranks have {report['advised']['of_fastest_alone']:.2f} times the fastest one's speed. None "
            "can be left out: the streams do not ask for the world size, so its data would go unread."
        )
    whole = pays if len(report["ranks"]) > 1 else "There is one rank, so nothing to compare it with."
    return "\n".join([*(lines or [whole]), *report["notes"]])


def _commands(report: Report) -> str:
    lines = [f"In the cluster file, for {host}: {change}" for host, change in report["cluster_changes"].items()]
    lines += [f"To train, run{f' on {host}' if (host := report['command_host']) else ''}:", f"  {report['command']}"]
    for host, command in report["joins"].items():
        lines += [f"and on {host}{'' if '--secret-file' in command else ', with the secret'}:", f"  {command}"]
    return "\n".join(lines)


def as_text(report: Report) -> str:
    return "\n" + "\n\n".join(
        filter(None, (part(report) for part in (_ranks, _links, _throughputs, _verdict, _commands)))
    )
