"""A script of several Trainer calls, whose second stage starts from the first's best checkpoint, with Adam."""

import ctypes
import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_flodl import ElCheStrategy
from tests.compat.kit import loader
from tests.faults import train
from tests.faults.train import SAMPLES, SPEC, VALIDATION, note
from tests.support.counting import fingerprint


class Stage(train.Model):
    number = 1

    def training_step(self, batch, batch_idx):
        if self.number == 1:
            note(first_stage=os.getcwd())
            return self.loss(batch)
        if not self.steps:
            note(moments=[int(each["step"]) for each in self.trainer.optimizers[0].state.values()])
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters())


def trainer(name, **options):
    saver = ModelCheckpoint(filename=name + "-{step}", monitor="val", save_last=True)
    strategy = ElCheStrategy(SPEC.get("mode", "cpu_cadence"), **SPEC.get("strategy", {}))
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": name}
    return L.Trainer(accelerator="cpu", strategy=strategy, callbacks=[saver], max_epochs=1, **quiet, **options)


def main():
    ctypes.CDLL(None).prctl(4, 0)  # Not dumpable: /proc no longer shows its descriptors to others.
    L.seed_everything(0, verbose=False)
    (first := trainer("first", limit_train_batches=5)).fit(teacher := Stage(), loader(SAMPLES), loader(VALIDATION))
    model = Stage.load_from_checkpoint(first.checkpoint_callback.best_model_path, weights_only=False)
    note(
        between=first.validate(model, loader(VALIDATION), verbose=False),
        step_one=(first.global_step, fingerprint(teacher), first.strategy.broadcast(os.getpid())),
    )
    model.number = 2
    (second := trainer("second")).fit(model, loader(SAMPLES), loader(VALIDATION))
    saver, paths = second.checkpoint_callback, vars(second.checkpoint_callback).copy()
    second.validate(model, loader(VALIDATION), ckpt_path="last", verbose=False)
    assert (saver.best_model_path, saver.last_model_path) == (paths["best_model_path"], paths["last_model_path"])
    loaded = [
        Stage.load_from_checkpoint(path, weights_only=False) for path in (saver.best_model_path, saver.last_model_path)
    ]
    note(end=second.global_step, models=[fingerprint(each) for each in (model, *loaded)], steps=model.steps)


if __name__ == "__main__":
    main()
