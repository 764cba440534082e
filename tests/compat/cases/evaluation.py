"""Evaluation is on DDP's shards wherever the user's code could notice."""

import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchmetrics import CatMetric, Metric

from tests.compat.kit import Net, case, everyone, loader

KEPT = []


class Scoring(Net):
    """It only logs and uses torchmetrics. `validations` has each one's batches on this rank, samples and mean."""

    def __init__(self, notice=lambda module, batch: None):
        super().__init__(norm=False)
        self.indices, self.validations, self.notice = CatMetric(), [], notice
        self.outputs, self.count, self.table = {"indices": []}, 0, torch.zeros(3)

    def validation_step(self, batch):
        self.indices.update(batch[2])
        self.log("index", batch[2].float().mean(), batch_size=len(batch[2]))
        self.log("step_index", batch[2].float().mean(), on_step=True, sync_dist=True)
        self.notice(self, batch)

    def on_validation_epoch_end(self):
        samples = sorted(self.indices.compute().long().tolist())
        self.validations.append([self.trainer.num_val_batches[0], samples])
        self.indices.reset()


@case(ddp=False)
def later_validations_go_by_speed(kit):
    callbacks = ModelCheckpoint(monitor="index"), EarlyStopping("index", patience=9)
    model = Scoring(lambda module, batch: time.sleep(0.1 * (kit.windowed and module.global_rank == 0)))
    kit.fit(model, *callbacks, train=loader(8), val=loader(61), num_sanity_val_steps=1, max_epochs=2)
    (_, padded), (batches, samples) = kit.model.validations[1:]
    assert padded == sorted([*range(61), *range(-61 % kit.ranks)])
    if not kit.windowed:
        assert samples == padded
        return
    assert samples == list(range(61)) and kit.last.callback_metrics["index"] == pytest.approx(30)
    assert (counts := everyone(batches))[0] < counts[1] / 2


class Keeping(Scoring):
    def on_validation_batch_end(self, outputs, batch, batch_idx):
        KEPT.append(batch)


@case
def validations_that_could_notice_stay_on_ddps_shards(kit):
    notices = [
        lambda module, batch: module.outputs["indices"].append(batch[2]),
        lambda module, batch: setattr(module, "count", module.count + 1),
        lambda module, batch: module.table.add_(1),
        lambda module, batch: len(module.trainer.val_dataloaders.sampler),
        lambda module, batch: module.trainer.strategy.barrier(),
        lambda module, batch: module.log("total", 1.0, reduce_fx="sum"),
    ]
    results = []
    for model in (*map(Scoring, notices), Keeping(), Scoring()):
        elche = {"pacing": {"share_evaluation": False if len(results) > len(notices) else None}}
        kit.fit(model, train=loader(8), val=loader(25), elche=elche)
        results.append(model.validations)
    return results


@case(ddp=False)
def a_collective_that_comes_later_is_refused(kit):
    class Late(Scoring):
        def on_validation_end(self):
            if self.current_epoch == 1:
                self.gathered = self.all_gather(torch.ones(1))

    if kit.windowed:
        with pytest.raises(RuntimeError, match=r"all_gather was called in an evaluation.*share_evaluation=False"):
            kit.fit(Late(), train=loader(8))
    kit.fit(Late(), train=loader(8), elche={"pacing": {"share_evaluation": True}})
    assert len(kit.model.gathered) == kit.ranks and kit.model.validations[0][1] == list(range(21))


@case
def no_evaluation_hook_runs_twice(kit):
    class Gathering(L.Callback):
        def __init__(self):
            self.calls, self.count = [], 0

        def on_validation_start(self, trainer, module):
            self.calls.append("start")

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.count += len(batch[2])

        def on_validation_epoch_end(self, trainer, module):
            self.calls.append(module.all_gather(torch.tensor(self.count)).tolist())

    kit.fit(Net(), gathering := Gathering(), train=loader(8))
    return gathering.calls


class Pairs(Metric):
    """Gathers one of two lists itself, as MeanAveragePrecision does with its masks."""

    def __init__(self):
        super().__init__()
        self.add_state("numbers", [], dist_reduce_fx=None)
        self.names = []

    def update(self, numbers):
        self.numbers.append(numbers)
        self.names.append(str(numbers.tolist()))

    def _sync_dist(self, *args, **kwargs):
        super()._sync_dist(*args, **kwargs)
        self.gathered = [name for row in zip(*everyone(self.names), strict=False) for name in row]

    def compute(self):
        return [[numbers.tolist(), name] for numbers, name in zip(self.numbers, self.gathered, strict=True)]


@case
def a_metric_with_its_own_sync(kit):
    class Pairing(Net):
        def validation_step(self, batch):
            self.pairs.update(batch[2])

        def on_validation_epoch_end(self):
            self.values.append(self.pairs.compute())

    class InTraining(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.pairs.update(batch[2])

        def on_train_epoch_end(self):
            self.pairs.compute()

    model, training = Pairing(), InTraining()
    model.pairs, model.values, training.pairs = Pairs(), [], Pairs()
    kit.fit(model, train=loader(8))
    if kit.windowed:
        with pytest.raises(RuntimeError, match=r"Pairs syncs some of its state itself.*have made \[\d+, \d+"):
            kit.fit(training, elche=kit.uneven())
    return model.values
