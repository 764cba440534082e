"""`deal="samples"` beside DDP and dealing by batches: the time for the same steps, on ranks of unequal speed.

In the part "sleep" a step sleeps for each of its samples. In the part "real" nothing sleeps: one rank has a core,
and the other half a core.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from . import harness
from .pace import Neighbour, Pace

BATCH = 32
FAST_STEP_SECONDS = 0.05
SLOWDOWN = 2.5
SYSTEMS = (
    ("ddp", ""),
    ("cpu_sync", "samples"),
    ("nccl_sync", "samples"),
    ("cpu_cadence", "samples"),
    ("cpu_cadence", "batches"),
)


class Sleeping(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(FAST_STEP_SECONDS * len(batch) / BATCH * (SLOWDOWN if harness.rank() else 1))
        return self.net(torch.randn(len(batch), 64)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)


class Convolving(Sleeping):
    def __init__(self) -> None:
        super().__init__()
        layers = [each for width in (3, 32, 32) for each in (nn.Conv2d(width, 32, 3, padding=1), nn.ReLU())]
        self.net = nn.Sequential(*layers)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(torch.randn(len(batch), 3, 32, 32, device=self.device)).square().mean()


def fit(system: str, deal: str, part: str, steps: int) -> Pace:
    pace = Pace(lambda _: 0.0)
    elche: dict[str, Any] = {"pacing": {"deal": deal}}
    trainer = harness.trainer(system, "cpu", pace, max_steps=steps, elche=elche)
    trainer.fit(Sleeping() if part == "sleep" else Convolving(), DataLoader(range(2 * BATCH * steps), BATCH))
    return pace


def compare(part: str, steps: int) -> list[str]:
    """A shared machine drifts, so each system runs between two runs of each rank alone."""
    if part == "real":
        Neighbour.settle(harness.rank())

    def alone() -> float:
        return 1 / fit("solo", "", part, 20 if harness.rank() else 40).step

    lines = []
    ddp_seconds = 0.0
    after = alone()
    for system, deal in SYSTEMS:
        seconds = fit(system, deal, part, steps).seconds
        before = after
        after = alone()
        speeds = harness.everyone((before + after) / 2)
        ddp_seconds = ddp_seconds or seconds
        share = 2 * steps / seconds / sum(speeds)
        lines.append(f"{system:12} {deal:8} {seconds / ddp_seconds:.2f} of DDP's time, {share:.1%} of summed solo")
    return [f"{part}: steps of {' and '.join(f'{1000 / speed:.0f}' for speed in speeds)} ms alone", *lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", default=["sleep", "real"], choices=["sleep", "real"])
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    for part in options.parts:
        print("\n".join(harness.on_ranks("benchmarks.slices:compare", 2, part, options.steps)), flush=True)


if __name__ == "__main__":
    main()
