"""Trainers that share a process with the cohort's, and are no part of it."""

import json

import pytest

from lightning_flodl.core.options import STRATEGY_NAMES

SCRIPT = """
import json, os, threading, time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

QUIET = dict(accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False)
STOCK = (ModelCheckpoint.on_train_batch_end, Timer.on_train_batch_end, L.LightningModule.__setattr__)
found = {}


class Inner(BoringModel):
    def __init__(self):
        super().__init__()
        self.rows = SumMetric()

    def prepare_data(self):
        self.prepared = True

    def training_step(self, batch, batch_idx):
        self.rows.update(len(batch))
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        self.seen = [int(self.rows.compute()), dist.is_initialized(), self.trainer.world_size, self.prepared]


def fit_alone(name, **options):
    model, folder = Inner(), Path(f"{name}-{os.getpid()}")
    saver = ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1)
    data = DataLoader(torch.zeros(12, 32), 2)
    L.Trainer(devices=1, max_epochs=1, callbacks=[saver], **QUIET, **options).fit(model, data)
    timed = L.Trainer(devices=1, max_epochs=1, max_time={"microseconds": 1}, enable_checkpointing=False, **QUIET)
    timed.fit(Inner(), data)
    found[name] = [*model.seen, len(list(folder.glob("*.ckpt"))), timed.global_step]


class Outer(BoringModel):
    def on_train_batch_end(self, *_):
        if self.global_rank == 0 and not found:
            assert STOCK == (ModelCheckpoint.on_train_batch_end, Timer.on_train_batch_end, type(self).__setattr__)
            fit_alone("in a window", strategy="auto")
            fit_alone("by the variable")
            thread = threading.Thread(target=fit_alone, args=["on a thread"], kwargs={"strategy": "auto"})
            thread.start()
            while thread.is_alive():
                assert dist.is_initialized()
                time.sleep(0.001)


early = L.Trainer(devices=1, **QUIET)
model = Outer()
first = L.Trainer(max_epochs=1, limit_train_batches=8, **QUIET)
first.fit(model)
rows = DataLoader(torch.zeros(10, 32), 2)
trainers = (early, L.Trainer(devices=1, **QUIET), first, L.Trainer(devices=2, **QUIET))
predicted = [len(torch.cat(each.predict(model, rows))) for each in trainers]
Path(f"{first.global_rank}.json").write_text(json.dumps([found, predicted, L.Trainer(**QUIET).world_size]))
"""


def test_a_trainer_for_one_device_runs_on_its_own(processes):
    (processes.folder / "train.py").write_text(SCRIPT)
    options = ("--bind", "127.0.0.1", "--port", 0, "--devices", 2)
    processes.cli("launch", *options, "train.py", env={"PL_TRAINER_STRATEGY": "ddp_elche"}).succeeds()
    first, second = (json.loads((processes.folder / f"{rank}.json").read_text()) for rank in range(2))
    on_its_own = [12, False, 1, True, 3, 1]
    assert first == [dict.fromkeys(["in a window", "by the variable", "on a thread"], on_its_own), [10, 10, 10, 5], 2]
    assert second == [{}, [10, 10, 10, 5], 2]


@pytest.mark.parametrize(
    "name", [name for name in STRATEGY_NAMES if name.startswith("ddp_") and "nccl_async" not in name]
)
def test_names_for_libraries_that_look_for_ddp(name):
    from lightning import Trainer

    strategy = Trainer(accelerator="cpu", devices=2, strategy=name, logger=False).strategy
    assert strategy.mode == (name.removeprefix("ddp_elche").lstrip("_") or "cpu_cadence")
