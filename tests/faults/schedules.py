"""Stops a real run by a seeded signal at a seeded moment, and resumes it: `python -m tests.faults.schedules 0-99`."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lightning_flodl.core.options import MODES
from rig.processes import Processes
from tests.differential.__main__ import seeds
from tests.faults.runs import Run

MOMENTS = ("setup", "step", "reduce", "validation", "checkpoint")
RECEIVERS = ("the first process", "every process", "every process, workers first")


@dataclass(frozen=True)
class Schedule:
    seed: int
    mode: str
    launched: bool
    signal: signal.Signals
    receivers: str
    moment: str
    step: int

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        number = rng.choice([signal.SIGTERM, signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
        how = (rng.choice(MODES), rng.random() < 0.5, number, rng.choice(RECEIVERS))
        return cls(seed, *how, rng.choice(MOMENTS), rng.randrange(5, 41))

    def send(self, processes, first):
        rng, targets = random.Random(self.seed), [psutil.Process(first.process.pid)]
        if self.receivers != "the first process":
            rng.shuffle(targets := processes.alive())
        if self.receivers.endswith("workers first"):
            targets.sort(key=lambda each: not is_worker(each))
        for target in targets:
            with suppress(psutil.NoSuchProcess):
                target.send_signal(self.signal)
            time.sleep(rng.choice([0, 0, 0.02]))


def is_worker(process):
    with suppress(psutil.Error):
        return process.cmdline() == process.parent().cmdline()
    return False


def carry_out(schedule, processes):
    """Promises 1 and 6: the stop leaves a whole checkpoint and no process, and the resume has each sample once."""
    rank = 0 if schedule.moment == "checkpoint" else schedule.seed % 2
    fault = {"at": schedule.moment, "rank": rank, "step": schedule.step * (schedule.moment != "setup"), "do": "wait"}
    run = Run(processes, mode=schedule.mode, samples=480, workers=1, persistent=True, faults=[fault], sleep=0.002)
    first = run.launch(2) if schedule.launched else run.plain(2)
    first.until(lambda: run.notes("fault"), "its moment")
    schedule.send(processes, first)
    time.sleep(0.2)
    run.let_go()
    output = first.fails()
    processes.none_left()
    if schedule.moment != "setup":
        assert "flodl-lightning launch --resume" in output, output
        run.assert_saved(None)
    run.spec |= {"faults": [], "trainer": {}, "strategy": {}}
    ranks = 2 if schedule.moment == "setup" or schedule.seed % 4 == 0 else 1
    output = run.launch(ranks, "--resume").succeeds()
    assert schedule.moment == "setup" or "shutdown.ckpt" in output, output
    run.assert_finished(ranks=ranks, nominal=2)


def holds(seed):
    folder = Path(tempfile.mkdtemp(prefix=f"schedule-{seed}-"))
    try:
        with closing(Processes(folder)) as processes:
            carry_out(Schedule.drawn(seed), processes)
    except Exception:
        print(f"{Schedule.drawn(seed)} fails, see {folder}:\n{traceback.format_exc()}", flush=True)
        return False
    shutil.rmtree(folder)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.schedules", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds, help="such as 7 or 0-99")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(holds, sorted(set().union(*options.seeds))))
    print(f"{sum(results)} of {len(results)} schedules hold")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
