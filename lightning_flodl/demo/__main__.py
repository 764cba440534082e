"""Trains a next-byte model on the standard library under DDP, under El Che and on the fast rank alone."""

import json
import sys
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .. import ElCheStrategy
from ..views.record import as_text

CONTEXT = 12
BATCH = 32
VALIDATION = 65536
# Each step also waits this long, as for a GPU. Two ranks that only compute would slow each other on a small machine.
DEVICE_SECONDS = 0.002
SLOWDOWN = 2.5
DDP = "DDP"
ELCHE = "El Che"
SOLO = "fast rank alone"
# Batches, as a share of the fast rank's alone. The two ranks have 1.4 times its speed, and El Che spends a little of
# that on more batches. DDP runs at the slow rank's pace, and takes as long even for these.
BATCHES = {DDP: 0.5, ELCHE: 1.1, SOLO: 1.0}
RESULT = Path("result.json")


class Result(NamedTuple):
    seconds: float
    loss: float
    accuracy: float
    batches: list[int]


class Snippets(Dataset[Tensor]):
    def __init__(self, text: Tensor, count: int) -> None:
        self.text = text
        self.starts = torch.randint(len(text) - CONTEXT, (count,), generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitems__(self, indices: list[int]) -> Tensor:
        return self.text[self.starts[indices, None] + torch.arange(CONTEXT + 1)].long()


class NextByte(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.batches = 0
        hidden = [nn.Linear(CONTEXT * 24, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()]
        self.net = nn.Sequential(nn.Embedding(256, 24), nn.Flatten(), *hidden, nn.Linear(256, 256))

    def on_train_start(self) -> None:
        self.began = time.perf_counter()

    def training_step(self, batch: Tensor) -> Tensor:
        self.step_began = time.thread_time()
        self.batches += 1
        return nn.functional.cross_entropy(self.net(batch[:, :-1]), batch[:, -1])

    def on_train_batch_end(self, *_: object) -> None:
        # CPU time leaves out the waiting for other ranks, which a slower device would not stretch.
        work = time.thread_time() - self.step_began
        factor = SLOWDOWN if self.global_rank else 1.0
        time.sleep(factor * (work + DEVICE_SECONDS) - work)

    def on_train_end(self) -> None:
        seconds = time.perf_counter() - self.began
        counts = self.trainer.strategy.all_gather(torch.tensor(self.batches))
        if self.trainer.is_global_zero:
            RESULT.write_text(json.dumps([seconds, *counts.flatten().tolist()]))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), 2e-3, fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def _train(system: str, batches: int, texts: list[Tensor]) -> Result:
    lightning.seed_everything(0, verbose=False)
    strategy = ElCheStrategy(start_method="fork") if system == ELCHE else "ddp_fork" if system == DDP else "auto"
    trainer = lightning.Trainer(
        accelerator="cpu", devices=1 if system == SOLO else 2, strategy=strategy, max_epochs=1, barebones=True
    )
    model = NextByte()
    (held_out, rest) = texts
    trainer.fit(model, DataLoader(Snippets(rest, batches * BATCH), BATCH, collate_fn=torch.as_tensor))
    snippets = Snippets(held_out, VALIDATION).__getitems__(list(range(VALIDATION)))
    with torch.no_grad():
        logits = model.net(snippets[:, :-1])
        target = snippets[:, -1]
    loss = nn.functional.cross_entropy(logits, target)
    accuracy = (logits.argmax(1) == target).float().mean()
    seconds, *counts = json.loads(RESULT.read_text())
    return Result(seconds, loss.item(), accuracy.item(), counts)


def main(batches: int) -> None:
    """Ranks are forked, which spares them the imports. So this process itself trains last."""
    torch.set_num_threads(1)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = (files[::10], [file for number, file in enumerate(files) if number % 10])
    texts = [torch.frombuffer(bytearray().join(map(Path.read_bytes, part)), dtype=torch.uint8) for part in parts]
    print(
        "A small language model learns Python's standard library, on two CPU ranks. Their speeds are emulated, by "
        f"sleeping: rank 1's steps are {SLOWDOWN:g} times slower.\n"
        "Each system trains under a schedule for its own number of batches.\n"
    )
    results = {}
    for system, share in BATCHES.items():
        print(f"Training: {system} ...", flush=True)
        results[system] = _train(system, round(batches * share), texts)
    rows = [("", "seconds", "of the time alone", "validation loss", "accuracy", "batches per rank")]
    for system, each in results.items():
        times = (f"{each.seconds:.1f}", f"{each.seconds / results[SOLO].seconds:.2f}")
        rows.append((system, *times, f"{each.loss:.3f}", f"{each.accuracy:.1%}", " + ".join(map(str, each.batches))))
    print(f"\n{as_text(rows)}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
