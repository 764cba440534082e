"""The throughput of a loop of one's own beside the Trainer's, with the same model on two ranks at 2.5:1.

Each is given as a share of its own ranks' summed solo throughput too, since the Trainer's step costs more by itself.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_flodl import Cohort

from . import harness, throughput

SLEEPS = (0.009, 0.024)
SOLO_SECONDS = 2


def take_steps(model: throughput.Model, optimizer: torch.optim.Optimizer, batches: Iterable[object]) -> None:
    for batch in batches:
        time.sleep(SLEEPS[harness.rank()])
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()


def solo_steps() -> int:
    return round(SOLO_SECONDS / SLEEPS[harness.rank()])


def with_cohort(mode: str, device: str, steps: int) -> tuple[float, float]:
    """The batches per second of the cohort, and of its ranks alone in sum."""
    os.environ["WORLD_SIZE"] = str(harness.ranks())  # Without it, each process would start a cohort of its own.
    with Cohort(mode, devices=["cuda:0" if device == "cuda" else "cpu"] * 2) as cohort:
        alone = throughput.Model().to(cohort.device)
        for _ in range(2):  # The first round warms up.
            started = time.perf_counter()
            take_steps(alone, alone.configure_optimizers(), DataLoader(range(solo_steps())))
            solo = solo_steps() / (time.perf_counter() - started)
        model = throughput.Model().to(cohort.device)
        model, optimizer = cohort.setup(model, model.configure_optimizers())
        for span in cohort.train(DataLoader(range(2 * steps)), epochs=1):
            dist.barrier()
            started = time.perf_counter()
            take_steps(model, optimizer, span)
            seconds = time.perf_counter() - started
        return 2 * steps / seconds, sum(harness.everyone(solo))


def with_trainer(mode: str, device: str, steps: int) -> tuple[float, float]:
    sleep = SLEEPS[harness.rank()]
    solo = 1 / throughput.fit("solo", device, solo_steps(), lambda _: sleep).step
    seconds = throughput.fit(mode, device, steps, lambda _: sleep).seconds
    return 2 * steps / seconds, sum(harness.everyone(solo))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--modes", nargs="*", default=["cpu_cadence", "nccl_cadence"])
    parser.add_argument("--steps", type=int, default=1200, help="per rank")
    options = parser.parse_args()
    print("Slowness is emulated, by sleeping.")
    for mode in options.modes:
        arguments = (2, mode, options.device, options.steps)
        trainer, trainer_solo = harness.on_ranks("benchmarks.loops:with_trainer", *arguments)
        cohort, cohort_solo = harness.on_ranks("benchmarks.loops:with_cohort", *arguments)
        print(
            f"{mode}: Cohort has {cohort / trainer:.2f} of the Trainer's throughput; of their own summed solo, "
            f"Cohort has {cohort / cohort_solo:.1%} and the Trainer {trainer / trainer_solo:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
