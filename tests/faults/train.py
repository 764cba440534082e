"""A training script with scripted faults: `python -m tests.faults.train JSON`."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torchmetrics import CatMetric

from lightning_flodl import ElCheStrategy
from lightning_flodl.rank.reducer import Reducer
from tests.compat.kit import Counting, loader, scheduled
from tests.faults.scripted import EPOCHS, FIRST_RANK, OUT, SAMPLES, SPEC, VALIDATION, DiesWhenSaved, act, fire, note
from tests.support.counting import Visits, fingerprint


class Model(Counting):
    def __init__(self):
        super().__init__(
            SAMPLES, EPOCHS, scheduled(lambda opt, _: torch.optim.lr_scheduler.StepLR(opt, 1, 0.999), interval="step")
        )
        self.validated, self.outputs, self.steps = CatMetric(), [], 0
        self.visits = Visits(SAMPLES, EPOCHS, fenced=SPEC.get("fenced", True))
        if "ballast" in SPEC:
            self.ballast = torch.nn.Parameter(torch.rand(SPEC["ballast"]))
        if "backbone" in SPEC:
            self.backbone = torch.nn.Parameter(torch.full((2**20,), SPEC["backbone"]), requires_grad=False)
            self.teacher = torch.nn.Parameter(torch.zeros(99), requires_grad=False)

    def on_train_start(self):
        if "backbone" in SPEC:
            note(teacher=self.teacher.mean().item(), backbone=self.backbone.mean().item())

    def setup(self, stage):
        fire("setup")

    def training_step(self, batch, batch_idx):
        fire("step", self.global_step)
        if SPEC.get("deadly") in batch[2].tolist():
            note(fault="deadly")
            act("oom")
        if self.steps == 0 or time.time() - self.noted > 0.05:
            self.noted = time.time()
            note(step=self.global_step, ranks=self.trainer.world_size, rank=self.global_rank)
        self.steps += 1
        if "backbone" in SPEC:
            self.teacher.data.add_(1)
        if len(batch[2]) > SPEC.get("fits", {}).get(str(FIRST_RANK), 4):
            act("oom")
        if SPEC.get("hungry") == FIRST_RANK:
            torch.cuda.set_per_process_memory_fraction(3 * 2**28 / torch.cuda.mem_get_info()[1])
            torch.empty(len(batch[2]), 2**28, dtype=torch.uint8, device=self.device)
        if SPEC.get("prints"):
            print("x" * 40_000, flush=True)
        # Until the test lets go, training crawls, so that it is still going when a slow start-up has ended.
        time.sleep(0.25 if SPEC.get("hold") and not (OUT / "go").exists() else SPEC.get("sleep", 0.005))
        self.log("loss", loss := self.loss(batch))
        return loss + self.visits(batch[2], self.current_epoch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            fire("validation", self.global_step)
        self.validated.update(batch[2])
        self.outputs += batch[2].tolist()
        self.log("val", batch[2].float().mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        indices = sorted(self.validated.compute().flatten().long().tolist())
        if not self.trainer.sanity_checking:
            note(validated=indices, step=self.global_step, model=fingerprint(self), own=len(self.outputs))
        self.validated.reset()
        self.outputs.clear()

    def on_train_epoch_end(self):
        if SPEC.get("gather"):
            fire("collective")
            self.all_gather(torch.ones(1))

    def on_save_checkpoint(self, checkpoint):
        if SPEC.get("prints"):
            print("saving", flush=True)
        checkpoint["fuse"] = DiesWhenSaved(self.global_step)

    def on_load_checkpoint(self, checkpoint):
        if "cargo" in checkpoint:
            note(cargo=[each.max().item() for each in checkpoint["cargo"] if each.min() == each.max()])

    def on_train_end(self):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        note(end=self.global_step, counts=self.counts, model=fingerprint(self), steps=self.steps, lr=rate)


class Tallying(torch.optim.SGD):
    """An outer optimizer that goes to the mean, and counts its steps in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, 1.0)

    def step(self):
        state = self.state[self.param_groups[0]["params"][0]]
        state["steps"] = state.get("steps", 0) + 1
        note(outer_steps=state["steps"])
        super().step()


def die_in_a_reduce(model, trainer):
    """Once the snapshot is handed in, and before the average has come."""
    for kind in Reducer.__subclasses__():

        def wait(self, stock=kind.wait):
            if self.seeded:
                fire("reduce", model.global_step)
                if trainer.is_last_batch:
                    fire("last reduce")
            return stock(self)

        kind.wait = wait


def main():
    L.seed_everything(0, verbose=False)
    OUT.mkdir(exist_ok=True)
    outer = {"averaging": {"outer": Tallying}} if SPEC.get("own_outer") else {}
    strategy = ElCheStrategy(SPEC.get("mode", "cpu_cadence"), **SPEC.get("strategy", {}), **outer)
    saver = ModelCheckpoint(Path("checkpoints").absolute(), "{step}", every_n_train_steps=25, save_top_k=-1)
    options = {"accelerator": "cpu", "max_epochs": EPOCHS, "val_check_interval": 40, "log_every_n_steps": 5}
    if "requeue_signal" in SPEC:
        options["plugins"] = [SLURMEnvironment(requeue_signal=signal.Signals[SPEC["requeue_signal"]])]
    trainer = L.Trainer(
        strategy=strategy, callbacks=[saver], logger=CSVLogger(".", "logs"), **options | SPEC.get("trainer", {})
    )
    model = Model()
    die_in_a_reduce(model, trainer)
    note(arguments=sys.argv[2:], variable=os.environ.get("A_VARIABLE"))
    workers = {"num_workers": SPEC.get("workers", 0), "persistent_workers": SPEC.get("persistent", False)}
    train, held_out = (
        loader(SAMPLES, shuffle=True, **workers),
        loader(VALIDATION, **workers if SPEC.get("persistent") else {}),
    )
    trainer.fit(model, train, held_out, ckpt_path=SPEC.get("resume"))
    fire("after fit")


if __name__ == "__main__":
    main()
