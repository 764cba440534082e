"""Time to DDP's final validation loss, for us, the peers and the fast rank alone.

Results collect in --out, one file per job, and a job that has its file is not run again.
"""

from __future__ import annotations

import argparse
import json
import math
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any

from lightning_flodl.core.options import MODES
from tests.support.network import Network

from .harness import on_ranks

# Each rank's slowdown in the first and in the second half of the run.
COHORTS = {
    "2.5:1": [(1, 1), (2.5, 2.5)],
    "equal": [(1, 1), (1, 1)],
    "1:1:0.4:0.4": [(1, 1), (1, 1), (2.5, 2.5), (2.5, 2.5)],
    "slows 4x midway": [(1, 1), (1, 4)],
    "100 Mbit/s, 20 ms": [(1, 1), (2.5, 2.5)],
    "alone": [(1, 1)],
}
LINK = "100 Mbit/s, 20 ms"
PEERS = ["ddp", "post_local_sgd", "torchft"]
SWEEP = [0.5, 1, 2]


def plan(options: argparse.Namespace) -> list[dict[str, Any]]:
    both = ("convnet", "gpt")
    studies = [
        *((workload, "2.5:1", [*PEERS, *MODES, "cpu_cadence+mean"], [1]) for workload in both),
        *((workload, "2.5:1", [*PEERS[:2], "cpu_cadence"], SWEEP) for workload in both),  # torchft's loss is the same.
        *((workload, "alone", ["solo"], factors) for workload in both for factors in (SWEEP, [1])),
        *((workload, cohort, ["ddp", "cpu_cadence"], [1]) for workload in both for cohort in list(COHORTS)[1:-1]),
        ("perceptron", "2.5:1", ["ddp", "cpu_cadence", "cpu_cadence+mean"], [1]),
        ("large_gpt", "2.5:1", ["ddp", "cpu_cadence"], [1]),
        *((workload, "alone", ["solo"], [1]) for workload in ("perceptron", "large_gpt")),
    ]
    common = {"device": options.device, "batches": options.batches, "sleep": options.sleep}
    return [
        {"workload": workload, "cohort": cohort, "systems": systems, "factors": factors, "seed": seed, **common}
        for workload, cohort, systems, factors in studies
        for seed in range(1 if workload == "large_gpt" else options.seeds)
        if workload in options.workloads and cohort in options.cohorts
    ]


def run_all(jobs: list[dict[str, Any]], out: Path, processes: int) -> None:
    slots, turn = threading.Semaphore(max(processes, 4)), threading.Lock()

    def run(job: dict[str, Any]) -> None:
        cohort = job["cohort"]
        path = out / f"{job['workload']}-{list(COHORTS).index(cohort)}-{len(job['factors'])}-{job['seed']}.json"
        if path.exists():
            return
        ranks = len(COHORTS[cohort])
        with turn:
            for _ in range(ranks):
                slots.acquire()
        try:
            with closing(Network(2, delay_ms=20)) if cohort == LINK else nullcontext() as network:
                if network is not None:
                    network.limit(100)
                rows = on_ranks(
                    "benchmarks.quality_runs:run", ranks, job | {"slowdowns": COHORTS[cohort]}, network=network
                )
            path.write_text(json.dumps({"job": job, "rows": rows}))
        finally:
            slots.release(ranks)

    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(run, jobs))


def time_to(target: float, rows: list[dict[str, Any]]) -> float:
    """Interpolated in log time between the two budgets around the target; infinite if none reaches it."""
    points = sorted((row["seconds"], row["loss"]) for row in rows)
    if points[0][1] <= target:
        return points[0][0]
    for (before, above), (after, below) in pairwise(points):
        if below <= target:
            return before * (after / before) ** ((above - target) / (above - below))
    return math.inf


def _chosen(rows: list[dict[str, Any]], system: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    own = [row for row in rows if row["system"] == system]
    full = min((row for row in own if row["budget"] == 1), key=lambda row: row["loss"])
    return full, [row for row in own if row["factor"] == full["factor"]]


def summarise(out: Path) -> dict[tuple[str, str, str, str], list[dict[str, float]]]:
    """For each workload, cohort, choice of learning rate and system: one result per seed."""
    done = [json.loads(path.read_text()) for path in sorted(out.glob("*.json"))]

    def key(job: dict[str, Any]) -> tuple[Any, ...]:
        return job["workload"], job["seed"], len(job["factors"])

    alone = {key(each["job"]): each["rows"] for each in done if each["job"]["cohort"] == "alone"}
    results = defaultdict(list)
    for job, rows in ((each["job"], each["rows"]) for each in done if each["job"]["cohort"] != "alone"):
        ddp, rows = _chosen(rows, "ddp")[0], rows + alone.get(key(job), [])
        for system in dict.fromkeys(row["system"] for row in rows):
            full, curve = _chosen(rows, system)
            rate = "swept" if len(job["factors"]) > 1 else "unchanged"
            ratio = time_to(ddp["loss"], curve) / ddp["seconds"]
            results[job["workload"], job["cohort"], rate, system].append({"time": ratio, **full})
    return results


def _spread(values: list[float], digits: int) -> str:
    reached = [value for value in values if math.isfinite(value)]
    if not reached:
        return "not reached"
    text = f"{mean(reached):.{digits}f}" + f" ({min(reached):.{digits}f} to {max(reached):.{digits}f})" * (
        len(reached) > 1
    )
    return text + f", {len(reached)} of {len(values)} seeds" * (len(reached) < len(values))


def table(results: dict[tuple[str, str, str, str], list[dict[str, float]]]) -> str:
    lines = [
        "| workload | cohort | rate | system | time to DDP's loss | loss at equal samples | throughput |",
        "|---" * 7 + "|",
    ]
    for names, seeds in results.items():
        share = "" if names[3] == "solo" or "midway" in names[1] else f"{mean(seed['share'] for seed in seeds):.0%}"
        figures = (_spread([seed["time"] for seed in seeds], 2), _spread([seed["loss"] for seed in seeds], 3), share)
        lines.append(f"| {' | '.join((*names, *figures))} |")
    return "\n".join(lines)


def plot(out: Path, path: Path) -> None:
    from matplotlib import pyplot

    results = summarise(out)
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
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
    axes[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--batches", type=int, default=800, help="the full budget, over all ranks")
    parser.add_argument("--sleep", type=float, default=0.01, help="seconds added to each step of a fast rank")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=4, help="how many ranks may run at once")
    parser.add_argument("--workloads", nargs="*", default=["convnet", "gpt", "perceptron"], help="also: large_gpt")
    parser.add_argument("--cohorts", nargs="*", default=list(COHORTS), choices=COHORTS)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/quality"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    run_all(plan(options), options.out, options.processes)
    print(table(summarise(options.out)))
    if options.plot:
        plot(options.out, options.plot)


if __name__ == "__main__":
    main()
