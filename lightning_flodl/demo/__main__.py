"""Trains a next-byte model on the standard library under one system, and writes down how that went."""

import json
import sys
import sysconfig
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .. import ElCheStrategy

CONTEXT, BATCH, VALIDATION = 12, 32, 65536
# Each step also waits this long, as for a GPU. Two ranks that only compute would slow each other on a small machine.
DEVICE_SECONDS = 0.002


class Snippets(Dataset[Tensor]):
    def __init__(self, text: Tensor, count: int) -> None:
        self.text = text
        self.starts = torch.randint(len(text) - CONTEXT, (count,), generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitems__(self, indices: list[int]) -> Tensor:
        return self.text[self.starts[indices, None] + torch.arange(CONTEXT + 1)].long()


class NextByte(lightning.LightningModule):
    def __init__(self, slowdown: float) -> None:
        super().__init__()
        self.slowdown, self.batches, self.seconds = slowdown, 0, 0.0
        hidden = [nn.Linear(CONTEXT * 24, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()]
        self.net = nn.Sequential(nn.Embedding(256, 24), nn.Flatten(), *hidden, nn.Linear(256, 256))

    def on_train_start(self) -> None:
        self.began = time.perf_counter()
        self.cpu_time = time.thread_time()

    def training_step(self, batch: Tensor) -> Tensor:
        # CPU time leaves out the waiting for other ranks, which a slower device would not stretch.
        work, factor = time.thread_time() - self.cpu_time, self.slowdown if self.global_rank else 1.0
        time.sleep(factor * (work + DEVICE_SECONDS) - work)
        self.cpu_time = time.thread_time()
        self.batches += 1
        return nn.functional.cross_entropy(self.net(batch[:, :-1]), batch[:, -1])

    def on_train_end(self) -> None:
        self.seconds = time.perf_counter() - self.began

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), 2e-3, fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main(system: str, batches: int, slowdown: float, result: Path) -> None:
    torch.set_num_threads(1)
    lightning.seed_everything(0)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out, rest = (
        torch.frombuffer(bytearray().join(map(Path.read_bytes, part)), dtype=torch.uint8)
        for part in (files[::10], [file for number, file in enumerate(files) if number % 10])
    )
    strategy = ElCheStrategy() if system == "elche" else "ddp" if system == "ddp" else "auto"
    trainer = lightning.Trainer(
        accelerator="cpu", devices=1 if system == "solo" else 2, strategy=strategy, max_epochs=1, barebones=True
    )
    model = NextByte(slowdown)
    trainer.fit(model, DataLoader(Snippets(rest, batches * BATCH), BATCH, collate_fn=torch.as_tensor))
    counts = trainer.strategy.all_gather(torch.tensor(model.batches)).flatten().tolist()
    if trainer.is_global_zero:
        snippets = Snippets(held_out, VALIDATION).__getitems__(list(range(VALIDATION)))
        with torch.no_grad():
            logits, target = model.net(snippets[:, :-1]), snippets[:, -1]
        quality = nn.functional.cross_entropy(logits, target).item(), (logits.argmax(1) == target).float().mean().item()
        result.write_text(json.dumps([model.seconds, *quality, counts]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]))
