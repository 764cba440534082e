"""What the frozen backbone of the LoRA example costs: memory, traffic before the first step, and time in a reduce.

It needs transformers and peft, and for the traffic root: hosts are network namespaces.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from statistics import median
from threading import Thread
from typing import Any

import lightning as L
import psutil
import torch
from torch.utils.data import DataLoader

from rig.network import Network
from rig.processes import ROOT

from . import harness

STEPS = 24


class Watch(L.Callback):
    def __init__(self) -> None:
        self.traffic = 0
        self.averages = []
        self.stepped = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self.traffic = self.traffic or sum(psutil.net_io_counters(pernic=True).get("eth0", (0, 0))[:2])

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.stepped = time.perf_counter()

    def on_window_end(self, *_: Any) -> None:
        self.averages.append(time.perf_counter() - self.stepped)


class AdaptersAlone(L.LightningModule):
    def __init__(self, shapes: list[torch.Size]) -> None:
        super().__init__()
        self.adapters = torch.nn.ParameterList(map(torch.randn, shapes))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def _lora() -> L.LightningModule:
    sys.path.insert(0, str(ROOT / "examples"))
    from lora import Lora

    L.seed_everything(0, verbose=False)
    return Lora()


def fine_tune(system: str, steps: int, mark: str) -> tuple[int, int]:
    """The bytes that crossed before the first step, and those of the adapters."""
    model = _lora()
    watch = Watch()
    trainer = harness.trainer(system, "cpu", watch, max_steps=steps, limit_val_batches=0)
    model.on_train_start = Path(mark).touch
    trainer.fit(model, DataLoader(torch.randint(50_000, (4 * steps, 64)), 2))
    return watch.traffic, sum(each.nbytes for each in model.parameters() if each.requires_grad)


def memory(system: str) -> tuple[float, float]:
    """The peak and the median in training, of the proportional set sizes of all processes."""
    mark = Path(tempfile.gettempdir(), f"flodl-benchmark-{time.time_ns()}")
    sizes = []
    (run := Thread(target=harness.on_ranks, args=("benchmarks.frozen:fine_tune", 2, system, STEPS, str(mark)))).start()
    while run.is_alive():
        with suppress(psutil.Error):
            processes = psutil.Process().children(recursive=True)
            sizes.append((mark.exists(), sum(each.memory_full_info().pss for each in processes) / 2**20))
        time.sleep(0.2)
    mark.unlink()
    return max(size for _, size in sizes), median(size for training, size in sizes if training)


def averaging() -> list[float]:
    """The steps are next to nothing, so that no rank waits for another's."""
    lora = _lora()
    times = []
    for model in [lora, AdaptersAlone([each.shape for each in lora.parameters() if each.requires_grad])] * 2:
        trained = [each for each in model.parameters() if each.requires_grad]
        watch = Watch()
        model.training_step = lambda _, trained=trained: sum(each.sum() for each in trained)
        options = {"max_steps": 300, "limit_val_batches": 0, "elche": {"pacing": {"window": 1}}}
        harness.trainer("cpu_cadence", "cpu", watch, **options).fit(model, DataLoader(range(600)))
        times.append(1000 * median(watch.averages))
    return [min(times[::2]), min(times[1::2])]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    (ddp_peak, ddp) = memory("ddp")
    (peak, ours) = memory("cpu_cadence")
    print(f"memory: {ours:.0f} MiB, {ours / ddp:.2f} of DDP's; at the peak {peak:.0f} MiB, {peak / ddp_peak:.2f}")
    with closing(Network(2)) as network:
        sent, adapters = harness.on_ranks("benchmarks.frozen:fine_tune", 2, "cpu_cadence", 2, "mark", network=network)
    print(f"traffic before the first step: {sent / 2**20:.2f} MiB, for {adapters / 2**20:.2f} MiB of adapters")
    beside, alone = harness.on_ranks("benchmarks.frozen:averaging", 2)
    print(f"an average: {beside:.2f} ms, {beside / alone:.2f} of the {alone:.2f} ms of the adapters alone")


if __name__ == "__main__":
    main()
