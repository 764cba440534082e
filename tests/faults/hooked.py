"""A script that can be stopped in any hook: `python -m tests.faults.hooked JSON`.

Its validation scores follow from the step alone, so every run of it must end with the same `ending.json`.
The JSON may have a "stop": {"owner": ..., "hook": ..., "count": which call of it, "how": one of HOWS}.
"""

import csv
import inspect
import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.core import hooks
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau, StepLR
from torchmetrics import SumMetric

from lightning_flodl import ElCheStrategy
from tests.compat.kit import Counting, loader, sgd

SPEC = json.loads(sys.argv[1]) if __name__ == "__main__" else {}
STOP = SPEC.get("stop", {})
FIRST_RANK = int(os.environ.get("RANK", 0))
SAMPLES, EPOCHS, STEPS_PER_EPOCH = 64, 6, 8
# With a validation every four steps. The best comes at an epoch's end, and EarlyStopping ends the fit at step 32.
SCORES = {4: 5.0, 8: 4.0, 12: 4.5, 16: 1.0, 20: 2.0, 24: 3.0, 28: 1.5, 32: 6.0}
calls = Counter()


def hooks_of(*kinds):
    found = (vars(kind).items() for kind in kinds)
    return {name for members in found for name, each in members if inspect.isfunction(each) and name[0] != "_"}


# Lightning keeps a module's hooks in three classes, and its steps in the module's own.
MODULE_HOOKS = hooks_of(hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks) | {
    name
    for name in hooks_of(L.LightningModule)
    if name.endswith(("_step", "backward", "zero_grad")) or name.startswith("configure_")
}
CALLBACK_HOOKS = hooks_of(L.Callback)


