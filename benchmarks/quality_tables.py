"""Turns the quality benchmark's runs into a table and a plot."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any

Results = dict[tuple[str, str, str, str], list[dict[str, float]]]


def time_to(target: float, rows: list[dict[str, Any]]) -> float:
    """Interpolated in log time between the two budgets around the target; infinite if none reaches it."""
    points = sorted((row["seconds"], row["loss"]) for row in rows)
    if points[0][1] <= target:
        return points[0][0]
    for (before, above), (after, below) in pairwise(points):
        if below <= target:
            return before * (after / before) ** ((above - target) / (above - below))
    return math.inf


def _chosen(rows: list[dict[str, Any]], system: str, rate: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A system's run at the full budget, and all its runs with that learning rate."""
    own = [row for row in rows if row["system"] == system and (rate == "swept" or row["factor"] == 1)]
    full = min((row for row in own if row["budget"] == 1), key=lambda row: row["loss"])
    return full, [row for row in own if row["factor"] == full["factor"]]


def summarise(out: Path) -> Results:
    """For each workload, cohort, choice of learning rate and system: one result per seed.

    A system is compared with the DDP run of its own job. DDP and the fast rank alone are listed from a cohort's first.
    """
    done = [json.loads(path.read_text()) for path in sorted(out.glob("*.json"))]
    jobs = [((each["job"]["workload"], each["job"]["seed"]), each["job"], each["rows"]) for each in done]
    alone = {key: rows for key, job, rows in jobs if job["cohort"] == "alone"}
    results: dict[tuple[str, str, str, str], dict[int, dict[str, float]]] = defaultdict(dict)
    for key, job, rows in jobs:
        if job["cohort"] == "alone":
            continue
        rows = alone.get(key, []) + rows
        for rate in ("unchanged", "swept") if len(job["factors"]) > 1 else ("unchanged",):
            chosen = {system: _chosen(rows, system, rate) for system in dict.fromkeys(row["system"] for row in rows)}
            ddp = chosen["ddp"][0]
            times = {system: time_to(ddp["loss"], curve) for system, (_, curve) in chosen.items()}
            solo = times["solo"] if math.isfinite(times.get("solo", math.inf)) else math.nan
            for system, (full, _) in chosen.items():
                ratios = {"time": times[system] / ddp["seconds"], "of_solo": times[system] / solo}
                results[job["workload"], job["cohort"], rate, system].setdefault(job["seed"], ratios | full)
    cohorts = list(dict.fromkeys(names[:3] for names in results))
    return {names: list(results[names].values()) for names in sorted(results, key=lambda n: cohorts.index(n[:3]))}


def _spread(values: list[float], digits: int) -> str:
    if all(math.isnan(value) for value in values):
        return ""
    reached = [value for value in values if math.isfinite(value)]
    if not reached:
        return "not reached"
    text = f"{mean(reached):.{digits}f}" + f" ({min(reached):.{digits}f} to {max(reached):.{digits}f})" * (
        len(reached) > 1
    )
    return text + f", {len(reached)} of {len(values)} seeds" * (len(reached) < len(values))


def table(results: Results) -> str:
    columns = (
        "workload | cohort | rate | system | time, of DDP's | time, of solo's | loss at equal samples | throughput"
    )
    lines = [f"| {columns} |", "|---" * 8 + "|"]
    for names, seeds in results.items():
        share = "" if names[3] == "solo" or "midway" in names[1] else f"{mean(seed['share'] for seed in seeds):.0%}"
        time, of_solo, loss = (
            _spread([seed[key] for seed in seeds], digits) for key, digits in (("time", 2), ("of_solo", 2), ("loss", 3))
        )
        figures = ("1" if names[3] == "ddp" else time, "1" if names[3] == "solo" else of_solo, loss, share)
        lines.append(f"| {' | '.join((*names, *figures))} |")
    return "\n".join(lines)


def plot(out: Path, path: Path) -> None:
    from matplotlib import pyplot

    results = summarise(out)
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 3.4), sharex=True, layout="constrained")
    for axis, workload in zip(axes, ("convnet", "gpt"), strict=True):
        systems = {names[3]: seeds for names, seeds in results.items() if names[:3] == (workload, "2.5:1", "unchanged")}
        for place, seeds in enumerate(systems.values()):
            times = [seed["time"] for seed in seeds if math.isfinite(seed["time"])]
            ours = list(systems)[place].startswith(("cpu", "nccl"))
            axis.barh(place, mean(times) if times else 0, color="#2f6fb5" if ours else "#aab3bf")
            axis.plot(times, [place] * len(times), "k.")
            if len(times) < len(seeds):
                axis.text(
                    max(times, default=0) + 0.05,
                    place,
                    f"{len(seeds) - len(times)} of {len(seeds)} seeds not reached",
                    va="center",
                    fontsize=8,
                )
        axis.set(title=workload, xlabel="time to DDP's final loss, as a share of DDP's")
        axis.set_yticks(range(len(systems)), list(systems))
        axis.invert_yaxis()
    figure.savefig(path, dpi=110)
