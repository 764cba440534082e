"""Fine-tunes Hugging Face's distilgpt2 on Python's standard library, and resumes from its own checkpoints.

pip install transformers
python examples/finetune_gpt2.py --steps 20
python examples/finetune_gpt2.py --steps 40 --resume lightning_logs/version_0/checkpoints/last.ckpt
"""

import argparse
import sysconfig
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_constant_schedule_with_warmup

from lightning_flodl import ElCheStrategy

MODEL = "distilbert/distilgpt2"
CONTEXT = 64


class Source(L.LightningDataModule):
    def __init__(self, batch_size: int = 2) -> None:
        super().__init__()
        self.batch_size = batch_size

    def prepare_data(self) -> None:
        AutoTokenizer.from_pretrained(MODEL)

    def setup(self, stage: str) -> None:
        text = "\n".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py")))
        tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
        rows = tokens.unfold(0, CONTEXT, CONTEXT)
        self.rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.rows[16:], self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.rows[:16], self.batch_size)


class FineTune(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.model(tokens, labels=tokens).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: Tensor) -> None:
        self.log("val_loss", self.model(tokens, labels=tokens).loss, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), 5e-5)
        schedule = get_constant_schedule_with_warmup(optimizer, 2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--resume", help="a checkpoint")
    options = parser.parse_args()

    L.seed_everything(0)
    trainer = L.Trainer(
        strategy=ElCheStrategy(),  # The one line that differs from strategy="ddp".
        devices=torch.cuda.device_count() or 2,
        max_steps=options.steps,
        val_check_interval=min(10, options.steps),
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(save_last="link")],
    )
    trainer.fit(FineTune(), Source(), ckpt_path=options.resume)
    trainer.print(f"validation loss {trainer.callback_metrics['val_loss']:.3f} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
