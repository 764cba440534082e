"""A script whose epochs are set up by hooks, over a batch sampler of its own: `python -m tests.faults.tune JSON`."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch.utils.data import DataLoader, SequentialSampler

from lightning_flodl import ElCheStrategy
from tests.support import samplers
from tests.support.counting import Visits, fingerprint, visits

SPEC = json.loads(sys.argv[1])
OUT, SAMPLES, EPOCHS = Path(SPEC["out"]), 400, 4


def note(**facts):
    with (OUT / "notes.jsonl").open("a") as file:
        file.write(json.dumps({"host": SPEC.get("host"), **facts}) + "\n")


class Folder:
    """Each host has its own path and its own noise."""

    def __init__(self):
        self.files = list(range(SAMPLES))
        random.Random(SPEC.get("disk", 0)).shuffle(self.files)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(4) + os.urandom(1)[0] / 256
        return noise, self.files[index], str(Path(f"{self.files[index]}.png").absolute())


class CountsEpochs(L.Callback):
    def __init__(self):
        self.state = {"epochs": 0}

    def on_train_epoch_start(self, *_):
        self.state["epochs"] += 1

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state.update(state)


class Model(L.LightningModule):
    def __init__(self, scale, num_workers):
        super().__init__()
        self.save_hyperparameters()
        self.visits, self.head = Visits(SAMPLES, EPOCHS), torch.nn.Linear(4, 1)
        self.backbone, self.late = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).requires_grad_(False)
        self.begun, self.noted = 0, None
        self.is_under_way = False

    def setup(self, stage):
        self.vocabulary = [os.urandom(2**17)]
        torch.distributed.broadcast_object_list(self.vocabulary)

    def train_dataloader(self):
        kind = getattr(samplers, SPEC["sampler"])
        return DataLoader(Folder(), batch_sampler=kind(SequentialSampler(range(SAMPLES)), 4, False))

    def val_dataloader(self):
        return DataLoader(range(6))

    def configure_optimizers(self):
        return torch.optim.SGD([*self.visits.parameters(), *self.head.parameters()], 0.01)

    def on_train_epoch_start(self):
        epoch, optimizer = self.current_epoch, self.trainer.optimizers[0]
        self.word = self.trainer.strategy.broadcast(os.urandom(2**17))[:4].hex()
        self.begun += 1
        optimizer.param_groups[0]["lr"] /= 2
        if epoch == 0:
            optimizer.add_param_group({"params": list(self.late.requires_grad_(True).parameters())})
        note(began=epoch, word=self.word + self.vocabulary[0][:4].hex())
        if epoch == SPEC.get("dies_at_epoch"):
            os.kill(os.getpid(), signal.SIGKILL)

    def training_step(self, batch):
        trainer = self.trainer
        if self.noted != (place := (self.current_epoch, self.global_step // 10, trainer.world_size)):
            self.noted = place
            note(epoch=self.current_epoch, step=self.global_step, ranks=trainer.world_size)
        # Until the test lets go, training crawls, so that it is still going when a slow start-up has ended.
        held = self.current_epoch == SPEC.get("hold") and self.is_under_way and not (OUT / "go").exists()
        time.sleep(2 if held else 0)
        return self.head(self.late(self.backbone(batch[0]))).square().mean() + self.visits(batch[1], self.current_epoch)

    def on_window_end(self, report):
        """All ranks begin to crawl together. One that began later would seem to be hundreds of times faster."""
        self.is_under_way = report.global_step % 50 > 5

    def validation_step(self, batch):
        pass

    def on_validation_end(self):
        note(validated=self.global_step)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["begun"] = self.all_gather(self.begun).flatten().tolist()

    def on_load_checkpoint(self, checkpoint):
        self.begun = checkpoint.get("begun", [0])[0]

    def on_train_end(self):
        rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        trainable = all(parameter.requires_grad for parameter in self.parameters())
        begun = [self.begun, self.trainer.callbacks[0].state["epochs"]]
        facts = {"rates": rates, "trainable": trainable, "begun": begun, "model": fingerprint(self)}
        note(end=self.global_step, counts=visits(self.visits.rows), **facts)


if __name__ == "__main__":
    L.Trainer(
        strategy=ElCheStrategy(pacing={"window": 1}),
        accelerator="cpu",
        callbacks=[CountsEpochs(), BackboneFinetuning(1)],
        max_epochs=EPOCHS,
        val_check_interval=40,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        **SPEC.get("trainer", {}),
    ).fit(Model(SPEC.get("scale", 1.0), os.getpid()), ckpt_path=SPEC.get("resume"))
