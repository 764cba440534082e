"""Code that counts steps, under each way to deal."""

import logging
from contextlib import contextmanager, nullcontext
from logging.handlers import BufferingHandler
from types import MappingProxyType

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_utilities.core import rank_zero
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from lightning_flodl import RunAborted
from tests.compat.cases.optimization import Gan
from tests.compat.kit import ON_GPU, Counting, Net, case, dataset, everyone, lag, loader, sgd
from tests.support import sync_batch_norm

ONE_EPOCH = {"val": None, "max_epochs": 1}


def steps_by_rank(kit):
    return [sum(column) for column in zip(*(report.steps for report in kit.trace.reports), strict=True)]


def assert_by_speed(kit):
    steps = steps_by_rank(kit)
    assert not kit.windowed or steps[0] > 2 * steps[1], (
        [each.steps for each in kit.trace.reports],
        kit.last.strategy._setup.state.progress.sign,
    )


def sliced(kit):
    return {"pacing": {"deal": "samples", "ratios": [3] + [1] * (kit.ranks - 1)}}


def weights_of(model):
    return torch.cat([tensor.flatten().float() for tensor in model.state_dict().values()]).tolist()


@contextmanager
def told(kit, sign):
    """Rank 0 must say once, and only when windowed, that it has seen this sign."""
    logger, lines = rank_zero.log, BufferingHandler(100)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(lines)
    try:
        yield
    finally:
        logger.removeHandler(lines)
        logger.setLevel(level)
    said, *others = everyone([line.getMessage() for line in lines.buffer if "now takes" in line.getMessage()])
    assert len(said) == kit.windowed and not any(others), (sign, said)
    assert all(sign in line and 'Pacing(deal="samples")' in line for line in said), said


class Bare(L.LightningModule):
    """One weight, and a list for what its hooks see."""

    def __init__(self, manual=False):
        super().__init__()
        self.automatic_optimization = not manual
        self.weight, self.seen = nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        return self.weight * 1.0

    def configure_optimizers(self):
        return sgd(self, 0.1)

    @property
    def rate(self):
        return round(self.trainer.optimizers[0].param_groups[0]["lr"], 10)

    def step_by_hand(self):
        self.optimizers().step()
        self.optimizers().zero_grad()


@case
def slices_end_at_ddps_parameters(kit):
    class Logging(Counting):
        def training_step(self, batch, batch_idx):
            self.sizes.append(len(batch[0]))
            self.log("mean", batch[1].mean(), sync_dist=True)
            return Net.training_step(self, batch, batch_idx)

        def on_train_batch_end(self, *_):
            self.means.append(self.trainer.callback_metrics["mean"].item())

    class Accumulating(Net):
        def __init__(self):
            super().__init__(norm=False)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 5 == 4:
                Bare.step_by_hand(self)

    model, values = Logging(), []
    model.sizes, model.means = [], []
    elche = sliced(kit) | {"micro_batch": 5}
    trace = kit.fit(model, train=loader(shuffle=True, num_workers=1), accumulate_grad_batches=2, elche=elche)
    sizes = everyone(model.sizes)
    assert kit.ddp or sum(sizes[0]) > 2 * sum(sizes[1]), sizes
    assert kit.ddp or (max(sizes[0]) <= 5 and min(map(min, sizes)) >= 2), sizes
    values += [*weights_of(model), *model.means]
    trace += kit.fit(Gan(), elche=sliced(kit), **ONE_EPOCH)
    values += weights_of(kit.model)
    trace += kit.fit(Accumulating(), train=loader(80), elche={"pacing": {"deal": "samples"}}, **ONE_EPOCH)
    values += weights_of(kit.model)
    if not kit.windowed:
        with nullcontext() if ON_GPU else sync_batch_norm.on_the_cpu():
            kit.fit(Net(), train=loader(96), sync_batchnorm=True, elche=sliced(kit))
        values += weights_of(kit.model)
    return {"all": trace, "sync": values}


