"""A training script on a stream, with the libraries' recipes of the guide: `python tests/faults/streaming.py JSON`."""

import os

import lightning as L
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_flodl import ElCheStrategy
from rig import libraries
from tests.faults import train
from tests.faults.train import OUT, SAMPLES, SPEC, note


def collate(samples):
    indices = torch.tensor([int(sample["cls"]) for sample in samples])
    return torch.ones(len(indices), 4), torch.ones(len(indices), 1), indices


class ByEnvironment(IterableDataset):
    def __iter__(self):
        return ({"cls": n} for n in range(int(os.environ["RANK"]), SAMPLES, int(os.environ["WORLD_SIZE"])))


class CutOnce(IterableDataset):
    def __init__(self):
        self.samples = list(ByEnvironment())

    def __iter__(self):
        return iter(self.samples)


class Model(train.Model):
    def on_train_end(self):
        note(end=self.global_step, counts=self.counts, steps=self.steps)


def main():
    L.seed_everything(0, verbose=False)
    own = {"by environment": ByEnvironment, "cut once": CutOnce}
    stream = own[SPEC["stream"]]() if SPEC["stream"] in own else libraries.recipe(SPEC["stream"], OUT / "data")
    strategy = ElCheStrategy(SPEC.get("mode", "cpu_cadence"), **SPEC.get("strategy", {}))
    options = {"accelerator": "cpu", "max_epochs": train.EPOCHS, "barebones": True, **SPEC.get("trainer", {})}
    loader = DataLoader(stream, 4, collate_fn=collate, num_workers=SPEC.get("workers", 0))
    L.Trainer(strategy=strategy, **options).fit(Model(), loader, ckpt_path=SPEC.get("resume"))


if __name__ == "__main__":
    main()
