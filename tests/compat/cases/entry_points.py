"""Evaluating, fitting again, and resuming."""

import json

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler
from torch.utils import data

from tests.compat.kit import Counting, Net, case, dataset, everyone, loader, scheduled
from tests.support import samplers as own


def decaying(interval):
    return scheduled(lambda optimizer, _: lr_scheduler.ExponentialLR(optimizer, 0.97), interval=interval)


@case
def validate_uses_rank_zeros_weights(kit):
    torch.manual_seed(torch.distributed.get_rank())
    result = kit.trainer().validate(Net(), loader(24), verbose=False)
    return round(result[0]["val"], 4)


@case
def fit_twice(kit):
    first = list(kit.fit(Net(), ModelCheckpoint(monitor="val")))
    kit.last.fit_loop.max_epochs = 4
    kit.last.fit(kit.model, loader(), loader(21))
    kit.last.validate(dataloaders=loader(21), ckpt_path="best", verbose=False)
    return [first, kit.agreed()]


@case(ddp=False)
def resume(kit):
    """From any checkpoint, the rest of the run is the uninterrupted one's: its clock, its rates and its samples."""
    ticks = -(-64 // kit.ranks // 4)
    for interval, max_steps in (("step", -1), ("epoch", 2 * ticks)):
        folder, options = kit.folder / interval, {"val_check_interval": 4, "max_steps": max_steps, "train": loader(64)}
        savers = [ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]
        savers.append(ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True))
        whole = list(kit.fit(Counting(64, 2, decaying(interval)), *savers, **options))
        for name in ("step=3", "step=4", f"step={ticks}", "epoch=0", f"step={ticks + 1}"):
            rest = kit.fit(Counting(64, 2, decaying(interval)), ckpt_path=folder / f"{name}.ckpt", **options)
            assert rest == whole[-len(rest) :] and len(rest) > 3, (name, rest, whole)
            assert kit.model.counts == [1] * 128, name


@case(ddp=False)
def resume_after_max_steps(kit):
    kit.fit(Counting(96), train=loader(96), max_steps=5, max_epochs=1)
    kit.last.save_checkpoint(kit.folder / "cut.ckpt")
    kit.fit(Counting(96), train=loader(96), max_epochs=1, ckpt_path=kit.folder / "cut.ckpt")
    assert kit.model.counts == [1] * 96 and kit.last.global_step == 24 // kit.ranks


@case(ddp=False)
def resume_with_any_sampler(kit):
    for options in (
        {"batch_size": 4, "sampler": own.Unseedable(range(48))},
        {"batch_sampler": own.ShufflesUnseedably(range(48), 4, False)},
    ):
        train, path = data.DataLoader(dataset(48), **options), kit.folder / "cut.ckpt"
        kit.fit(Counting(48, 2), train=train, max_steps=2, val=None)
        kit.last.save_checkpoint(path)
        kit.fit(Counting(48, 2), train=train, ckpt_path=path, val=None)
        assert kit.model.counts == [1] * 96 and kit.last.global_step == 24 // kit.ranks
    kit.last.save_checkpoint(path)
    assert torch.load(path, weights_only=True)["elche"]["drawn"] is None, "a finished epoch needs no list"


@case(ddp=False)
def resume_with_other_samples_is_refused(kit):
    path, turned = kit.folder / "cut.ckpt", data.TensorDataset(*(each.flip(0) for each in dataset().tensors))
    kit.fit(max_steps=2, val=None)
    kit.last.save_checkpoint(path)
    options = {"train": data.DataLoader(turned, 4), "ckpt_path": f"file://{path}", "max_steps": 3, "val": None}
    with pytest.raises(ValueError, match=r"middle of epoch 0 of another dataset: sample\[0\] differs.*may_differ"):
        kit.fit(**options)
    kit.fit(**options, elche={"resilience": {"may_differ": "samples"}})
    assert kit.last.global_step == 3


@case
def resume_across_strategies(kit):
    """DDP runs first and last: we resume its checkpoints, and the second DDP cohort resumes ours."""
    saver = ModelCheckpoint(kit.folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    kit.fit(Counting(96, 2, decaying("step")), saver, train=loader(96))
    reference = kit.folder.parents[1] / f"ddp-{kit.ranks}" / kit.folder.name
    traces = []
    for step in (5, 24 // kit.ranks + 2):
        path = reference / f"step={step}.ckpt"
        traces.append(kit.fit(Counting(96, 2, decaying("step")), train=loader(96), ckpt_path=path))
        assert kit.ddp or kit.model.counts == [1] * 192
    return traces


@case(ddp=False)
def bad_checkpoints_are_refused(kit):
    kit.fit(Net(), ModelCheckpoint(kit.folder, "{step}", every_n_train_steps=3, save_top_k=-1))
    good = kit.folder / "step=3.ckpt"
    if kit.last.is_global_zero:
        (kit.folder / "cut.ckpt").write_bytes(good.read_bytes()[:-900])
        checkpoint = torch.load(good, weights_only=True)
        torch.save(checkpoint, kit.folder / "described.ckpt")
        (kit.folder / "described.ckpt.meta.json").write_text(json.dumps({"version": 2}))
        checkpoint["elche"]["version"] = 2
        torch.save(checkpoint, kit.folder / "newer.ckpt")
    everyone(None)
    before = {path: path.read_bytes() for path in kit.folder.glob("*.ckpt*")}
    for name, train, text in (
        ("cut", loader(), "cut.ckpt is truncated"),
        ("described", loader(), "meta.json has format version 2.*Upgrade"),
        ("newer", loader(), "has format version 2.*Upgrade"),
        ("step=3", loader(70), "another dataset: dataset was TensorDataset of 83 samples.* 70 samples"),
    ):
        with pytest.raises(ValueError, match=text):
            kit.fit(train=train, ckpt_path=kit.folder / f"{name}.ckpt", elche={"resilience": {"save_path": good}})
    assert before == {path: path.read_bytes() for path in kit.folder.glob("*.ckpt*")}