def kill_all():
    """Rank 0 kills the others before itself, so that none lives to save."""
    for path in Path("pids").iterdir():
        if int(path.name) != os.getpid():
            os.kill(int(path.name), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(int(Path("launcher").read_text()), signal.SIGTERM)
    time.sleep(0.5)


def cut_power():
    os.kill(int(Path("launcher").read_text()), signal.SIGKILL)
    os.kill(os.getppid(), signal.SIGKILL)
    kill_all()


def fail():
    raise ZeroDivisionError("on purpose")


HOWS = {
    "sigterm": terminate,
    "kill rank 0": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill all": kill_all,
    "power cut": cut_power,
    "exception": fail,
}


def with_stop(owner, name, stock):
    """The hook stops the run after its own work, which the resume must then neither lose nor do twice."""

    def hook(self, *args, **kwargs):
        result = stock(self, *args, **kwargs)
        calls[f"{owner}.{name}"] += 1
        is_due = (owner, name, calls[f"{owner}.{name}"]) == tuple(map(STOP.get, ("owner", "hook", "count")))
        if is_due and FIRST_RANK == 0:
            Path("fired").touch()
            HOWS[STOP["how"]]()
        return result

    hook.__signature__ = inspect.signature(stock)
    return hook


def with_stops(owner, names):
    def decorate(kind):
        for name in names:
            setattr(kind, name, with_stop(owner, name, getattr(kind, name)))
        return kind

    return decorate


def wanted(names):
    """Lightning refuses or changes course if some hooks are there at all, so those of other calls are left out."""
    other_calls = ("test", "predict", "sharded")
    return {name for name in names if not any(word in name for word in other_calls)}


@with_stops("module", wanted(MODULE_HOOKS))
class Model(Counting):
    def __init__(self):
        super().__init__(SAMPLES, EPOCHS)
        self.outputs, self.rows = [], SumMetric()
        self.register_buffer("begun", torch.zeros((), dtype=torch.long))

    def train_dataloader(self):
        return loader(SAMPLES, shuffle=True)

    def val_dataloader(self):
        return loader(16)

    def on_train_epoch_start(self):
        """It sets what no checkpoint holds, and changes what one does hold."""
        self.annealed = self.current_epoch
        self.begun += 1
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.95

    def training_step(self, batch, batch_idx):
        assert self.annealed == self.current_epoch
        self.outputs.append(torch.ones(1))
        self.rows.update(len(batch[2]))
        self.by_hand.step()
        self.log("trained", 1.0, on_step=False, on_epoch=True, sync_dist=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("score", SCORES.get(self.global_step, 9.0), sync_dist=True)

    def on_train_epoch_end(self):
        # Both fail on an epoch that seems to have had no batches.
        assert torch.cat(self.outputs).numel() and self.rows.compute() > 0
        self.outputs.clear()
        self.rows.reset()

    def configure_optimizers(self):
        optimizer = sgd(self)
        self.plateau = ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        self.by_epoch = StepLR(optimizer, 1, 0.9)
        self.by_hand = ExponentialLR(optimizer, 0.999)
        by_step = {"scheduler": StepLR(optimizer, 1, 0.99), "interval": "step"}
        return [optimizer], [{"scheduler": self.plateau, "monitor": "score"}, self.by_epoch, by_step]


@with_stops("callback", wanted(CALLBACK_HOOKS))
class Tally(L.Callback):
    """Counts the hooks that every rank runs once for each event of the fit."""

    def __init__(self):
        self.counts = Counter()

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = Counter(state)


def count(name):
    stock = getattr(Tally, name)

    def hook(self, *args):
        self.counts[name] += 1
        stock(self, *args)

    setattr(Tally, name, hook)


for each in CALLBACK_HOOKS:
    if each.startswith(("on_train", "on_validation", "on_sanity", "on_fit")) and "batch" not in each:
        count(each)


def state_of(callback):
    def short(value):
        if isinstance(value, dict):
            return {short(key): short(each) for key, each in value.items()}
        return value.item() if isinstance(value, torch.Tensor) else value

    return json.loads(json.dumps(short(callback.state_dict())).replace(os.getcwd(), ""))


def main():
    L.seed_everything(0, verbose=False)
    Path("pids").mkdir(exist_ok=True)
    Path("pids", str(os.getpid())).touch()
    callbacks = [
        Tally(),
        EarlyStopping("score", patience=4),
        ModelCheckpoint(filename="{step}", monitor="score", save_top_k=2, save_last=True),
        ModelCheckpoint(filename="epoch-{epoch}", monitor="trained", save_top_k=-1, save_on_train_epoch_end=True),
        ModelCheckpoint(filename="every-{step}", every_n_train_steps=6, save_weights_only=True),
    ]
    trainer = L.Trainer(
        accelerator="auto",
        strategy=ElCheStrategy(SPEC.get("mode", "cpu_cadence")),
        callbacks=callbacks,
        logger=CSVLogger("."),
        max_epochs=EPOCHS,
        val_check_interval=4,
        log_every_n_steps=2,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model()
    trainer.fit(model)
    if trainer.is_global_zero:
        with open(Path(trainer.logger.log_dir, "metrics.csv"), newline="") as file:
            scores = [[row["step"], row["score"]] for row in csv.DictReader(file) if row["score"]]
        ending = {
            "step": trainer.global_step,
            "samples": model.counts,
            "callbacks": [state_of(callback) for callback in callbacks],
            "files": sorted(str(path) for path in Path("lightning_logs").rglob("*.ckpt")),
            "folders": sorted(path.name for path in Path("lightning_logs").iterdir()),
            "plateau": [model.plateau.last_epoch, model.plateau.best, model.plateau.num_bad_epochs],
            "epochs scheduled": model.by_epoch.last_epoch,
            "steps scheduled by hand": model.by_hand.last_epoch,
            "epochs begun": int(model.begun),
            "rate": round(trainer.optimizers[0].param_groups[0]["lr"], 12),
            "logged scores": scores,
        }
        Path("ending.json").write_text(json.dumps(ending))
        Path("calls.json").write_text(json.dumps(calls))


if __name__ == "__main__":
    main()
