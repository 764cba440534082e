"""Five ranks, of which rank 0 dies four times: in training, in both kinds of validation, and in its last hooks."""

import json
import os
import signal
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from torchmetrics import CatMetric, MeanMetric, SumMetric

from lightning_flodl import ElCheStrategy
from tests.compat.kit import Counting, loader, scheduled

SAMPLES, VALIDATION = 400, (60, 120)


def note(**facts):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps(facts) + "\n")


def die(module, where, when):
    if when and module.global_rank == 0 and not Path(where).exists():
        Path(where).touch()
        note(fault=where)
        os.kill(os.getpid(), signal.SIGKILL)


class CountsSamples(L.Callback):
    """Its metric is never reset."""

    def __init__(self):
        self.plain = {"samples": SumMetric()}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.plain["samples"].update(len(batch[2]))

    def on_train_epoch_end(self, trainer, module):
        note(counted=int(self.plain["samples"].compute()), epoch=trainer.current_epoch)


class Swapping(L.Callback):
    def on_validation_start(self, trainer, module):
        self.trained = module.visits.rows.data.clone()
        module.visits.rows.data.zero_()

    def on_validation_end(self, trainer, module):
        module.visits.rows.data.copy_(self.trained)


class Model(Counting):
    def __init__(self):
        super().__init__(SAMPLES, 4, scheduled(lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 9)))
        self.mean, self.trained = MeanMetric(), CatMetric()
        self.validated = torch.nn.ModuleList(CatMetric() for _ in VALIDATION)

    def training_step(self, batch, batch_idx):
        die(self, "training", self.global_step >= 52)
        self.log("samples", float(len(batch[2])), on_step=False, on_epoch=True, sync_dist=True, reduce_fx="sum")
        self.mean.update(batch[2].float())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.trained.update(batch[2])
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        logged = [self.trainer.callback_metrics[name].item() for name in ("samples", "mean")]
        note(trained=sorted(self.trained.compute().long().tolist()), logged=logged, epoch=self.current_epoch)
        self.trained.reset()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        die(self, "on shards", (self.current_epoch, dataloader_idx, batch_idx) == (0, 1, 1))
        die(self, "on shares", (self.current_epoch, dataloader_idx) == (1, 0))
        self.validated[dataloader_idx].update(batch[2])
        self.log("index", batch[2].float().mean(), batch_size=len(batch[2]))

    def on_validation_epoch_end(self):
        die(self, "last hooks", self.current_epoch == 3)
        indices = [sorted(metric.compute().long().tolist()) for metric in self.validated]
        for metric in self.validated:
            metric.reset()
        means = [self.trainer.callback_metrics[f"index/dataloader_idx_{number}"].item() for number in (0, 1)]
        note(validated=indices, means=means, epoch=self.current_epoch)


if __name__ == "__main__":
    callbacks = [Swapping(), CountsSamples(), ThroughputMonitor(lambda batch: len(batch[2]))]
    options = {"accelerator": "cpu", "max_epochs": 4, "num_sanity_val_steps": 0, "log_every_n_steps": 5}
    strategy = ElCheStrategy(pacing={"window": 2})
    trainer = L.Trainer(strategy=strategy, callbacks=callbacks, logger=CSVLogger(".", "logs"), **options)
    trainer.fit(Model(), loader(SAMPLES), [loader(size) for size in VALIDATION])
