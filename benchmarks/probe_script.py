"""The training script of benchmarks/probe.py: `python benchmarks/probe_script.py JSON`.

Its steps are sleeps, which move every trained value. Each rank notes when it calls `fit`.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_flodl import ElCheStrategy

BATCH = 32


class Sleeper(L.LightningModule):
    def __init__(self, mib: float, seconds: float, fixed: float, takes_turns: bool) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.rand(int(mib * 2**18)))
        self.seconds = seconds
        self.fixed = fixed
        self.takes_turns = takes_turns

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(self.seconds * (self.fixed + (1 - self.fixed) * len(batch) / BATCH))
        factor = 2 if self.takes_turns and self.global_step % 2 else 1
        return factor * self.weights.sum() / 1000

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    spec = json.loads(sys.argv[1])
    rank = int(os.environ["RANK"])
    L.seed_everything(0, verbose=False)
    model = Sleeper(spec["mib"], spec["steps"][rank], spec["fixed"], spec["takes_turns"])
    strategy = ElCheStrategy(mode=spec["mode"])
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=spec["epochs"], barebones=True)
    Path(f"started.{rank}").write_text(str(time.time()))
    trainer.fit(model, DataLoader(range(spec["batches"] * BATCH), BATCH))
