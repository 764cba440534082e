"""Lightning's callbacks and loggers."""

import contextlib
import csv
import io
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import callbacks as c
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch.optim import lr_scheduler
from torch.optim.swa_utils import get_ema_avg_fn

from lightning_flodl import RunAborted
from tests.compat.kit import Counting, Net, StopWhen, case, everyone, loader, scheduled


class Scripted(Net):
    """Its validation metric depends on the clock alone, so DDP makes the same decisions."""

    def validation_step(self, batch):
        self.log("val", float(abs(self.current_epoch - 2)), sync_dist=True)


@case
def checkpoint_top_k(kit):
    saver = c.ModelCheckpoint(monitor="val", save_top_k=2, save_last=True)
    kit.fit(Scripted(), saver, max_epochs=4)
    return [kit.checkpoints(), saver.best_model_path.rpartition("/")[2]]


@case
def checkpoint_by_steps(kit):
    saver = c.ModelCheckpoint(every_n_train_steps=1, save_top_k=-1, monitor="loss")
    pacing = {"pacing": {"ratios": [1] + [50] * (kit.ranks - 1)}} if kit.windowed else {}  # Rank 0 is mostly idle.
    kit.fit(Net(), saver, max_epochs=1, elche=pacing)
    assert not kit.windowed or not all(report.steps[0] for report in kit.trace.reports)
    names = kit.checkpoints()
    saved = torch.load(kit.folder / "checkpoints" / "epoch=0-step=3.ckpt", weights_only=True)["loops"]["fit_loop"]
    optimizer = saved["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    return [
        names,
        optimizer,
        *(saved[key] for key in ("epoch_loop.batch_progress", "epoch_loop.state_dict", "epoch_progress")),
    ]


@case(ddp=False)
def checkpoint_by_time(kit):
    saver = c.ModelCheckpoint(train_time_interval=timedelta(seconds=0.05), save_top_k=-1)
    enough = StopWhen(lambda: len(list(kit.folder.rglob("*.ckpt"))) > 2)
    kit.fit(Net(), saver, enough, train=loader(4000), max_epochs=1)
    assert len(kit.checkpoints()) > 1


@case(ddp=False)
def checkpoint_on_exception(kit):
    class Buggy(Net):
        def on_train_batch_start(self, *_):
            if self.global_rank == 1 and self.current_epoch == 1:
                raise KeyError("on purpose")

    savers = c.ModelCheckpoint(save_on_exception=True, every_n_epochs=9), c.OnExceptionCheckpoint(kit.folder)
    with pytest.raises((RunAborted, KeyError)):
        kit.fit(Buggy(), *savers)
    kit.fit(max_epochs=1)  # The ranks meet again, so the files are written.
    names = kit.checkpoints()
    # Epoch 1 has had no average, so the state is that of epoch 0's last one, and the file is named for that.
    assert names == ["epoch=0-step=11.ckpt", "on_exception.ckpt", "shutdown.ckpt"], names


@case
def early_stopping(kit):
    return kit.fit(Scripted(), c.EarlyStopping("val", patience=2), max_epochs=20)


@case
def weight_averaging(kit):
    averager = c.WeightAveraging(avg_fn=get_ema_avg_fn(0.9))
    trace = kit.fit(Net(norm=False), averager, val_check_interval=5)
    assert kit.model.net[0].weight.equal(averager._average_model.module.net[0].weight.cpu())
    return {"all": [trace, int(averager._average_model.n_averaged)], "sync": kit.model.net[0].weight.flatten().tolist()}


@case
def stochastic_weight_averaging(kit):
    trace = kit.fit(Net(), c.StochasticWeightAveraging(0.02, swa_epoch_start=2, device=None), max_epochs=4)
    assert kit.model.net[1].num_batches_tracked > 0
    return trace


@case
def progress_bars(kit):
    class Watched(c.TQDMProgressBar):
        def on_train_epoch_end(self, trainer, module):
            self.ends = [self.train_progress_bar.n, self.train_progress_bar.total]

    bar, rich = Watched(), c.RichProgressBar()
    with contextlib.redirect_stdout(io.StringIO()):
        kit.fit(Net(), bar, enable_progress_bar=True, elche=kit.uneven())
        kit.fit(Net(), rich, enable_progress_bar=True, elche=kit.uneven())
    return [bar.ends, rich.progress.tasks[0].completed] if kit.last.is_global_zero else None


