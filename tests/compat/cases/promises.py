"""Promises 1 to 4, and errors at start-up."""

import json
import logging
from logging.handlers import BufferingHandler

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset

from lightning_flodl import RunAborted
from tests.compat.kit import Counting, Net, case, dataset, everyone, loader, sgd


def rank():
    return torch.distributed.get_rank()


@case
def every_sample_once(kit):
    trace = kit.fit(Counting(211, 2), train=loader(211, shuffle=True))
    kit.assert_once(kit.model.counts)
    return trace


@case
def fewer_batches_than_ranks(kit):
    trace = kit.fit(Counting(1, 2), train=loader(1), val=loader(1))
    kit.assert_once(kit.model.counts)
    return trace + kit.fit(Net(), train=loader(kit.ranks + 1))  # BatchNorm refuses a batch of one.


@case
def sync_is_ddp(kit):
    model = Net(lambda module: sgd(module, 0.05, momentum=0.9), norm=False)
    model.net.insert(1, nn.Dropout(0.2))
    kit.fit(model, accumulate_grad_batches=2)
    return {"sync": torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()}


@case(ddp=False)
def weighted_by_work(kit):
    class Constant(Net):
        def training_step(self, batch):
            return self.net[0].bias.sum() * (self.global_rank + 1)

    for gamma in (0.0, 1.0):
        model = Constant(lambda module: sgd(module, 1.0))
        before = model.net[0].bias.detach().clone()
        kit.fit(model, train=loader(80), elche={**kit.uneven(), "averaging": {"gamma": gamma, "outer": "mean"}})
        moved = 0.0
        for report in kit.trace.reports:
            assert report.mass == tuple(steps**gamma if steps else 0 for steps in report.steps)
            steps = zip(report.mass, report.steps, range(1, 9), strict=False)
            moved += sum(mass * count * slope for mass, count, slope in steps) / sum(report.mass)
        assert torch.allclose(everyone(before)[0] - model.net[0].bias, torch.tensor(moved), rtol=1e-5)


@case(ddp=False)
def window_reports(kit):
    class Listening(Net):
        def on_window_end(self, report):
            self.heard.append(everyone(report.window))  # Collectives work here.
            self.log("window", float(report.window))

    model = Listening()
    model.heard = []
    kit.fit(model, max_epochs=1, elche={**kit.uneven(), "run_dir": kit.folder / "run"})
    reports = kit.trace.reports
    assert model.heard == [[report.window] * kit.ranks for report in reports]
    rows = [json.loads(line) for line in (kit.folder / "run" / "windows.jsonl").read_text().splitlines()]
    assert [(row["version"], tuple(row["steps"])) for row in rows] == [(1, report.steps) for report in reports]
    assert reports[0].steps[:2] == ((6, 2) if kit.windowed else (1, 1))
    assert min(reports[0].divergence) > 0 and reports[0].norm_after > 0 and reports[0].loss > 0
    assert reports[-1].global_step == kit.last.global_step


@case(ddp=False)
def differences_are_named(kit):
    wider = Net()
    wider.net[2] = nn.Linear(8, 1 + rank())
    for options, text in (
        ({"model": wider}, r"tensor net.2.weight: float32\[1, 8\] for rank 0 .*float32\[2, 8\] for rank 1"),
        ({"train": loader(batch_size=4 + rank())}, "batch size: 4 for rank 0 .* 5 for rank 1"),
        ({"train": loader(83 + rank())}, "TensorDataset of 83 samples.* of 84 samples"),
        ({"elche": {"averaging": {"gamma": rank()}}}, r"Averaging\(gamma\): 0.0 for rank 0 .* 1.0 for rank 1"),
    ):
        with pytest.raises(ValueError, match=text):
            kit.fit(**options)


@case(ddp=False)
def different_splits_are_refused(kit):
    own = range(rank(), rank() + 40)
    for train in (
        DataLoader(Subset(dataset(), own), 4),
        DataLoader(ConcatDataset([dataset(8), Subset(Subset(dataset(), own), range(20))]), 4),
        loader(sampler=SubsetRandomSampler(own)),
    ):
        with pytest.raises(ValueError, match=r"the split: (?s:.*)random_split a seeded generator"):
            kit.fit(train=train)
        assert kit.last.global_rank == rank() == own.start
    unseeded = torch.Generator().manual_seed(rank())
    part = torch.randperm(83, generator=unseeded)[:60]
    with pytest.raises(ValueError, match=r"each split or shuffled dataset.tensors\[0\] in its own way"):
        kit.fit(train=DataLoader(TensorDataset(*dataset()[part]), 4))
    made_up = TensorDataset(torch.randn(40, 4, generator=unseeded), torch.randint(99, (40, 1), generator=unseeded) / 9)
    assert kit.fit(train=DataLoader(made_up, 4), max_steps=1)[-1][2] == 1
    same = np.arange(40, dtype=np.int32) if rank() else torch.arange(40)
    kit.fit(Counting(40), train=DataLoader(Subset(dataset(), same), 4), max_epochs=1)
    assert kit.model.counts == [1] * 40


