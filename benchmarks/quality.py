"""Time to a good model, against the fast rank alone and DDP.

Results collect in --out, a file for each run. A run that has its file is not made again, and a file that was made with
other options is refused. The studies "clock", "real" and "slices" need a quiet machine, and give each run two cores.
A loss becomes a time through the results of the study "alone".
"""

from __future__ import annotations

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from .harness import on_ranks, side_by_side
from .quality_plan import LONG, STUDIES, Run, plan
from .quality_tables import tables
from .workloads import WORKLOADS

# Each of them plays several runs at once.
PROCESSES_ON_A_GPU = 3


def is_missing(run: Run, out: Path) -> bool:
    if not (path := out / f"{run.name}.json").exists():
        return True
    made = asdict(Run(**json.loads(path.read_text())["run"]))
    wanted = asdict(run)
    if other := [f"{name}={made.get(name)}, not {value}" for name, value in wanted.items() if made.get(name) != value]:
        raise SystemExit(f"{path} was made with {'; '.join(other)}. Give these options another --out.")
    return False


def play(runs: list[Run], out: Path, processes: int) -> None:
    """The longest runs come first."""
    runs = sorted(runs, key=lambda run: -run.batches)
    jobs = [list(map(asdict, runs[first::processes])) for first in range(min(processes, len(runs)))]
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(lambda job: on_ranks("benchmarks.played:play_all", 1, job, str(out)), jobs))


def run_for_real(run: Run, out: Path) -> None:
    on_ranks("benchmarks.quality_runs:measure_and_store", len(run.speeds), asdict(run), str(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="*", default=STUDIES, choices=STUDIES)
    parser.add_argument("--workloads", nargs="*", default=["gpt", "convnet"], choices=WORKLOADS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--mode", default="cpu_cadence")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--processes", type=int, help="how many processes play runs")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/quality"))
    options = parser.parse_args()
    (out := options.out.absolute()).mkdir(parents=True, exist_ok=True)
    pairs = [
        Run(workload, "2.5:1", options.mode, LONG, seed, options.device, played=True)
        for seed in options.seeds
        for workload in options.workloads
    ]
    runs = [run for study in options.studies for pair in pairs for run in plan(study, pair) if is_missing(run, out)]
    processes = options.processes or (PROCESSES_ON_A_GPU if options.device == "cuda" else os.cpu_count() or 1)
    play([run for run in runs if run.played], out, processes)
    side_by_side([partial(run_for_real, run, out) for run in runs if not run.played])
    print(tables(out, options.mode))


if __name__ == "__main__":
    main()
