"""Stops a run in each hook that Lightning calls in a fit, resumes it, and compares its end with an unbroken run's.

`python -m tests.faults.every_hook` does so for every hook. A run that goes on after a death needs no resume.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from rig.processes import Processes

HOWS = ("sigterm", "kill rank 0", "kill all")
CODES = {"sigterm": {143}, "kill rank 0": {0, 75}, "kill all": {75}, "power cut": {-9}, "exception": {1}}
# How often a rank calls these depends on its share of the batches. The other hooks are called as often in every run.
PER_BATCH = ("batch", "backward", "zero_grad", "training_step", "optimizer_step", "clipping", "validation_step")


@dataclass(frozen=True)
class Stop:
    owner: str
    hook: str
    count: int
    how: str


def launch(processes, devices=2, **spec):
    processes.defer_imports()
    shutil.rmtree(processes.folder / "pids", ignore_errors=True)
    options = ("--bind", "127.0.0.1", "--port", 0, "--devices", devices, "--resume", "run")
    launcher = processes.cli("launch", *options, "-m", "tests.faults.hooked", json.dumps(spec))
    (processes.folder / "launcher").write_text(str(launcher.process.pid))
    return launcher


def read(processes, name):
    return json.loads((processes.folder / f"{name}.json").read_text())


def unbroken(processes, **options):
    """Returns how the run ended, and how often rank 0 called each hook."""
    launch(processes, **options).succeeds()
    return read(processes, "ending"), read(processes, "calls")


def stops(calls, hows, seed):
    """One for each hook and each way to stop, at a call that the seed chooses."""
    draw = random.Random(seed)
    for name, total in sorted(calls.items()):
        owner, hook = name.split(".")
        most = min(total, 8) if any(word in hook for word in PER_BATCH) else total
        for how in hows:
            yield Stop(owner, hook, draw.randint(1, most), how)


def carry_out(stop, expected, processes, **options):
    first = launch(processes, stop=asdict(stop), **options)
    code = first.wait()
    processes.none_left()
    assert (processes.folder / "fired").exists(), first.output
    assert code in CODES[stop.how], (code, first.output)
    if stop.how == "sigterm":
        assert "Traceback" not in first.output and "failed" not in first.output, first.output
    if code:
        launch(processes, **options).succeeds()
    ending = read(processes, "ending")
    differences = {key: (ending[key], value) for key, value in expected.items() if ending[key] != value}
    assert not differences, differences


def holds(stop, expected, mode):
    folder = Path(tempfile.mkdtemp(prefix="every-hook-"))
    try:
        with closing(Processes(folder)) as processes:
            carry_out(stop, expected, processes, mode=mode)
    except Exception:
        print(f"{stop} fails, see {folder}:\n{traceback.format_exc(limit=0)[-1500:]}", flush=True)
        return False
    print(f"{stop} holds", flush=True)
    shutil.rmtree(folder)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.every_hook", description=__doc__)
    parser.add_argument("--how", nargs="+", choices=list(CODES), default=HOWS)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names, such as module.on_validation")
    parser.add_argument("--mode", default="cpu_cadence")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(Processes(Path(folder))) as processes:
        expected, calls = unbroken(processes, mode=options.mode)
    every = stops(calls, options.how, options.seed)
    chosen = [stop for stop in every if any(part in f"{stop.owner}.{stop.hook}" for part in options.only)]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda stop: holds(stop, expected, options.mode), chosen))
    print(f"{sum(results)} of {len(results)} stops hold, in {len({(s.owner, s.hook) for s in chosen})} hooks")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
