"""Records projects of one size on one cohort: `python -m tests.differential.runner SYSTEM FOLDER SEED ...`."""

import json
import logging
import os
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import lightning as L
import torch

from lightning_flodl import ElCheStrategy
from tests.differential.loaders import loader
from tests.differential.projects import project

_STAGES = ("train", "validation", "test", "predict")
HOOKS = (
    *("setup", "teardown", "prepare_data", "configure_model", "on_save_checkpoint", "on_exception"),
    *(f"on_{what}_{when}" for what in ("fit", "sanity_check", *_STAGES) for when in ("start", "end")),
    *(f"on_{stage}_epoch_{when}" for stage in _STAGES for when in ("start", "end")),
    *(f"on_{stage}_model_eval" for stage in _STAGES[1:]),
)
# Outside the module and its callbacks, where it would count as outputs that they keep.
RECORD = {}


def note(name, trainer):
    RECORD["hooks"].append(f"{name} in epoch {trainer.current_epoch} at step {int(trainer.global_step)}")


def counters(trainer):
    loop = trainer.fit_loop.epoch_loop
    indices = (trainer.global_step, loop.batch_idx, loop.total_batch_idx, loop._batches_that_stepped)
    return [*map(int, indices), trainer.is_last_batch, round(trainer.optimizers[0].param_groups[0]["lr"], 10)]


class Tracing(L.Callback):
    """Notes every hook of a batch, with every counter."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        RECORD["trace"].append(["start", batch_idx, *counters(trainer)])

    def on_before_backward(self, trainer, *_):
        RECORD["trace"].append(["backward", *counters(trainer)])

    def on_before_optimizer_step(self, trainer, *_):
        RECORD["trace"].append(["step", *counters(trainer)])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        RECORD["trace"].append(["end", batch_idx, *counters(trainer)])


def noting(base):
    def hook(name):
        def noted(self, *arguments, **options):
            trainer = self.trainer if base is L.LightningModule else (*arguments, options.get("trainer"))[0]
            note(f"{base.__name__}.{name}", trainer)
            return getattr(base, name)(self, *arguments, **options)

        return noted

    return type(f"Noting{base.__name__}", (base,), {name: hook(name) for name in HOOKS if hasattr(base, name)})


class Module(noting(L.LightningModule)):
    def __init__(self, project):
        super().__init__()
        self.project, self.automatic_optimization = project, not project.manual
        self.weight, self.outputs = torch.nn.Parameter(torch.ones(())), []

    def configure_optimizers(self):
        note("configure_optimizers", self.trainer)
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        if self.project.counting == "hand scheduler":
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return optimizer

    def on_before_optimizer_step(self, optimizer):
        """What it records must be DDP's, however the batches are dealt."""
        step, group = self.global_step, optimizer.param_groups[0]
        match self.project.counting:
            case "round hook" if int(step) % 10 == 0 or step == 7:
                RECORD["counted"].append(int(step))
            case "warm-up" if step < 7:
                group["lr"] = 0.01 * (step + 1) / 7
            case "hand scheduler":
                self.schedule.step()
            case "turns":
                RECORD["counted"].append(int(step % 3))
            case "own counter":
                group["lr"] *= 0.99

    def on_train_end(self):
        super().on_train_end()
        # A warm-up that the end of the fit cuts short stands where each rank's last step has left it.
        if self.project.counting and (self.project.counting != "warm-up" or self.global_step >= 7):
            RECORD["counted"].append(round(self.trainer.optimizers[0].param_groups[0]["lr"], 10))

    def train_dataloader(self):
        note("train_dataloader", self.trainer)
        return loader(self.project.train)

    def val_dataloader(self):
        note("an evaluation's dataloader", self.trainer)
        return [loader(data) for data in self.project.evaluate]

    test_dataloader = val_dataloader

    def predict_dataloader(self):
        """Only here does Lightning keep a shuffle, which then draws from the global generator."""
        note("an evaluation's dataloader", self.trainer)
        kinds = [replace(data, sampler=data.sampler.replace("shuffle", "sequential")) for data in self.project.evaluate]
        return [loader(data) for data in kinds]

    def training_step(self, batch):
        time.sleep(0.002 * (self.global_rank == self.project.seed % 3))
        RECORD["epochs"].setdefault(self.current_epoch, []).append(batch.tolist())
        loss = self.weight * batch.float().mean()
        if self.project.manual:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.trainer.should_stop |= self.current_epoch == self.project.stop_after

    def on_validation_epoch_start(self):
        super().on_validation_epoch_start()
        self._begin("sanity check" if self.trainer.sanity_checking else self.trainer.state.fn.value)
        if self.project.habit == "reads the sampler":
            RECORD["first"] = [next(iter(each.sampler), None) for each in self.trainer.val_dataloaders]

    def on_test_epoch_start(self):
        super().on_test_epoch_start()
        self._begin("test")

    def on_predict_epoch_start(self):
        super().on_predict_epoch_start()
        self._begin("predict")

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        time.sleep(0.001 * (self.global_rank == self.project.seed % 3))
        RECORD["evaluations"][-1]["loaders"][dataloader_idx].append(batch.tolist())
        return batch.float().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", self.predict_step(batch, batch_idx, dataloader_idx), sync_dist=True)
        if self.project.habit == "keeps outputs":
            self.outputs.append(batch)

    test_step = validation_step

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.outputs.clear()
        if self.project.habit == "gathers":
            self.all_gather(torch.ones(1))

    def _begin(self, kind):
        RECORD["evaluations"].append({"kind": kind, "loaders": [[] for _ in self.project.evaluate]})


def run(project, system, folder):
    strategy = L.pytorch.strategies.DDPStrategy(process_group_backend="gloo")
    if system != "ddp":
        pacing = {"deal": project.deal}
        if project.ratios and not project.mode.endswith("_sync"):
            pacing |= {"window": 2, "ratios": project.ratios}
        elif project.deal == "samples":
            pacing |= {"ratios": project.ratios}
        strategy = ElCheStrategy(project.mode, pacing=pacing)
    savers = [] if project.checkpoints is None else [L.pytorch.callbacks.ModelCheckpoint(**project.checkpoints)]
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=project.ranks,
        default_root_dir=folder,
        callbacks=[noting(L.Callback)(), *[Tracing()] * project.is_in_step, *savers],
        logger=False,
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
        **project.trainer | ({} if project.evaluate else {"limit_val_batches": 0}),
    )
    module = Module(project)
    for call in project.calls:
        getattr(trainer, call)(module, **{"verbose": False} if call in ("validate", "test") else {})


def main(system, folder, *seeds):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for seed in map(int, seeds):
        L.seed_everything(seed, verbose=False)
        RECORD.update(hooks=[], trace=[], counted=[], epochs={}, evaluations=[], error=None)
        try:
            run(project(seed), system, Path(folder, str(seed)))
        except Exception as error:
            RECORD["error"] = f"{type(error).__name__}: {error}"
        draft = Path(folder, f"{seed}.{os.environ.get('LOCAL_RANK', 0)}.draft")
        draft.write_text(json.dumps(RECORD))
        draft.rename(draft.with_suffix(".json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
