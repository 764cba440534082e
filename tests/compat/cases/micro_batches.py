"""`micro_batch`: one rank steps each batch in pieces, and nothing else changes."""

from collections import Counter

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MeanMetric, MeanSquaredError

from lightning_flodl import ElCheStrategy
from tests.compat.kit import Counting, Net, case, dataset, everyone, loader, sgd


def small_card(kit, size=3):
    return {"micro_batch": [None] * (kit.ranks - 1) + [size]}


def is_small(kit, module):
    return not kit.ddp and module.global_rank == kit.ranks - 1


def time_major(samples):
    x, y, indices = default_collate(samples)
    return {"x": x.T, "y": y.T, "names": [f"sample {index}" for index in indices.tolist()]}


@case
def pieces_end_at_ddps_parameters(kit):
    class Transposed(Net):
        largest = 0

        def loss(self, batch):
            self.largest = max(self.largest, len(batch["names"]))
            return super().loss((batch["x"].T, batch["y"].T))

        def on_validation_end(self):
            assert len(next(iter(self.trainer.val_dataloaders))["names"]) == 7

        def validation_step(self, batch):
            self.log("val", self.loss(batch), sync_dist=True)

    model = Transposed(lambda module: sgd(module, 0.05, momentum=0.9), norm=False)
    train, val = (
        loader(82, 7, collate_fn=time_major, shuffle=True, num_workers=1),
        loader(28, 7, collate_fn=time_major, num_workers=1, persistent_workers=True),
    )
    trace = kit.fit(model, train=train, val=val, accumulate_grad_batches=2, elche=small_card(kit))
    assert model.largest == (3 if is_small(kit, model) else 7)
    values = [*torch.cat([each.flatten() for each in model.parameters()]).tolist(), kit.last.callback_metrics["val"]]
    return {"all": trace, "sync": list(map(float, values))}


@case(ddp=False)
def a_subclass_of_the_strategy_steps_on_each_piece(kit):
    class Scaling(ElCheStrategy):
        def validation_step(self, batch, *rest):
            return super().validation_step(batch * 100, *rest)

    class Mean(Net):
        def validation_step(self, batch):
            self.log("mean", batch.mean())

    trainer = kit.trainer(strategy=Scaling(kit.system, micro_batch=2))
    values = torch.arange(8.0).repeat_interleave(kit.ranks)
    assert trainer.validate(Mean(), torch.utils.data.DataLoader(values, 8), verbose=False) == [{"mean": 350}]


@case
def pieces_are_one_batch_to_hooks_and_logs(kit):
    class Logs(Counting):
        def __init__(self):
            super().__init__(84)
            self.error, self.calls, self.seen = MeanSquaredError(), Counter(), []

        def training_step(self, batch, batch_idx):
            self.note(batch)
            return {"loss": super().training_step(batch, batch_idx), "indices": batch[2]}

        def test_step(self, batch):
            self.note(batch)
            self.error(batch[2].float(), torch.zeros_like(batch[2]).float())
            self.log("error", self.error)

        def predict_step(self, batch):
            return {"indices": batch[2], "names": list(map(str, batch[2].tolist()))}

        def note(self, batch):
            assert len(batch[2]) <= (3 if is_small(kit, self) else 7)
            options, values = {"on_step": False, "on_epoch": True, "sync_dist": True}, batch[2].float()
            self.log("mean", values.mean(), **options)
            self.log("by_batches", values.mean(), batch_size=7, **options)
            self.log("sum", values.sum(), reduce_fx="sum", **options)
            self.log("most", values.max(), reduce_fx="max", **options)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["indices"].equal(batch[2]) and len(batch[0]) == 7
            self.seen += batch[2].tolist()

    class Counts(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.calls["start"] += 1

        def on_before_backward(self, trainer, module, _):
            module.calls["before"] += 1

        def on_after_backward(self, trainer, module):
            module.calls["after"] += 1

    model, names = Logs(), ("mean", "by_batches", "sum", "most")
    kit.fit(model, Counts(), train=loader(84, 7, shuffle=True), val=None, max_epochs=1, elche=small_card(kit))
    kit.assert_once(model.counts)
    assert set(model.calls.values()) == {len(model.seen) // 7}
    assert sorted(index for each in everyone(model.seen) for index in each) == list(range(84))
    trained = [round(kit.last.callback_metrics[name].item(), 3) for name in names]
    tested = kit.last.test(model, loader(42, 7), verbose=False)[0]
    predicted = [(each["indices"].tolist(), each["names"]) for each in kit.last.predict(model, loader(42, 7))]
    return trained, {name: round(value, 2) for name, value in tested.items()}, predicted


@case
def metrics_see_a_batch_of_pieces_as_one(kit):
    class Squares(MeanMetric):
        def update(self, values):
            super().update(values.square())

    class Measures(Net):
        def __init__(self):
            super().__init__()
            self.error, self.mean = MeanSquaredError(squared=False), MeanMetric()
            self.squares = Squares()

        def training_step(self, batch, batch_idx):
            values = batch[2].float()
            self.error(values, torch.zeros_like(values))
            self.mean(values.square().mean())
            self.squares(values)
            self.log("squares", self.squares)
            self.log_dict({"error": self.error, "mean": self.mean}, on_step=True, on_epoch=True)
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            logged, squares = self.trainer.callback_metrics, batch[2].float().square().mean().item()
            assert [logged["error_step"].item() ** 2, logged["mean_step"].item()] == pytest.approx([squares] * 2, 1e-5)
            assert logged["squares"].item() == pytest.approx(squares, 1e-5)

    kit.fit(Measures(), train=loader(84, 7), val=None, max_epochs=1, elche=small_card(kit))
    return [round(kit.last.callback_metrics[name].item(), 1) for name in ("error_epoch", "mean_epoch")]


@case(ddp=False)
def what_cannot_go_in_pieces_is_refused(kit):
    class Manual(Net):
        automatic_optimization = False

    class Mixes(Net):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].mul_(2)

    class Gathers(Net):
        def validation_step(self, batch):
            self.all_gather(batch[0].mean())

    whole = DataLoader([dataset()[:4]] * 8, batch_size=None)
    for model, train, text in (
        (Manual(), None, "manual optimization"),
        (Net(), whole, "a loader that is given whole batches"),
        (Mixes(), None, "`on_train_batch_start` that changes the batch"),
        (Gathers(), None, "in a step, once for each piece"),
    ):
        with pytest.raises(Exception, match=f"micro_batch=2 cannot work with .*{text}"):
            kit.fit(model, train=train, elche={"micro_batch": 2}, num_sanity_val_steps=1)
    with pytest.raises(ValueError, match=r"same batch size.*micro_batch"):
        kit.fit(train=loader(80, 4 + torch.distributed.get_rank()))