@case
def loggers(kit):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    table, board = CSVLogger(kit.folder, "csv"), TensorBoardLogger(kit.folder, "board")
    model = Net(scheduled(lambda optimizer, _: lr_scheduler.ExponentialLR(optimizer, 0.99), interval="step"))
    options = {"log_every_n_steps": 5, "val_check_interval": 10, "elche": kit.uneven()}
    kit.fit(model, c.LearningRateMonitor("step"), logger=[table, board], train=loader(240), **options)
    with open(f"{table.log_dir}/metrics.csv" if kit.last.is_global_zero else "/dev/null") as file:
        rows = list(csv.DictReader(file))
    if not rows:
        return None
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(steps)
    assert kit.ddp or any(row["elche/share_rank1"] for row in rows)
    events = EventAccumulator(board.log_dir).Reload()
    by_key = {key: [int(row["step"]) for row in rows if row[key]] for key in ("loss", "val", "lr-SGD")}
    return [by_key, [event.step for event in events.Scalars("loss")]]


@case(ddp=False)
def log_dir_and_saving_from_a_step(kit):
    class Saving(Net):
        asked = False

        def on_train_batch_end(self, *_):
            if self.global_step >= 4 and not self.asked and (self.global_rank == 1 or not kit.windowed):
                self.asked = True
                self.trainer.save_checkpoint(f"{self.trainer.log_dir}/mine.ckpt")

    kit.fit(Saving(), train=loader(400), max_epochs=1, logger=CSVLogger(kit.folder), elche=kit.uneven())
    saved = torch.load(kit.folder / "lightning_logs" / "version_0" / "mine.ckpt", weights_only=True)
    assert 4 <= saved["global_step"] < 25 and saved["elche"]["ledger"]["done"] <= 25 * kit.ranks
    kit.last.save_checkpoint(kit.folder / "after.ckpt")
    assert everyone(kit.last.log_dir) == [str(kit.folder / "lightning_logs" / "version_0")] * kit.ranks
    assert "after.ckpt" in kit.checkpoints()


@case(ddp=False)
def a_save_in_a_step_holds_what_the_module_held(kit):
    class Exporting(Counting):
        def on_train_batch_end(self, *_):
            if self.global_step == 17:
                path = kit.folder / f"{self.global_rank if kit.windowed else 0}.ckpt"
                trained = self.net[0].bias.data.clone()
                self.net[0].bias.data.fill_(42)
                self.trainer.save_checkpoint(path)
                self.net[0].bias.data.copy_(trained)
                self.saved = torch.load(path, weights_only=True)
                assert self.saved["state_dict"]["visits.rows"].equal(self.visits.rows)

    model, options = Exporting(200), {"train": loader(200), "val": None, "max_epochs": 1, "elche": kit.uneven()}
    whole = kit.fit(model, **options)
    assert model.saved["global_step"] == 17 and (model.saved["state_dict"]["net.0.bias"] == 42).all()
    assert model.counts == [1] * 200
    for name in kit.checkpoints():
        assert kit.fit(Counting(200), ckpt_path=kit.folder / name, **options) == whole
        assert kit.model.counts == [1] * 200


@case
def a_checkpoint_subclass_ends_every_batch(kit):
    class Gated(c.ModelCheckpoint):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            assert len(batch) == 3 and outputs["loss"] > 0
            self.batches.append(batch[2].tolist())
            if trainer.global_step == 7:
                trainer.save_checkpoint(kit.folder / "seven.ckpt")
            if trainer.global_step > 5:
                super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)

    saver = Gated(kit.folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    saver.batches = []
    kit.fit(Net(), saver, train=loader(128), max_epochs=1, elche=kit.uneven())
    return [kit.checkpoints(), sorted(batch for batches in everyone(saver.batches) for batch in batches)]


@case(ddp=False)
def spike_detection(kit):
    class Spiking(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * 0 + (1e6 if self.global_rank == 1 and batch_idx == 3 else 1)

    kit.folder.mkdir(exist_ok=True)
    with pytest.raises((RunAborted, TrainingSpikeException), match=r"[Ss]pike"):
        kit.fit(Spiking(), c.SpikeDetection(exclude_batches_path=kit.folder), elche=kit.uneven())


@case
def learning_rate_finder(kit):
    class Tunable(Net):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    model, trainer = Tunable(norm=False), kit.trainer()
    trainer.callbacks.remove(kit.trace)
    Tuner(trainer).lr_find(model, loader(), num_training=20)
    found = model.lr
    trainer.fit(model, loader())
    return [round(found, 9), trainer.global_step, isinstance(trainer, L.Trainer)]
