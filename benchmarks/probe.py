"""`probe`'s forecast beside the real run, on cohorts whose steps are sleeps: how near it comes, and how long it takes.

Each cohort is probed, and then trained with the command line that the probe gave. Where that has other settings or
ranks than the script's, the run with the script's is forecast and trained as well.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning_flodl.views.record import as_text
from rig.processes import CLI, ROOT, SECRET, Processes, free_port
from rig.proxy import Proxy

DELAY = 0.02
FAST = 0.05


@dataclass(frozen=True)
class Cohort:
    """With `mbit`, the last rank is on a host behind such a link. Unless it `trains`, it is only probed.

    The share `fixed` of a step's time does not grow with its samples. A script that `takes_turns` shows a sign.
    """

    steps: tuple[float, ...]
    batches: int
    epochs: int = 2
    mib: float = 1.0
    mbit: float = 0.0
    trains: bool = True
    mode: str = "cpu_cadence"
    fixed: float = 0.0
    takes_turns: bool = False


COHORTS = {
    "2.5:1": Cohort((FAST, 2.5 * FAST), 700),
    "four ranks": Cohort((FAST, FAST, 2.5 * FAST, 2.5 * FAST), 1400),
    "slow link": Cohort((FAST, 2.5 * FAST), 900, mib=2, mbit=8),
    "slow link, equal ranks": Cohort((FAST, FAST), 1200, mib=0.25, mbit=4),
    "short epochs": Cohort((FAST, 2.5 * FAST), 20, epochs=60),
    "10:1": Cohort((FAST, 10 * FAST), 500),
    "2.5:1 in cpu_sync": Cohort((FAST, 2.5 * FAST), 400, mode="cpu_sync", fixed=0.3),
    "2.5:1 with a sign": Cohort((FAST, 2.5 * FAST), 400, takes_turns=True),
    "a model of minutes": Cohort((FAST, 2.5 * FAST), 20_000, mib=64, mbit=2, trains=False),
}


def _script(cohort: Cohort) -> list[str]:
    return [str(ROOT / "benchmarks" / "probe_script.py"), json.dumps(asdict(cohort))]


@contextmanager
def _finished(cohort: Cohort, words: list[str], *, far: bool) -> Iterator[Path]:
    """Runs a command of ours, with the `far` host if there is one. Its folder has its standard output as `answer`."""
    with tempfile.TemporaryDirectory() as name, closing(Processes(Path(name))) as processes, ExitStack() as stack:
        processes.env["FLODL_SECRET"] = SECRET
        port = free_port()
        command = [*CLI, *words, "--bind", "127.0.0.1", "--port", port, *_script(cohort)]
        started = processes.start("sh", "-c", 'exec "$@" > answer', "sh", *command)
        if far:
            proxy = stack.enter_context(closing(Proxy(port, cohort.mbit * 1e6 / 8, DELAY)))
            started.says("to add a host")
            processes.cli("join", f"127.0.0.1:{proxy.port}", "--name", "far", "--devices", 1, *_script(cohort))
        started.succeeds(600)
        yield Path(name)


def _all_ranks(cohort: Cohort) -> list[str]:
    return ["--devices", str(len(cohort.steps) - bool(cohort.mbit)), "--min-ranks", str(len(cohort.steps))]


def probe(cohort: Cohort) -> tuple[dict[str, Any], float]:
    """With the seconds from the last rank's call of `fit` to the command's end."""
    with _finished(cohort, ["probe", "--json", *_all_ranks(cohort)], far=bool(cohort.mbit)) as folder:
        seconds = time.time() - max(float(each.read_text()) for each in folder.glob("started.*"))
        return json.loads((folder / "answer").read_text()), seconds


def train(cohort: Cohort, words: list[str], *, far: bool) -> float:
    """Steps per second, from the first window's start to the last one's end."""
    with _finished(cohort, [*words, "--run-dir", "run"], far=far) as folder:
        rows = list(map(json.loads, (folder / "run" / "windows.jsonl").read_text().splitlines()))
    return sum(sum(row["steps"]) for row in rows) / (rows[-1]["time"] - rows[0]["time"] + rows[0]["seconds"])


def compare(name: str, workers: int) -> list[tuple[str, ...]]:
    cohort = COHORTS[name]
    report, seconds = probe(cohort)
    runs = {"advised": (shlex.split(report["command"])[1:-2], bool(report["joins"]))}
    if report["given"] != report["advised"]:
        runs["given"] = (["launch", *_all_ranks(cohort)], bool(cohort.mbit))

    def row(kind: str) -> tuple[str, ...]:
        plan = report[kind]
        (words, far) = runs[kind]
        real = train(cohort, words, far=far) if cohort.trains else None
        outcome = (f"{real:.1f}", f"{plan['throughput'] / real - 1:+.1%}") if real else ("-", "-")
        setting = f"{kind}: ranks {plan['ranks']}, {plan['mode']}, {plan['deal']}, {plan['wire_dtype']}"
        return (name, f"{seconds:.0f} s", setting, f"{plan['throughput']:.1f}", *outcome)

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(row, runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", nargs="*", default=list(COHORTS), choices=COHORTS)
    names = parser.parse_args().cohorts
    workers = max(1, len(os.sched_getaffinity(0)) // 2)
    with ThreadPoolExecutor(workers) as pool:
        rows = [row for each in pool.map(lambda name: compare(name, workers), names) for row in each]
    print(as_text([("cohort", "probe took", "run", "forecast, steps/s", "real", "error"), *rows]))


if __name__ == "__main__":
    main()
