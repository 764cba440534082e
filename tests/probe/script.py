"""A script that saves and logs wherever it can: `python tests/probe/script.py JSON`. Lists in that go by rank."""

import atexit
import json
import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset

from lightning_flodl import ElCheStrategy, Shards
from lightning_flodl.engine.lifecycle import devices

SPEC, RANK = json.loads(sys.argv[1]), int(os.environ["RANK"])
SAMPLES, BATCH = SPEC.get("samples", 320), 8


def own(key, default=None):
    return SPEC[key][RANK] if key in SPEC else default


def note(what):
    with open(SPEC["notes"], "a") as file:
        file.write(f"{RANK} {what}\n")


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.lr, self.weights = 0.1, torch.nn.Parameter(torch.rand(SPEC.get("values", 100)))
        self.automatic_optimization = not SPEC.get("manual")

    def training_step(self, batch, batch_idx):
        if len(batch) > own("fits", BATCH):
            note(f"oom {len(batch)}")
            raise torch.OutOfMemoryError("CUDA out of memory")
        if own("hungry"):
            torch.cuda.set_per_process_memory_fraction(3 * 2**28 / torch.cuda.mem_get_info()[1])
            torch.empty(len(batch), 2**28, dtype=torch.uint8, device=self.device)
        if self.global_step >= own("crashes", sys.maxsize):
            raise ZeroDivisionError("on purpose")
        if self.global_step >= own("terminated", sys.maxsize):
            note("terminated")
            signal.raise_signal(signal.SIGTERM)
        if SPEC.get("takes_turns") and self.global_step % 2:
            note("its other turn")
        note("step")
        time.sleep(own("seconds", 0.05) * len(batch) / BATCH)
        self.log("loss", loss := self.weights[:100].square().mean())
        self.logger.experiment.log_metrics({"by_hand": 1.0})
        if SPEC.get("gathers"):
            self.all_gather(loss.detach())
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch):
        note("validation")
        self.log("val", self.weights.mean())

    def on_train_batch_end(self, *_):
        self.trainer.save_checkpoint("by_hand.ckpt")
        Path(self.trainer.log_dir, "beside.txt").write_text("new")

    def on_train_epoch_end(self):
        torch.save(self.state_dict(), "epoch.pt")

    def on_train_end(self):
        note("went on")

    def on_fit_end(self):
        note("went on")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        if SPEC.get("one_cycle"):
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val", "interval": "step"}}


class Own(IterableDataset):
    def __len__(self):
        return SAMPLES // int(os.environ["WORLD_SIZE"])

    def __iter__(self):
        return iter(range(len(self)))


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(range(BATCH * own("batches")))


def loader():
    if SPEC.get("data") == "once":
        return (torch.zeros(BATCH) for _ in range(own("batches")))
    data = {"list": range(SAMPLES), "stream": Own(), "unsized": Unsized(), "shards": Shards([SAMPLES // 8] * 8, range)}
    return DataLoader(data[SPEC.get("data", "list")], BATCH, **SPEC.get("loader", {}))


def main():
    print("the script prints this")
    atexit.register(note, "went on")
    signal.signal(signal.SIGTERM, lambda *_: note("went on"))
    if own("old_card"):
        devices.problem_with = lambda _: "The mock card cannot be driven."
    saver = ModelCheckpoint("checkpoints", "old", every_n_train_steps=7, save_last=True, enable_version_counter=False)
    logger = CSVLogger("logs", "", "old")
    logger.log_hyperparams({"early": True})
    trainer = L.Trainer(
        strategy=ElCheStrategy(**{"run_dir": "run", **SPEC.get("strategy", {})}),
        callbacks=[saver, OnExceptionCheckpoint("checkpoints"), EarlyStopping("val")],
        logger=logger,
        profiler=L.pytorch.profilers.SimpleProfiler("logs", "profile"),
        log_every_n_steps=1,
        **{"accelerator": "cpu", "max_epochs": 1000, "min_epochs": 500, **SPEC.get("trainer", {})},
    )
    model, held_out = Model(), DataLoader(range(SAMPLES), BATCH)
    if SPEC.get("validates"):
        note(f"validated {sorted(trainer.validate(model, held_out, verbose=False)[0])}")
    try:
        if SPEC.get("tunes"):
            Tuner(trainer).lr_find(model, loader(), held_out)
        trainer.fit(model, loader(), held_out, ckpt_path="checkpoints/last.ckpt")
    finally:
        note("went on")


if __name__ == "__main__":
    main()
