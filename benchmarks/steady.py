"""A training script for benchmarks that go through `launch`: `python benchmarks/steady.py JSON`.

Its steps are sleeps, which move every trained value. Every rank notes the time of each step.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_flodl import ElCheStrategy


class Steady(L.LightningModule):
    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.spec = spec
        self.weights = torch.nn.Parameter(torch.rand(int(spec["mib"] * 2**18)))
        self.log_file = (Path(spec["folder"]) / f"steps.{os.getpid()}").open("w", buffering=1)

    def training_step(self, batch: Any) -> None:
        ends = time.monotonic() + self.spec["step"]
        self.weights.data.add_(1e-3)
        self.weights.grad = self.weights.data if self.spec.get("adam") else None
        self.optimizers().step()
        time.sleep(max(0.0, ends - time.monotonic()))
        self.log_file.write(f"{time.time()}\n")
        if (Path(self.spec["folder"]) / "finish").exists():
            self.trainer.should_stop = True

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.spec.get("adam"):
            return torch.optim.Adam(self.parameters(), fused=True)
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    spec = json.loads(sys.argv[1])
    strategy = ElCheStrategy(**spec["strategy"])
    devices = spec.get("device", "cpu")
    trainer = L.Trainer(accelerator=devices, strategy=strategy, max_epochs=-1, barebones=True)
    trainer.fit(Steady(spec), DataLoader(range(200_000)))
