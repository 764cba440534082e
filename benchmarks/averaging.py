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
    model = Heavy(mib)
    pacing = {"window": 1, "ratios": [2, 1]}
    harness.trainer("cpu_cadence", "cpu", max_epochs=1, elche={"pacing": pacing}).fit(
        model, DataLoader(range(3 * rounds))
    )
    slowest = [
        [max(each) for each in zip(*harness.everyone(times), strict=True)]
        for times in (model.ours, model.folds, model.gloo)
    ]
    return [*(1000 * median(times[3:]) for times in slowest), model.memory / 2**20]


class Gpt2Sized(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(50_257, 768)
        self.layers = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)))

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.layers(self.words(tokens)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def on_gpu(system: str) -> list[float]:
    """The peak of the device's memory in MiB, and the milliseconds of a snapshot and of a write-back."""

    class Timed(L.Callback):
        def on_train_end(self, trainer: Any, module: Any) -> None:
            self.times = []
            for _ in range(30 * (system != "solo")):
                reducer = trainer.strategy.call.model.reducer
                started = time.perf_counter()
                reducer.snapshot()
                reducer.ready(block=True)
                between = time.perf_counter()
                reducer.load()
                torch.cuda.synchronize()
                self.times.append((between - started, time.perf_counter() - between))

    timed = Timed()
    harness.trainer(system, "cuda", timed, max_steps=5).fit(Gpt2Sized(), DataLoader(torch.randint(999, (10, 64)), 2))
    times = [1000 * median(column) for column in zip(*timed.times, strict=True)]
    return [torch.cuda.max_memory_allocated() / 2**20, *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, nargs="*", default=[100, 1024])
    parser.add_argument("--gpu", action="store_true", help="also a model of GPT-2's size on the GPU")
    options = parser.parse_args()
    for mib in options.mib:
        ours, fold, gloo, memory = harness.on_ranks("benchmarks.averaging:on_cpu", 2, mib, 30 if mib < 500 else 9)
        print(
            f"{mib} MiB, 2 ranks: {ours:.1f} ms (fold {fold:.1f}), gloo {gloo:.1f} ms, "
            f"ratio {ours / gloo:.2f}; the relay maps {memory:.0f} MiB"
        )
    if options.gpu:
        (plain,) = harness.on_ranks("benchmarks.averaging:on_gpu", 1, "solo")
        for mode in ("cpu_cadence", "cpu_async"):  # The second gathers its snapshot on the device, for one transfer.
            peak, out, back = harness.on_ranks("benchmarks.averaging:on_gpu", 1, mode)
            print(f"{mode}: {peak - plain:+.0f} MiB on the device; snapshot {out:.1f} ms, write-back {back:.1f} ms")


if __name__ == "__main__":
    main()
