"""Time to DDP's final validation loss, for us, the peers and the fast rank alone.

Results collect in --out, one file per job, and a job that has its file is not run again.
"""

from __future__ import annotations

import argparse
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from rig.network import Network

from .harness import on_ranks
from .quality_tables import plot, summarise, table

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
TUNED_ON = ("convnet", "gpt")
SMALL = (*TUNED_ON, "perceptron")


def studies(workload: str, sweep: list[float]) -> list[tuple[str, list[str], list[float]]]:
    """Each is one job per seed: a cohort, its systems and the factors on the learning rate. The longest come first."""
    other = ["cpu_cadence+mean"] if workload in SMALL else []
    if workload not in TUNED_ON:
        return [("2.5:1", ["ddp", "cpu_cadence", *other], [1]), ("alone", ["solo"], [1])]
    return [
        ("2.5:1", ["ddp", "cpu_cadence"], sweep),
        ("2.5:1", ["ddp", "post_local_sgd"], sweep),
        ("alone", ["solo"], sweep),
        ("2.5:1", ["ddp", "cpu_sync", "nccl_sync"], [1]),
        ("2.5:1", ["ddp", "cpu_async", "nccl_cadence", *other], [1]),
        ("2.5:1", ["ddp", "torchft"], [1]),  # Not swept: it computes what PostLocalSGD does.
        *((cohort, ["ddp", "cpu_cadence"], [1]) for cohort in ("1:1:0.4:0.4", "slows 4x midway", "equal")),
        (LINK, ["ddp", "cpu_cadence", "cpu_async"], [1]),
    ]


def plan(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    common = {"device": options.device, "batches": options.batches, "sleep": options.sleep}
    jobs = {
        (number, workload, seed): dict(
            common, workload=workload, cohort=cohort, systems=systems, factors=factors, seed=seed
        )
        for workload in options.workloads
        for number, (cohort, systems, factors) in enumerate(studies(workload, options.sweep))
        for seed in range(options.seeds)
        if cohort in options.cohorts and (cohort == "alone" or options.only in (None, *systems))
    }
    return {f"{workload}-{number}-{seed}": job for (number, workload, seed), job in sorted(jobs.items())}


def run_all(jobs: dict[str, dict[str, Any]], out: Path, processes: int) -> None:
    slots, turn = threading.Semaphore(processes), threading.Lock()

    def run(name: str, job: dict[str, Any]) -> None:
        cohort, path = job["cohort"], out / f"{name}.json"
        if path.exists():
            return
        ranks = len(COHORTS[cohort])
        needed = min(ranks, processes)
        with turn:
            for _ in range(needed):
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
            slots.release(needed)

    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(run, jobs, jobs.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--batches", type=int, default=1600, help="the full budget, over all ranks")
    parser.add_argument("--sleep", type=float, default=0.013, help="seconds added to each step of a fast rank")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2, help="how many ranks may run at once")
    parser.add_argument("--workloads", nargs="*", default=SMALL, choices=[*SMALL, "large_gpt"])
    parser.add_argument("--sweep", nargs="+", type=float, default=[0.5, 1, 2], help="factors on the rate, with 1")
    parser.add_argument("--only", metavar="SYSTEM", help="of the jobs with several ranks, run those with this system")
    parser.add_argument("--cohorts", nargs="*", default=list(COHORTS), choices=COHORTS)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/quality"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if 1 not in options.sweep:
        parser.error(f"--sweep {options.sweep} lacks 1, the script's own learning rate. Add it.")
    options.out.mkdir(parents=True, exist_ok=True)
    run_all(plan(options), options.out, options.processes)
    print(table(summarise(options.out)))
    if options.plot:
        plot(options.out, options.plot)


if __name__ == "__main__":
    main()
