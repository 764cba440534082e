"""Fine-tunes a Hugging Face model on Python's standard library, in a plain PyTorch loop.

pip install transformers
python examples/loop_finetune.py --steps 20
"""

import argparse
import math
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from lightning_flodl import Cohort

CONTEXT = 64
VALIDATION_ROWS = 8


def rows_of_tokens(model_name: str) -> Tensor:
    text = "\n".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("a*.py")))
    tokens = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, CONTEXT, CONTEXT)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def evaluate(model: nn.Module, rows: Tensor) -> float:
    model.eval()
    loss = model(rows, labels=rows).loss.item()
    model.train()
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()

    with Cohort(devices=torch.cuda.device_count() or 2) as cohort:
        rows = rows_of_tokens(options.model)
        loader = DataLoader(rows[VALIDATION_ROWS:], batch_size=2, shuffle=True)
        model = AutoModelForCausalLM.from_pretrained(options.model).to(cohort.device).train()
        optimizer = torch.optim.AdamW(model.parameters(), options.lr)
        scheduler = get_linear_schedule_with_warmup(optimizer, 2, options.steps)
        model, optimizer, scheduler, kept = cohort.setup(model, optimizer, scheduler, {"best": math.inf})

        for span in cohort.train(loader, max_steps=options.steps, every=10):
            for batch in span:
                tokens = batch.to(cohort.device)
                loss = model(tokens, labels=tokens).loss
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                cohort.log_loss(loss)

            validation = evaluate(model, rows[:VALIDATION_ROWS].to(cohort.device))
            cohort.log_loss(validation)
            if cohort.rank == 0:
                print(f"validation loss {validation:.3f} after {cohort.step} steps")
                if validation < kept["best"]:
                    model.save_pretrained("finetuned")
            kept["best"] = min(kept["best"], validation)


if __name__ == "__main__":
    main()
