"""The whole of an average on one host, from the last step to the new parameters, against gloo's all-reduce."""

from __future__ import annotations

import argparse
import time
from statistics import median
from typing import Any

import lightning as L
import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from . import harness


class Heavy(L.LightningModule):
    """Each step changes every value, and has gloo reduce as many, so both are timed under the same load."""

    def __init__(self, mib: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.weights = torch.nn.ParameterList(torch.rand(2**18) for _ in range(mib))
        self.twin = torch.rand(mib * 2**18)
        self.ours: list[float] = []
        self.gloo: list[float] = []
        self.folds: list[float] = []

    def on_train_start(self) -> None:
        self.group = dist.new_group(backend="gloo")

    @torch.no_grad()
    def training_step(self, batch: Any, batch_idx: int) -> None:
        if self.global_rank == 0 and batch_idx % 2 == 0:  # Rank 0 takes two steps, so the weights differ.
            return
        dist.barrier(self.group)
        started = time.perf_counter()
        dist.all_reduce(self.twin, group=self.group)
        self.gloo.append(time.perf_counter() - started)
        for weight in self.weights:
            weight[self.global_rank :: 2] += 0.01
        dist.barrier(self.group)
        self.stepped = time.perf_counter()

    def on_window_end(self, report: Any) -> None:
        self.ours.append(time.perf_counter() - self.stepped)
        self.folds.append(report.reduce_seconds)

    def on_train_end(self) -> None:
        sidecars = psutil.Process().children()
        self.memory = sum(process.memory_info().rss for process in sidecars if "flodl-agent" in process.cmdline())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def on_cpu(mib: int, rounds: int) -> list[float]:
    model, pacing = Heavy(mib), {"window": 1, "ratios": [2, 1]}
    harness.trainer("cpu_cadence", "cpu", max_epochs=1, elche={"pacing": pacing}).fit(
        model, DataLoader(range(3 * rounds))
    )
    slowest = [
        [max(each) for each in zip(*harness.everyone(times), strict=True)]
        for times in (model.ours, model.folds, model.gloo)
    ]
    return [*(1000 * median(times[3:]) for times in slowest), model.memory / 2**20]


def on_gpu() -> list[float]:
    from .throughput import Model

    class Timed(L.Callback):
        def on_train_end(self, trainer: Any, module: Any) -> None:
            reducer, self.times = trainer.strategy.call.model.reducer, []
            for _ in range(30):
                started = time.perf_counter()
                reducer.snapshot()
                reducer.ready(block=True)
                between = time.perf_counter()
                reducer.load()
                torch.cuda.synchronize()
                self.times.append((between - started, time.perf_counter() - between))

    timed = Timed()
    harness.trainer("cpu_cadence", "cuda", timed, max_steps=3).fit(Model(resnet=True), DataLoader(range(3)))
    return [1000 * median(column) for column in zip(*timed.times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, nargs="*", default=[100, 1024])
    parser.add_argument("--gpu", action="store_true", help="time ResNet-50's snapshot and write-back too")
    options = parser.parse_args()
    for mib in options.mib:
        ours, fold, gloo, memory = harness.on_ranks("benchmarks.averaging:on_cpu", 2, mib, 30 if mib < 500 else 9)
        print(
            f"{mib} MiB, 2 ranks: {ours:.1f} ms (fold {fold:.1f}), gloo {gloo:.1f} ms, "
            f"ratio {ours / gloo:.2f}; the relay maps {memory:.0f} MiB"
        )
    if options.gpu:
        out, back = harness.on_ranks("benchmarks.averaging:on_gpu", 1)
        print(f"ResNet-50: snapshot {out:.2f} ms, write-back {back:.2f} ms, together {out + back:.2f} ms")


if __name__ == "__main__":
    main()