@case(ddp=False)
def slices_hold_each_sample_once_through_resumes(kit):
    """A fit by speed is stopped, goes on in slices, is saved within a window, and goes on from that file."""

    class Saving(Counting):
        def on_train_batch_end(self, *_):
            if self.global_step == 13 and (self.global_rank == 0 or not kit.windowed):
                self.trainer.save_checkpoint(kit.folder / "within.ckpt")

    data = {"train": loader(160, shuffle=True), **ONE_EPOCH}
    kit.fit(Counting(160), max_steps=5, elche=kit.uneven(), **data)
    kit.last.save_checkpoint(kit.folder / "by speed.ckpt")
    in_slices = sliced(kit)
    in_slices["pacing"] |= {"window": 5} if kit.windowed else {}
    for model, path in ((Saving(160), "by speed.ckpt"), (Counting(160), "within.ckpt")):
        kit.fit(model, ckpt_path=kit.folder / path, elche=in_slices, **data)
        assert model.counts == [1] * 160
        assert kit.last.global_step == kit.last.num_training_batches
    if kit.windowed:
        with pytest.raises((ValueError, RunAborted), match=r"holds only slices of some batches\. Resume with"):
            kit.fit(Counting(160), ckpt_path=kit.folder / "within.ckpt", **data)


@case(ddp=False)
def what_cannot_be_sliced_is_refused(kit):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset())

    class Buckets(BatchSampler):
        pass

    class Gathering(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.all_gather(batch[1].sum()).sum()

    refused = {
        "a stream": DataLoader(Stream(), 4),
        "a batch sampler of your own": DataLoader(
            dataset(), batch_sampler=Buckets(SequentialSampler(dataset()), 4, False)
        ),
        "a loader whose dataset gives whole batches": DataLoader(dataset(), None),
        "several loaders whose batches differ": [loader(), loader(batch_size=5)],
    }
    for what, train in refused.items():
        with pytest.raises((ValueError, RunAborted), match=f"cannot cut the batches of {what}"):
            kit.fit(train=train, elche=sliced(kit), **ONE_EPOCH)
    with pytest.raises(RuntimeError, match=r'all_gather was called in `training_step`.*Pacing\(deal="equal"\)'):
        kit.fit(Gathering(), elche=sliced(kit), **ONE_EPOCH)


@case
def signs_turn_dealing_by_speed_into_equal_steps(kit):
    class TakesTurns(Bare):
        def training_step(self, batch):
            self.seen.append(self.global_step % 2 + 0)
            return self.weight * 1.0

    class LooksUp(Bare):
        rates = MappingProxyType({2: 0.1, 3: 0.2, 17: 0.3})

        def on_train_batch_start(self, *_):
            self.seen.append(self.rates.get(self.global_step))

    class CountsItsRate(Bare):
        def on_train_batch_end(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

        def on_train_end(self):
            self.seen.append(self.rate)

    class DecaysOnce(CountsItsRate):
        batches = 0

        def on_train_batch_end(self, *_):
            self.batches += 1
            if self.batches == 14:
                super().on_train_batch_end()

    class CountsItsBatches(Bare):
        batches = 0

        def training_step(self, batch):
            self.manual_backward(self.weight * 1.0)
            self.batches += 1
            if self.batches % 4 == 0:
                self.seen.append([self.weight.grad.item(), int(self.global_step)])
                self.step_by_hand()

    class CarriesState(Bare):
        def train_dataloader(self):
            return loader(79, sampler=DistributedSampler(range(79), shuffle=False))

        def training_step(self, batch):
            self.seen.append(batch[2].tolist())
            return self.weight * 1.0

    models = {
        "`global_step % 2`": TakesTurns(),
        "looks `global_step` up in a set": LooksUp(),
        "changes its learning rate by a count": CountsItsRate(),
        "learning rate by a count of its own": DecaysOnce(),
        "steps its optimizers on some batches only": CountsItsBatches(manual=True),
        "shards its samples without shuffling": CarriesState(),
    }
    for sign, model in models.items():
        with told(kit, sign):
            trainer = kit.trainer(max_epochs=1, elche=kit.uneven(window=4) if kit.windowed else {})
            trainer.fit(model, None if isinstance(model, CarriesState) else loader(160 * kit.ranks))
    return [model.seen for model in models.values()]


@case
def ranks_in_step_all_get_to_where_the_script_stops(kit):
    class Stopping(Bare):
        def on_train_batch_start(self, batch, batch_idx):
            lag(self.global_rank)
            self.seen.append([batch_idx, self.global_step, self.trainer.fit_loop.total_batch_idx])
            return -1 if (self.current_epoch, batch_idx) == (0, 7) else None

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 13

    seen = []
    for deal in ("equal", "samples"):
        pacing = {"deal": deal, "window": 5 if kit.windowed else None}
        trace = kit.fit(Stopping(), train=loader(80 * kit.ranks), val=None, elche={"pacing": pacing})
        seen.append([trace, kit.model.seen])
    return seen


@case
def round_steps_and_warm_ups_need_no_equal_steps(kit):
    class Using(Bare):
        def on_train_start(self):
            self.history = {}

        def training_step(self, batch, batch_idx):
            step, loop = self.global_step, self.trainer.fit_loop.epoch_loop
            self.log("step", float(step))
            self.history[step] = batch_idx
            if step == 39:
                self.seen.append(self.rate)
            if step < 37:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 * (step + 1) / 37
            elif step > 40:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 * 0.5 ** (step // 17)
            totals = (loop.total_batch_idx, loop.batch_progress.total.completed, loop._batches_that_stepped)
            steps = loop.automatic_optimization.optim_progress.optimizer_steps
            assert {*map(int, totals), steps} == {int(step)} or self.trainer.is_last_batch
            if int(step) % 50 == 0 or loop.total_batch_idx % 33 == 0 or (batch_idx + 1) % 27 == 0:
                self.seen.append(["start", int(step)])
            return self.weight * 1.0

        def on_train_batch_end(self, *_):
            step = self.global_step
            tests = (int(step) % 10 == 0, float(step) % 20 == 19, step // 25 != (step - 1) // 25, step % 50 == 0)
            self.seen += [[number, int(step)] for number, holds in enumerate(tests) if holds]

    kit.fit(Using(), train=loader(200 * kit.ranks), val=None, elche=kit.uneven())
    assert_by_speed(kit)
    return [kit.model.seen, kit.model.rate]


@case
def hooks_on_a_stream_that_ends_come_on_the_fast_rank_too(kit):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(30))

    class Waiting(Bare):
        def on_train_batch_end(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / (1 + self.global_step)
            if self.global_step % 15 == 0:
                self.seen.append([int(self.global_step), self.rate])

    kit.fit(Waiting(), train=DataLoader(Stream()), val=None, elche=kit.uneven())
    on_streams = kit.model.seen
    kit.fit(Waiting(), train=loader(160 * kit.ranks), elche=kit.uneven(), **ONE_EPOCH)
    assert_by_speed(kit)
    return [on_streams, kit.model.seen]


@case
def schedulers_that_hooks_step_end_as_under_ddp(kit):
    class Scheduling(Bare):
        def configure_optimizers(self):
            optimizer = sgd(self, 0.1)
            self.warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100)
            self.decay = lr_scheduler.ExponentialLR(optimizer, 0.99)
            self.drop = lr_scheduler.StepLR(optimizer, 1, 0.9)
            return [optimizer], [lr_scheduler.MultiplicativeLR(optimizer, lambda _: 0.999)]

        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            self.lr_schedulers().step()

        def on_train_batch_start(self, *_):
            (self.warm_up if self.global_step < 15 else self.decay).step()

        def on_train_batch_end(self, *_):
            if self.global_step % 12 == 0 and self.trainer.accumulate_grad_batches == 1:
                self.drop.step()

        def on_validation_start(self):
            schedulers = (self.warm_up, self.decay, self.drop, self.lr_schedulers())
            self.seen.append([[each.last_epoch for each in schedulers], round(self.rate, 8)])

        def validation_step(self, batch):
            pass

    kit.fit(Scheduling(), train=loader(160 * kit.ranks), val=loader(4), val_check_interval=20, elche=kit.uneven())
    assert_by_speed(kit)
    seen = kit.model.seen
    kit.fit(Scheduling(), train=loader(172 * kit.ranks), val=loader(4), accumulate_grad_batches=4, elche=kit.uneven())
    assert_by_speed(kit)
    return seen + kit.model.seen


@case
def optimizers_that_start_late_or_accumulate_keep_the_speed(kit):
    class StartsLate(Bare):
        def on_train_start(self):
            self.reached = []

        def training_step(self, batch):
            count = 2 if self.global_step >= 23 else 1
            self.seen.append(count)
            for optimizer in self.optimizers()[:count]:
                optimizer.step()
            if self.global_step in (1, 17, 23, 57):
                self.reached.append(int(self.global_step))

        def configure_optimizers(self):
            return [sgd(self), sgd(self)]

    class Accumulates(Bare):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.weight * 1.0)
            if (batch_idx + 1) % 4 == 0:
                self.seen.append(self.weight.grad.item())
                self.step_by_hand()

        def validation_step(self, batch):
            pass

    saver = ModelCheckpoint(every_n_train_steps=41, save_top_k=-1)
    trace = kit.fit(StartsLate(manual=True), saver, train=loader(2000), val=None, max_steps=123, elche=kit.uneven())
    assert_by_speed(kit)
    assert kit.model.reached == [1, 17, 23, 57]
    assert abs(sum(map(sum, everyone(kit.model.seen))) / kit.ranks - 123) <= 3
    limits = {"val_check_interval": 24, "max_steps": 22}
    trace += kit.fit(Accumulates(manual=True), train=loader(192 * kit.ranks), elche=kit.uneven(), **limits)
    assert not kit.windowed or steps_by_rank(kit)[0] > 1.4 * steps_by_rank(kit)[1]
    groups = [size for sizes in everyone(kit.model.seen) for size in sizes]
    assert groups == [4] * 22 * kit.ranks
    return [trace, kit.checkpoints()]


@case(ddp=False)
def callbacks_keep_one_state_and_no_epoch_is_empty(kit):
    class Keeps(Net):
        def on_train_epoch_start(self):
            self.losses = []

        def training_step(self, batch, batch_idx):
            self.losses.append(loss := self.loss(batch))
            return loss

        def on_train_epoch_end(self):
            self.log("mean", torch.stack(self.losses).mean(), sync_dist=True)

    class MovingAverage(L.Callback):
        """Like some of its kind, it would use a loaded state only when the next fit starts."""

        def on_train_start(self, trainer, module):
            self.shadow, self.updates = module.net[0].weight.detach().clone(), 0

        def on_train_batch_end(self, trainer, module, *_):
            self.shadow.lerp_(module.net[0].weight.detach(), 0.1)
            self.updates += 1

        def on_validation_start(self, *_):
            states = everyone((self.shadow.tolist(), self.updates))
            assert states == [states[0]] * kit.ranks

        def state_dict(self):
            return {"shadow": self.shadow, "updates": self.updates}

        def load_state_dict(self, state):
            self.updates = state["updates"]

    pacing = {"ratios": [30] + [1] * (kit.ranks - 1)} if kit.windowed else {}
    for train in (loader(12 * kit.ranks), loader(4 * kit.ranks)):
        trace = kit.fit(Keeps(norm=False), MovingAverage(), train=train, max_epochs=3, elche={"pacing": pacing})
        assert [event[0] for event in trace].count("validation") == 3
