"""What cannot be honoured."""

import pytest
import torch

from lightning_flodl import RunAborted
from tests.compat.kit import ON_GPU, Net, case, everyone, loader

SHORT = {"val": None, "max_epochs": 1}


@case(ddp=False)
def sync_batchnorm(kit):
    class Frozen(Net):
        def on_train_epoch_start(self):
            self.net[1].eval()

    for model in (Net(norm=False), Frozen()):
        assert kit.fit(model, sync_batchnorm=True, train=loader(16), **SHORT)[-1][2] == 2
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(Net())
    for model, options, wish in (
        (Net(), {"sync_batchnorm": True}, "sync_batchnorm=True"),
        (converted, {}, "SyncBatchNorm"),
    ):
        if ON_GPU and not kit.windowed:
            kit.fit(model, train=loader(16), **options, **SHORT)
            assert model.net[1].running_mean.abs().sum() > 0
            continue
        with pytest.raises((ValueError, RunAborted), match=f"{wish} cannot be honoured for the layer 'net.1'"):
            kit.fit(model, **options)
        assert model.net[1].num_batches_tracked == 0


class Logging(Net):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def training_step(self, batch, batch_idx):
        self.log("rank", self.global_rank + 1.0, sync_dist=True, **self.options)
        return super().training_step(batch, batch_idx)


@case(ddp=False)
def sync_dist_on_a_step(kit):
    def logged(**options):
        kit.fit(Logging(**options), train=loader(48), elche=kit.uneven(), **SHORT)
        return kit.last.callback_metrics["rank"]

    assert logged() == (kit.last.global_rank + 1 if kit.windowed else 1.5)
    assert logged(reduce_fx="max", on_step=False, on_epoch=True) == 2
    for reduction, value in (("sum", 3), ("max", 2)):
        if not kit.windowed:
            assert logged(reduce_fx=reduction) == value
            continue
        with pytest.raises((ValueError, RunAborted), match=f'reduce_fx="{reduction}"\\) has no value on a step'):
            logged(reduce_fx=reduction)


@case
def sums_on_validation_steps(kit):
    class Summing(Net):
        def validation_step(self, batch, batch_idx):
            self.log("rows", float(len(batch[0])), sync_dist=True, reduce_fx="sum", on_step=True)

        def on_validation_end(self):
            totals.append(self.trainer.callback_metrics["rows_epoch"].item())

    totals = []
    kit.fit(Summing(), train=loader(16), max_epochs=3)
    return everyone(totals)
