"""Runs a function on a cohort of real processes, and builds the Trainers that benchmarks compare."""

from __future__ import annotations

import importlib
import json
import logging
import os
import queue
import secrets
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rig.processes import ROOT, free_port

RUN_SECONDS = 3600


def on_ranks(function: str, ranks: int, *arguments: Any, network: Any = None, proxy: Any = None) -> Any:
    """Call "module:name" on every rank, for rank 0's result. On a `network`, or with a `proxy`, each is a host."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        shared = {"MASTER_PORT": str(free_port()), "FLODL_SECRET": secrets.token_hex(16), "BENCHMARK_RANKS": str(ranks)}
        folders = [str(ROOT), os.environ.get("PYTHONPATH", "")]
        shared |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(folders)}
        processes = []
        try:
            for rank in range(ranks):
                place = {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
                if network is not None:
                    place = {"LOCAL_RANK": "0", "NODE_RANK": str(rank), "MASTER_ADDR": network.address(0)}
                    place["GLOO_SOCKET_IFNAME"] = "eth0"
                if proxy is not None:
                    port = proxy.port if rank else proxy.target
                    place |= {"LOCAL_RANK": "0", "NODE_RANK": str(rank), "FLODL_PORT": str(port)}
                command = [sys.executable, "-m", __name__, function, json.dumps(arguments), str(result)]
                command = [*network.on(rank), *command] if network is not None else command
                env = os.environ | shared | place | {"RANK": str(rank)}
                processes.append(subprocess.Popen(command, cwd=folder, env=env))
            deadline = time.monotonic() + RUN_SECONDS
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function} took more than {RUN_SECONDS} s")
                time.sleep(0.1)
            if any(codes):
                raise RuntimeError(f"{function}{arguments} failed with exit codes {codes}")
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return json.loads(result.read_text())


def side_by_side(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Timed jobs, each on two cores of its own. Peers that run at the same time see the machine drift alike."""
    cores = sorted(os.sched_getaffinity(0))
    free = queue.SimpleQueue()
    for at in range(0, max(1, len(cores) - 1), 2):
        free.put(cores[at : at + 2])

    def run(job: Callable[[], Any]) -> Any:
        os.sched_setaffinity(0, own := free.get())  # This thread's, which its processes inherit.
        try:
            return job()
        finally:
            free.put(own)

    with ThreadPoolExecutor(free.qsize()) as pool:
        return list(pool.map(run, jobs))


def rank() -> int:
    return int(os.environ["RANK"])


def ranks() -> int:
    return int(os.environ["BENCHMARK_RANKS"])


def everyone(value: Any) -> list[Any]:
    import torch.distributed as dist

    values = [value] * ranks()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def trainer(system: str, device: str, *callbacks: Any, elche: dict[str, Any] | None = None, **options: Any) -> Any:
    """`system` is solo, ddp or one of our modes.

    All ranks share one card. Our group replaces gloo's for good, so a script runs our modes last.
    """
    import lightning as L
    import torch
    from lightning.pytorch.strategies import DDPStrategy

    from lightning_flodl import ElCheStrategy

    nodes = ranks() if "NODE_RANK" in os.environ and system != "solo" else 1
    devices = [torch.device("cuda:0" if device == "cuda" else "cpu")] * (ranks() // nodes)
    strategy: Any = "auto"
    if system == "ddp":
        strategy = DDPStrategy(parallel_devices=devices, process_group_backend="gloo")
    elif system != "solo":
        strategy = ElCheStrategy(system, **{"parallel_devices": devices} | (elche or {}))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(
        accelerator=device, devices=1, num_nodes=nodes, strategy=strategy, callbacks=list(callbacks), **quiet | options
    )


def hush() -> None:
    import lightning  # noqa: F401  (it sets its loggers' levels on import)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


if __name__ == "__main__":
    hush()
    module, name = sys.argv[1].split(":")
    value = getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))
    if rank() == 0:
        Path(sys.argv[3]).write_text(json.dumps(value))
