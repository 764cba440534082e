"""The ranks' side of the quality benchmark: trains under each system until DDP's final loss is bracketed."""

from __future__ import annotations

from functools import partial
from statistics import median
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from . import harness
from .pace import Pace, calibrate
from .peers import PEERS, PERIOD
from .workloads import WORKLOADS

BUDGETS = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0)
HELD_OUT_TOKENS = 2**17


class Bench:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.workload = job, WORKLOADS[job["workload"]]
        self.train, held_out = self.workload.data()
        rows = max(1000, HELD_OUT_TOKENS // held_out.tensors[0][0].numel())
        self.held_out = held_out[:rows]
        first, self.later = job["slowdowns"][harness.rank()]
        self._fit("solo", 1, 250, lambda _: job["sleep"])  # Jobs that start together get past their imports.
        self.sleep, self.alone, self.step = calibrate(
            lambda sleep: self._fit("solo", 1, 80, lambda _: sleep)[0], job["sleep"], first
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
        for row in self.rows:
            if (row["system"], row["factor"], row["budget"]) == (system, factor, budget):
                return row["loss"]
        ranks = harness.ranks()
        steps = round(self.job["batches"] * budget / ranks / PERIOD) * PERIOD
        pace, model = self._fit(system, factor, steps, lambda done: self.sleep + (done >= 0.5) * self.later * self.step)
        with torch.no_grad():
            device = self.job["device"]
            loss = self.workload.loss(model.to(device).eval(), [each.to(device) for each in self.held_out]).item()
        loss, alone = harness.everyone(loss)[0], sum(harness.everyone(self.alone))
        facts = {"system": system, "factor": factor, "budget": budget, "seconds": pace.seconds, "loss": loss}
        facts |= {"share": steps * ranks / pace.seconds / alone, "windows": len(pace.reports), "step": self.step}
        if pace.reports:  # The slowdown that the emulation gave.
            facts["slowdown"] = median(
                max(r.step_seconds) / r.step_seconds[0] for r in pace.reports if r.step_seconds[0]
            )
        if harness.rank() == 0:
            where = "{workload}, {cohort}, seed {seed}".format_map(self.job)
            result = f"{steps * ranks} batches in {pace.seconds:.1f} s, loss {loss:.3f}"
            print(f"{where}: {system} at {factor} x the rate, {result}", flush=True)
        self.rows.append(facts)
        return loss

    def bracket(self, system: str, factor: float, loss: float, target: float) -> None:
        """Run other budgets until one ends on each side of the target. `loss` is that of the full budget."""
        full = BUDGETS.index(1.0)
        for budget in BUDGETS[full + 1 :] if loss > target else BUDGETS[full - 1 :: -1]:
            if (self.run(system, factor, budget) > target) != (loss > target):
                return


def run(job: dict[str, Any]) -> list[dict[str, Any]]:
    """A sweep's learning rate is chosen at the full budget. The fast rank alone has no target to bracket."""
    bench, unchanged, swept = Bench(job), None, None
    for system in job["systems"]:
        losses = {factor: bench.run(system, factor, 1.0) for factor in job["factors"]}
        best = min(losses, key=losses.__getitem__)
        if system == "ddp":
            unchanged, swept = losses[1], losses[best]
            continue
        for factor, target in dict.fromkeys([(1, unchanged), (best, swept)]):
            if target is None:
                for budget in BUDGETS[:-1]:
                    bench.run(system, factor, budget)
            else:
                bench.bracket(system, factor, losses[factor], target)
    return bench.rows
