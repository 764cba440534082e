"""A small GPT that learns the bytes of Python's standard library.

python examples/gpt.py --mode cpu_cadence
flodl-lightning launch --devices 2 examples/gpt.py
"""

import argparse
import sysconfig
from pathlib import Path

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_flodl import ElCheStrategy


def passages(context: int, folder: str | None = None) -> tuple[TensorDataset, TensorDataset]:
    """Every tenth file is held out. All hosts must have the same text, so give `folder` if their Pythons differ."""
    paths = sorted(Path(folder or sysconfig.get_path("stdlib")).glob("*.py"))
    parts = []
    for part in ([path for number, path in enumerate(paths) if number % 10], paths[::10]):
        text = torch.frombuffer(bytearray().join(path.read_bytes() for path in part), dtype=torch.uint8)
        rows = text.unfold(0, context + 1, context)
        parts.append(TensorDataset(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]))
    return parts[0], parts[1]


class Block(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(L.LightningModule):
    def __init__(self, width: int = 64, depth: int = 2, context: int = 64, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.tokens = nn.Embedding(256, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width), nn.Linear(width, 256))
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.02)

    def loss(self, batch: list[Tensor]) -> Tensor:
        text = batch[0].long()
        logits = self.blocks(self.tokens(text[:, :-1]) + self.places.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, betas=(0.9, 0.95))
        steps = self.trainer.estimated_stepping_batches
        warm_up_and_decay = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (0.05 * steps), (steps - step) / (0.95 * steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up_and_decay, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mode", default="cpu_cadence")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--text", help="a folder of .py files (default: the standard library)")
    options = parser.parse_args()

    L.seed_everything(0)
    model = GPT()
    train, held_out = passages(model.hparams.context, options.text)
    trainer = L.Trainer(
        strategy=ElCheStrategy(options.mode),
        devices=torch.cuda.device_count() or 2,
        max_steps=options.steps,
        val_check_interval=max(1, options.steps // 4),
        check_val_every_n_epoch=None,
        limit_val_batches=10,
    )
    trainer.fit(model, DataLoader(train, 16, shuffle=True), DataLoader(held_out, 32))
    trainer.print(f"validation loss {trainer.callback_metrics['val_loss']:.3f} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
