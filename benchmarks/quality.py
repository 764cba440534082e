"""Time to a good model, against the fast rank alone and DDP.

Results collect in --out, a file for each run. A run that has its file is not made again, and a file that was made with
other options is refused. The studies "clock", "real" and "slices" need a quiet machine, and give each run two cores.
"slices" needs the results of "short".
"""

from __future__ import annotations

import argparse
import json
import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from .harness import on_ranks, side_by_side
from .quality_plan import LONG, Run, plan
from .quality_tables import tables

PACED, TIMED = ("long", "window", "eight", "short", "harm", "guard"), ("clock", "real", "slices")
WORKLOADS = ("gpt", "convnet", "finetune", "perceptron", "idle")
# Runs share their processes, whose start is dear, up to this many steps in a row.
STEPS_IN_A_JOB = 25_000


def is_missing(run: Run, out: Path) -> bool:
    if not (path := out / f"{run.name}.json").exists():
        return True
    made, wanted = asdict(Run(**json.loads(path.read_text())["run"])), asdict(run)
    if other := [f"{name}={made.get(name)}, not {value}" for name, value in wanted.items() if made.get(name) != value]:
        raise SystemExit(f"{path} was made with {'; '.join(other)}. Give these options another --out.")
    return False


def jobs_of(runs: list[Run]) -> list[list[Run]]:
    """The longest come first. Within a job DDP does, since our group replaces its own for good."""
    alike: dict[object, list[list[Run]]] = defaultdict(lambda: [[]])
    for run in sorted(runs, key=lambda run: (run.system != "ddp", -run.steps)):
        jobs = alike[(run.ranks, run.device, "unguarded" in run.system) if run.clock is None else run]
        job = next((job for job in jobs if _length([*job, run]) <= STEPS_IN_A_JOB), None)
        jobs.append([run]) if job is None else job.append(run)
    return sorted((job for jobs in alike.values() for job in jobs if job), key=_length, reverse=True)


def _length(job: list[Run]) -> int:
    """Many ranks that wait for each other are slower."""
    return sum(run.steps * max(1, run.ranks // 2) for run in job)


def run_job(job: list[Run], out: Path) -> None:
    path = [Path(__file__).with_name("unguarded")] if "unguarded" in job[0].system else []
    on_ranks("benchmarks.quality_runs:measure_all", job[0].ranks, list(map(asdict, job)), str(out), path=path)


def run_all(jobs: list[list[Run]], out: Path, processes: int) -> None:
    slots, turn = threading.Semaphore(processes), threading.Lock()

    def carry_out(job: list[Run]) -> None:
        ranks = job[0].ranks
        with turn:
            for _ in range(needed := min(ranks, processes)):
                slots.acquire()
        try:
            run_job(job, out)
        finally:
            slots.release(needed)

    with ThreadPoolExecutor(processes) as pool:
        for future in [pool.submit(carry_out, job) for job in jobs]:
            future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="*", default=[*PACED, *TIMED], choices=[*PACED, *TIMED])
    parser.add_argument("--workloads", nargs="*", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--cuda", nargs="*", default=[], choices=WORKLOADS, help="the workloads that run on the GPU")
    parser.add_argument("--mode", default="cpu_cadence")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="how many ranks may run at once")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/quality"))
    options = parser.parse_args()
    (out := options.out.absolute()).mkdir(parents=True, exist_ok=True)
    pairs = [
        Run(workload, "2.5:1", options.mode, LONG, seed, "cuda" if workload in options.cuda else "cpu")
        for seed in range(options.seeds)
        for workload in options.workloads
    ]
    phases = [[study for study in phase if study in options.studies] for phase in (PACED, TIMED)]
    planned = [[run for study in phase for pair in pairs for run in plan(study, pair)] for phase in phases]
    paced, timed = ([run for run in runs if is_missing(run, out)] for runs in planned)
    run_all(jobs_of(paced), out, options.processes)
    side_by_side([partial(run_job, [run], out) for run in timed])
    print(tables(out, options.mode))


if __name__ == "__main__":
    main()
