"""The guard's seeded runs on one cohort: `train.py COHORT FOLDER`. Old code runs it too: use public names only."""

import hashlib
import json
import logging
import sys
import warnings
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_flodl
from lightning_flodl import Averaging, ElCheStrategy, Pacing

RANKS = 3  # The sum of two is the same in any order.
MODES = ("cpu_sync", "nccl_sync", "cpu_cadence", "nccl_cadence", "cpu_async")
RULES = ("mean", "restore", "nesterov", "slowmo")
# Each run is a mode, the options of Averaging, and those of the Trainer.
RUNS = {
    "local": [
        *((mode, {"outer": rule}, {}) for mode in MODES for rule in RULES),
        *((mode, {"outer": "nesterov"}, {"accumulate_grad_batches": 2}) for mode in MODES),
        ("cpu_cadence", {"outer": "slowmo"}, {"precision": "bf16-true"}),
        ("nccl_cadence", {"outer": "restore"}, {"precision": "bf16-true"}),
        ("cpu_cadence", {"outer": "restore", "gamma": 0.5}, {"precision": "64-true"}),
        ("nccl_cadence", {"outer": "slowmo", "gamma": 0.5}, {"precision": "64-true"}),
    ],
    "hosts": [
        ("cpu_sync", {"outer": "mean"}, {}),
        ("cpu_cadence", {"outer": "restore"}, {}),
        ("cpu_cadence", {"outer": "nesterov", "wire_dtype": "bfloat16"}, {}),
        ("cpu_async", {"outer": "slowmo"}, {}),
        ("nccl_cadence", {"outer": "nesterov"}, {}),
    ],
}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def loader(size, **options):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True).sin()), 4, **options)


def fit(mode, averaging, options):
    L.seed_everything(0, verbose=False)
    ahead = 0 if mode == "cpu_async" else None
    pacing = None if mode.endswith("_sync") else Pacing(window=2, ratios=[2.5, 1, 1.5], max_overshoot=ahead)
    trainer = L.Trainer(
        strategy=ElCheStrategy(mode, pacing=pacing, averaging=Averaging(**averaging)),
        accelerator="cpu",
        devices=RANKS if sys.argv[1] == "local" else "auto",
        max_epochs=2,
        val_check_interval=6,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    # An epoch's last window has a step for each rank anyway. Release 0.2.0 did not see to that.
    samples = 166 * trainer.accumulate_grad_batches
    trainer.fit(model := Model(), loader(samples, shuffle=True), loader(22))
    state = model.state_dict().values()
    assert all(tensor.isfinite().all() for tensor in state), "NaN would equal NaN, and hide a difference"
    bits = b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in state)
    return trainer.global_rank, hashlib.sha256(bits).hexdigest()[:16]


def main(cohort, folder):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    hashes = {}
    for mode, averaging, options in RUNS[cohort]:
        name = " ".join([cohort, mode, *(f"{key}={value}" for key, value in (averaging | options).items())])
        print(name, flush=True)
        rank, hashes[name] = fit(mode, averaging, options)
    Path(folder, f"{cohort}.{rank}.json").write_text(json.dumps({"code": lightning_flodl.__file__, "hashes": hashes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
