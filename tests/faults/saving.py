"""Scripts for test_saving.py: `python -m tests.faults.saving NAME`."""

import errno
import json
import os
import signal
import sys
import time
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.optim import lr_scheduler

from lightning_flodl import ElCheStrategy, RunAborted
from tests.compat.kit import Net, loader, sgd

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Stopped(Net):
    def on_train_batch_end(self, *_):
        if self.global_step == 3 and not self.trainer.ckpt_path:
            os.kill(os.getpid(), signal.SIGTERM)


def trainer(save_path, **options):
    strategy = ElCheStrategy(run_dir="run", resilience={"save_path": save_path})
    return L.Trainer(strategy=strategy, devices=2, max_epochs=3, limit_val_batches=0, **QUIET | options)


def stop(save_path, *callbacks, **options):
    with pytest.raises(RunAborted, match="SIGTERM") as caught:
        trainer(save_path, callbacks=list(callbacks), **options).fit(Stopped(), loader(400))
    return caught.value.checkpoint


def targets():
    class Spoiling(L.Callback):
        def on_train_start(self, *_):
            Path("taken").mkdir(exist_ok=True)

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            time.sleep(0.5)
            if "full" in path:
                raise OSError(errno.ENOSPC, "No space left on device")
            super().save_checkpoint(checkpoint | {"through": "the plugin"}, path)

    for path in (".", "new/", f"{__file__}/below.ckpt", "x" * 300 + "/a.ckpt", "nosuch://bucket/a.ckpt"):
        with pytest.raises((ValueError, RunAborted), match=r"save_path=.* cannot be written"):
            trainer(path).fit(Net(), loader())
    odd = "caf\udce9 \n" + "x" * 240 + ".ckpt"
    default = str(Path("run/shutdown.ckpt").absolute())
    assert stop(odd) == stop(f"file://{Path(odd).absolute()}") == str(Path(odd).absolute())
    trainer(None).fit(Stopped(), loader(400), ckpt_path=odd)
    assert stop("taken", Spoiling()) == default
    assert stop("full.ckpt", plugins=[AsyncCheckpointIO(Slow())]) == default
    assert torch.load(default)["through"] == "the plugin"
    assert stop("memory://bucket/stop.ckpt") == "memory://bucket/stop.ckpt" and not list(Path().glob("memory*"))
    if torch.distributed.get_rank() == 0:
        assert json.loads(fsspec.filesystem("memory").cat("bucket/stop.ckpt.meta.json"))["reason"] == "sigterm"


def rates(kind, resumed):
    """Notes the rate of each step. Unless `resumed`, every rank dies at step 50."""

    class Scheduled(Net):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            with open(f"{kind}-{resumed}.jsonl", "a") as file:
                file.write(json.dumps([self.global_step, optimizer.param_groups[0]["lr"]]) + "\n")
            if resumed == "no" and self.global_step >= 50:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.automatic_optimization:
                return self.loss(batch)
            optimizer.step()
            self.lr_schedulers()[0].step()
            return None

        def on_train_epoch_end(self):
            self.log("flat", 1.0)
            if not self.automatic_optimization:
                self.lr_schedulers()[1].step(1.0)

        def configure_optimizers(self):
            optimizer = sgd(self, np.float64(0.01))
            decay = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}
            plateau = {
                "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
                "monitor": "flat",
            }
            return [optimizer], [decay, plateau]

    model = Scheduled()
    model.automatic_optimization = kind == "automatic"
    strategy = ElCheStrategy(pacing={"window": 2, "ratios": [1, 1]})
    L.Trainer(strategy=strategy, max_epochs=4, limit_val_batches=0, **QUIET).fit(model, loader(160))


def best():
    """Each host has a `disk` of its own. Rank 0's goes with its host in the fourth epoch."""

    class Scoring(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 3 and self.global_rank == 0 and self.trainer.world_size == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        def on_train_epoch_end(self):
            self.log("score", [3.0, 1.0, 4.0, 2.0][self.current_epoch])
            self.biases.append(self.net[2].bias.item())

        def test_step(self, batch):
            pass

    model, saver = Scoring(), ModelCheckpoint(None, "{epoch}", monitor="score", save_top_k=2)
    model.biases = []
    last = ModelCheckpoint(None, "third", every_n_epochs=3, save_last=True)
    options = QUIET | {"enable_checkpointing": True, "limit_val_batches": 0, "default_root_dir": "disk"}
    fitted = L.Trainer(strategy=ElCheStrategy(), max_epochs=4, callbacks=[saver, last], **options)
    fitted.fit(model, loader())
    for name, epoch in (("best", 1), ("last", 2)):
        fitted.test(model, loader(), ckpt_path=name, verbose=False)
        assert model.net[2].bias.item() == model.biases[epoch], name
    print("both resolve")


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    globals()[sys.argv[1]](*sys.argv[2:])
