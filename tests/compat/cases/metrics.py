"""`self.log`, torchmetrics, and evaluation shared out by speed."""

import time

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torchmetrics import CatMetric, MeanMetric, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from tests.compat.kit import Net, case, dataset, everyone, loader

ALWAYS = {"pacing": {"share_evaluation": True}}


@case
def epoch_values(kit):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            for reduction in ("mean", "sum", "max", "min"):
                value = getattr(batch[2].float(), reduction)()
                self.log(reduction, value, on_step=False, on_epoch=True, sync_dist=True, reduce_fx=reduction)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.log("rank", float(self.global_rank), sync_dist=True)

    kit.fit(Logging(norm=False), train=loader(90), elche=kit.uneven())
    values = [float(kit.last.callback_metrics[name]) for name in ("mean", "sum", "max", "min", "rank")]
    assert values == pytest.approx([44.5, 4005, 89, 0, (kit.ranks - 1) / 2])
    return [round(value, 3) for value in values]


@case(ddp=False)
def keys_that_only_some_ranks_log(kit):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log(f"train{self.global_rank}", float(self.global_rank), on_step=False, on_epoch=True, sync_dist=True)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch):
            self.log(f"val{self.global_rank}", float(self.global_rank), sync_dist=True)

    kit.fit(Logging())
    values = kit.last.callback_metrics
    assert all(values[f"{stage}{rank}"] == rank for stage in ("train", "val") for rank in range(kit.ranks))


@case(ddp=False)
def torchmetrics_equal_one_process(kit):
    class Measuring(Net):
        def __init__(self):
            super().__init__(norm=False)
            self.mean, self.seen, self.auroc, self.total = MeanMetric(), CatMetric(), BinaryAUROC(), SumMetric()

        def training_step(self, batch, batch_idx):
            self.mean.update(batch[2].float())
            self.seen.update(batch[2].float())
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.indices = sorted(self.seen.compute().flatten().tolist())
            self.seen.reset()

        def validation_step(self, batch):
            self.auroc.update(batch[0][:, 0].sigmoid(), (batch[1][:, 0] > 0).long())
            self.log("auroc", self.auroc)

    # The sync modes keep DDP's padding, so they get sizes that need none.
    for train, val in ((83, 41), (1, 17)) if kit.windowed else ((84, 42),):
        kit.fit(Measuring(), train=loader(train), val=loader(val), num_sanity_val_steps=1, elche=kit.uneven())
        x, y, _ = dataset(val).tensors
        assert kit.model.indices == list(range(train))
        assert kit.last.callback_metrics["mean"] == (train - 1) / 2
        x, y = x.to(kit.last.strategy.root_device), y.to(kit.last.strategy.root_device)
        assert kit.last.callback_metrics["auroc"].item() == binary_auroc(x[:, 0].sigmoid(), (y[:, 0] > 0).long()).item()


# For a batch on rank 0, where a case needs it to be the slower one even if the machine holds the other rank up.
MUCH_SLOWER = 0.2


class Evaluating(Net):
    def __init__(self, rank_0_seconds=0.02):
        super().__init__()
        self.rank_0_seconds = rank_0_seconds
        self.seen = []

    def test_step(self, batch, batch_idx=0, dataloader_idx=0):
        time.sleep(self.rank_0_seconds if self.global_rank == 0 else 0.001)
        self.seen += batch[2].tolist()
        self.log("index", batch[2].float().mean(), batch_size=len(batch[2]))

    validation_step = test_step

    def predict_step(self, batch):
        time.sleep(self.rank_0_seconds if self.global_rank == 0 else 0.001)
        return batch[2]


@case(ddp=False)
def evaluation_is_shared_by_speed(kit):
    model = Evaluating(MUCH_SLOWER)
    results = kit.trainer(elche=ALWAYS).test(model, [loader(203), loader(12)], verbose=False)
    seen = everyone(model.seen)
    assert sorted(index for each in seen for index in each) == sorted([*range(203), *range(12)])
    assert len(seen[0]) < len(seen[1]) / 2
    assert [round(value, 3) for result in results for value in result.values()] == [101, 5.5]


@case
def evaluation_with_its_own_collectives(kit):
    class Gathering(Evaluating):
        def on_test_epoch_end(self):
            self.gathered = self.all_gather(torch.tensor(self.seen)).tolist()

    class InStep(Evaluating):
        def test_step(self, batch):
            self.seen.append(self.all_gather(batch[2]).tolist())

    gathering, in_step = Gathering(), InStep()
    for model in (gathering, in_step):
        kit.trainer().test(model, loader(21), verbose=False)
    return [gathering.gathered, in_step.seen]


@case
def predict(kit):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.pairs = [
                pair
                for each in zip(predictions, batch_indices[0], strict=True)
                for pair in zip(each[0].tolist(), each[1], strict=True)
            ]

    writer = Writer("epoch")
    kit.trainer(writer, elche=ALWAYS).predict(Evaluating(MUCH_SLOWER if kit.windowed else 0), loader(203))
    pairs = everyone(writer.pairs)
    assert sorted(pair for each in pairs for pair in each) == [(index, index) for index in range(203)]
    assert not kit.windowed or len(pairs[0]) < len(pairs[1]) / 2
    return [batch.tolist() for batch in kit.trainer().predict(Evaluating(), loader(21))]
