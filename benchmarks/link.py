"""A slow link between two hosts, emulated by a proxy: time to a good model, the cost of quantizing, and a large join.

`time` takes the fast rank's losses alone from the quality benchmark's study "alone", in --out.
"""

from __future__ import annotations

import argparse
import json
import re
import time
import timeit
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from lightning_flodl.sidecar.pieces import CHUNK_BYTES
from lightning_flodl.wire import quantize
from rig.processes import free_port
from rig.proxy import Proxy

from . import harness, quality_runs, quality_tables
from .launched import launched
from .quality_plan import LONG, Run, sleep_for
from .workloads import WORKLOADS

# One float32 model takes as long as this many fast steps, as GPT-2 does at 100 Mbit/s.
STEPS_PER_MODEL = 250
DELAY = 0.02
JOIN_RATE = 100e6 / 8


def measure(run: dict[str, Any]) -> dict[str, Any]:
    return quality_runs.measure(Run(**run))


def _alone(run: Run) -> dict[str, Any]:
    return harness.on_ranks("benchmarks.link:measure", 1, asdict(run))


def _over(run: Run, rate: float | None = None, delay: float = 0.0) -> dict[str, Any]:
    with closing(Proxy(free_port(), rate, delay)) as proxy:
        return harness.on_ranks("benchmarks.link:measure", 2, asdict(run), proxy=proxy)


def time_to_loss(options: argparse.Namespace) -> None:
    workload = options.workload
    sleep = sleep_for(options.device)
    solo = Run(workload, "alone", "solo", options.steps, 0, options.device, clock=sleep)
    alone = quality_tables.curve(quality_tables.read(options.out), solo, "alone", "solo")
    step = _alone(replace(solo, steps=300))["solo_step"]
    rate = sum(each.nbytes for each in WORKLOADS[workload].model(1).parameters()) / (STEPS_PER_MODEL * step)
    print(f"steps of {1000 * step:.0f} ms, so {rate * 8 / 1e6:.2f} Mbit/s, with {1000 * DELAY:.0f} ms each way")
    system = f"{options.mode}+{options.wires[-1]}"
    runs = [replace(solo, cohort="2.5:1", system=system, seed=seed) for seed in options.seeds]
    peer, *results = harness.side_by_side([partial(_alone, solo), *(partial(_over, run, rate, DELAY) for run in runs)])
    for run, result in zip(runs, results, strict=True):
        (fast, slow) = result["step"]
        solo_step = peer["seconds"] / solo.steps
        throughput = sum(result["steps"]) / result["seconds"] * solo_step / (1 + fast / slow)
        ratio = result["seconds"] / solo_step / quality_tables.steps_to(result["loss"], alone)
        print(
            f"{run.name}: {throughput:.1%} of summed throughput, {ratio:.2f} of the fast rank's time alone; the speeds "
            f"came to {slow / fast:.2f}:1, and a model to {STEPS_PER_MODEL * step / fast:.0f} steps"
        )
    print(json.dumps([peer, *results]), flush=True)


def losses(options: argparse.Namespace) -> None:
    """Paced as the quality benchmark's runs are, whose losses in float32 are the peer."""
    pair = Run(options.workload, "2.5:1", "", options.steps, 0, options.device)
    runs = [replace(pair, system=f"cpu_cadence+{wire}", seed=seed) for wire in options.wires for seed in options.seeds]
    for run, result in zip(runs, harness.side_by_side([partial(_over, run) for run in runs]), strict=True):
        print(f"{run.name}: loss {result['loss']:.4f}")


def encoding(_: argparse.Namespace) -> None:
    values = np.random.default_rng(0).normal(size=CHUNK_BYTES // 4).astype(np.float32)
    for name, bits in quantize.BITS.items():
        data = quantize.encode(values, bits, error := np.empty_like(values))
        calls = (lambda: quantize.encode(values, bits, error), lambda: quantize.decode(data, bits, len(values)))  # noqa: B023
        rates = [len(data) * 8 / 1e9 / (min(timeit.repeat(call, number=200, repeat=9)) / 200) for call in calls]
        print(f"{name}: one core encodes {rates[0]:.1f} Gbit/s of what is sent, and decodes {rates[1]:.1f}")


def _peaks(root: psutil.Process) -> dict[int, int]:
    statuses = {each.pid: Path(f"/proc/{each.pid}/status").read_text() for each in (root, *root.children(True))}
    return {pid: 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for pid, status in statuses.items()}


def join(options: argparse.Namespace) -> None:
    """A third of the state is the model, and the rest Adam's moments."""
    state = options.state_mib * 2**20
    port = free_port()
    with (
        closing(Proxy(port, JOIN_RATE, DELAY)) as proxy,
        launched(mib=options.state_mib / 3, step=0.5, adam=True, strategy={"pacing": {"window": 2}}) as run,
    ):
        run.launch("--devices", 2, "--bind", "127.0.0.1", "--port", port)
        run.windows(4)
        launcher = psutil.Process(run.launcher.process.pid)
        near = run.steps().keys()
        before = _peaks(launcher)
        started = time.time()
        run.join(f"127.0.0.1:{proxy.port}", "--devices", 1)
        while not any(times for pid, times in run.steps().items() if pid not in near):
            assert time.time() < started + 600 and run.launcher.process.poll() is None, run.launcher.output
            time.sleep(1)
        took = time.time() - started
        steps = run.steps()
        rise = max(peak - before.get(pid, 0) for pid, peak in _peaks(launcher).items())
        pause = max(later - earlier for pid in near for earlier, later in pairwise([*steps[pid], time.time()]))
        while len((windows := run.windows())[-1]["members"]) < 3:
            run.windows(len(windows) + 1)
        proxy.rate = None
    wire = state / 3 / JOIN_RATE
    transfer = windows[-1]["reduce_seconds"]
    print(
        f"{options.state_mib} MiB of state at 100 Mbit/s: joined after {took:.0f} s; the others' longest pause was "
        f"{pause:.1f} s, {pause / transfer:.2f} of the model's transfer in the next average and {pause / wire:.2f} of "
        f"its bytes at the link's rate; the most that a process's peak rose was {rise / state:.2f} of the state"
    )


def main() -> None:
    parts = {"time": time_to_loss, "losses": losses, "encoding": encoding, "join": join}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", default=list(parts), choices=parts)
    parser.add_argument("--workload", default="gpt", choices=WORKLOADS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--mode", default="cpu_async")
    parser.add_argument("--wires", nargs="*", default=["int8", "int4"], help="`time` takes the last")
    parser.add_argument("--steps", type=int, default=LONG)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--state-mib", type=int, default=1024)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/quality"))
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