@case(ddp=False)
def different_hyperparameters_are_refused(kit):
    def net(lr=0.01, **hparams):
        model = Net(lambda module: sgd(module, lr))
        model.hparams.update(hparams)
        return model

    def fit(model, **options):
        kit.trainer(max_steps=1, limit_val_batches=0, **options).fit(model, loader())
        assert model.global_step == 1

    fit(net())
    rounded = np.float32(0.1) if rank() else 0.1
    fit(net(float(rounded), scale=rounded, num_workers=rank(), seed=rank(), folder="/" * (1 + rank())))
    differing = {"lr": 0.01 + rank(), "loss": {"weights": [1, rank()]}, "backbone": f"hub/model-{rank()}"}
    for name, value in differing.items():
        options = {name: value}
        with pytest.raises(ValueError, match=rf"hyperparameter {name}\b(?s:.*)may_differ=\['{name}'\]"):
            fit(net(**options))
        fit(net(**options), elche={"resilience": {"may_differ": [name]}})


@case(ddp=False)
def an_exception_ends_the_run_with_a_save(kit):
    class Buggy(Counting):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1 and self.global_step >= 12:
                raise ZeroDivisionError("on purpose")
            return super().training_step(batch, batch_idx)

    path, train = kit.folder / "saved.ckpt", loader(360)
    with pytest.raises((RunAborted, ZeroDivisionError), match="on purpose") as caught:
        kit.fit(Buggy(360), train=train, max_epochs=1, elche={**kit.uneven(), "resilience": {"save_path": path}})
    assert isinstance(caught.value, RunAborted) == ("in training_step" in str(caught.value))
    assert json.loads(path.with_name("saved.ckpt.meta.json").read_text())["reason"] == "exception"
    kit.fit(Counting(360), train=train, max_epochs=1, ckpt_path=path)
    assert kit.model.counts == [1] * 360


@case(ddp=False)
def a_nan_is_rejected_and_dealt_again(kit):
    class Spoiling(Counting):
        spoiled = 0

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if self.global_rank == 1 and self.global_step >= 5 and not self.spoiled:
                self.spoiled += 1
                return loss * torch.nan
            return loss

    model = Spoiling(240)
    model.register_buffer("mask", torch.tensor([0.0, -0.0, -torch.inf]))
    kit.fit(model, train=loader(240), max_epochs=1, elche=kit.uneven())
    assert [report.rejected for report in kit.trace.reports if report.rejected] == [(1,)]
    assert model.counts == [1] * 240
    assert model.mask.signbit().tolist() == [False, True, True] and model.mask[2] == -torch.inf


@case(ddp=False)
def a_second_nan_ends_the_run(kit):
    class Poisoned(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if 50 in batch[2] else 1)

    with pytest.raises(RunAborted, match=r"NaN or infinite a second time.* positions \d+") as caught:
        kit.fit(Poisoned(), train=loader())
    saved = torch.load(caught.value.checkpoint, weights_only=True)["state_dict"]
    assert all(tensor.isfinite().all() for tensor in saved.values())


@case(ddp=False)
def outer_rules_keep_their_state(kit):
    from lightning.pytorch.callbacks import ModelCheckpoint

    for outer in ("nesterov", "slowmo"):
        elche = {
            **kit.uneven(**({"max_overshoot": 0} if kit.system == "cpu_async" else {})),
            "averaging": {"outer": outer},
        }
        saver = ModelCheckpoint(kit.folder / outer, "{epoch}", save_top_k=-1)
        kit.fit(Net(), saver, elche=elche, train=loader(96))
        whole, path = kit.model.net[0].weight, kit.folder / outer / "epoch=0.ckpt"
        assert torch.load(path, weights_only=True)["elche"]["momentum"].any()
        kit.fit(elche=elche, train=loader(96), ckpt_path=path)
        assert torch.allclose(kit.model.net[0].weight, whole, atol=1e-6)


@case(ddp=False)
def an_outer_optimizer_is_the_named_rule_and_resumes(kit):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def ended_at(outer, *callbacks, **options):
        L.seed_everything(0, verbose=False)
        pacing = kit.uneven(**({"max_overshoot": 0} if kit.system == "cpu_async" else {}))
        kit.fit(Net(), *callbacks, elche={**pacing, "averaging": {"outer": outer}}, train=loader(96), **options)
        return kit.model.net[0].weight

    def nesterov(parameters):
        return torch.optim.SGD(parameters, 0.7, 0.9, nesterov=True)

    whole = ended_at(nesterov, ModelCheckpoint(kit.folder, "{epoch}", save_top_k=-1))
    torch.testing.assert_close(whole, ended_at("nesterov"))
    torch.testing.assert_close(whole, ended_at(nesterov, ckpt_path=kit.folder / "epoch=0.ckpt"))


@case(ddp=False)
def what_each_mode_adds(kit):
    """cpu_async keeps the steps that it takes ahead, or blends; the nccl modes log their collectives."""
    if kit.system == "cpu_async":
        for alpha in (None, 1.0):
            elche = {**kit.uneven(max_overshoot=2), "averaging": {"easgd_alpha": alpha}}
            kit.fit(Counting(400), train=loader(400), max_epochs=1, elche=elche)
            # A blend of 1 takes the average as it is, and so forgets the steps ahead.
            assert set(kit.model.counts) == ({1} if alpha is None else {0, 1})
    elif kit.system.startswith("nccl"):
        log, handler = logging.getLogger("lightning_flodl.collectives"), BufferingHandler(10**6)
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        kit.fit(max_epochs=1)
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        lines = [record.getMessage() for record in handler.buffer if "float32" in record.getMessage()]
        assert [line.split()[:3] for line in lines] == [
            ["rank", str(rank()), verb] for verb in ("enters", "leaves")
        ] * len(kit.trace.reports)
    else:
        with pytest.raises(ValueError, match='use mode="cpu_async"'):
            kit.strategy(averaging={"easgd_alpha": 0.5})
