"""A LoRA fine-tune of distilgpt2 with peft. The last rank stands for a small card, and steps each batch in pieces.

pip install transformers peft
python examples/lora.py --steps 20
"""

import argparse

import lightning as L
import torch
from finetune_gpt2 import FineTune, Source
from peft import LoraConfig, get_peft_model

from lightning_flodl import ElCheStrategy


class Lora(FineTune):
    def __init__(self) -> None:
        super().__init__()
        adapters = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        self.model = get_peft_model(self.model, adapters)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    L.seed_everything(0)
    ranks = torch.cuda.device_count() or 2
    trainer = L.Trainer(
        strategy=ElCheStrategy(micro_batch=[None] * (ranks - 1) + [2]),
        devices=ranks,
        max_steps=options.steps,
        val_check_interval=min(10, options.steps),
    )
    trainer.fit(Lora(), Source(batch_size=4))
    trainer.print(f"validation loss {trainer.callback_metrics['val_loss']:.3f} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
