"""The ranks' side of the quality benchmark: trains under each system until DDP's final loss is bracketed."""

from __future__ import annotations

from functools import partial
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from . import harness
from .pace import Pace, calibrate
from .peers import PEERS, PERIOD
from .workloads import WORKLOADS

BUDGETS = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4)
HELD_OUT_TOKENS = 2**17


class Bench:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.workload = job, WORKLOADS[job["workload"]]
        self.train, held_out = self.workload.data()
        rows = max(1000, HELD_OUT_TOKENS // held_out.tensors[0][0].numel())
        self.held_out = held_out[:rows]
        first, self.later = job["slowdowns"][harness.rank()]
        self.sleep, self.alone, self.step = calibrate(
            lambda sleep: self._fit("solo", 1, 48, lambda _: sleep)[0], job["sleep"], first
        )
        self.later -= first
        self.rows: list[dict[str, Any]] = []

    def _fit(self, system: str, factor: float, steps: int, sleep: Any) -> tuple[Pace, Any]:
        L.seed_everything(self.job["seed"], verbose=False)
        model, pace = self.workload.model(factor), Pace(sleep)
        mode, _, outer = system.partition("+")
        fit = partial(harness.trainer, max_steps=steps, max_epochs=-1, limit_val_batches=0)
        if system in PEERS:
            trainer = fit("unwrapped", self.job["device"], pace, PEERS[system]())
        else:
            trainer = fit(mode, self.job["device"], pace, elche={"averaging": {"outer": outer or "auto"}})
        trainer.fit(model, DataLoader(self.train, self.workload.batch_size, shuffle=True))
        return pace, model

    def run(self, system: str, factor: float, budget: float) -> float:
        ranks = harness.ranks()
        steps = round(self.job["batches"] * budget / ranks / PERIOD) * PERIOD
        pace, model = self._fit(system, factor, steps, lambda done: self.sleep + (done >= 0.5) * self.later * self.step)
        with torch.no_grad():
            device = self.job["device"]
            loss = self.workload.loss(model.to(device).eval(), [each.to(device) for each in self.held_out]).item()
        loss, alone = harness.everyone(loss)[0], sum(harness.everyone(self.alone))
        facts = {"system": system, "factor": factor, "budget": budget, "seconds": pace.seconds, "loss": loss}
        self.rows.append(facts | {"share": steps * ranks / pace.seconds / alone, "windows": len(pace.reports)})
        return loss


def run(job: dict[str, Any]) -> list[dict[str, Any]]:
    """The learning rate is chosen at the full budget. The fast rank alone has no target, and runs every budget."""
    bench, target = Bench(job), None
    for system in job["systems"]:
        loss, factor = min((bench.run(system, factor, 1.0), factor) for factor in job["factors"])
        if system == "ddp":
            target = loss
            continue
        place = BUDGETS.index(1.0)
        if target is not None and loss > target:
            bench.run(system, factor, BUDGETS[place + 1])
        while place and (target is None or loss <= target):
            place -= 1
            loss = bench.run(system, factor, BUDGETS[place])
    return bench.rows
