"""Stopping and scheduling."""

import io
import json
import pickle
import time
from datetime import timedelta

import lightning as L
import torch
import yaml
from torch.optim import lr_scheduler
from torch.utils.data import DistributedSampler

from tests.compat.cases.optimization import Gan
from tests.compat.kit import Counting, Net, StopWhen, case, loader, scheduled


class StopAt(L.Callback):
    def __init__(self, step, ranks=None):
        self.step, self.ranks = step, ranks

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= self.step and (self.ranks is None or trainer.global_rank in self.ranks):
            trainer.should_stop = True


@case
def max_steps(kit):
    return kit.fit(max_steps=17, max_epochs=-1) + kit.fit(max_steps=5, accumulate_grad_batches=2, val_check_interval=3)


@case
def min_steps(kit):
    return (
        kit.fit(Net(), StopAt(1), min_steps=16, max_epochs=9)
        + kit.fit(Net(), StopAt(1), min_epochs=2, max_epochs=9)[-1:][0][:2]
    )


@case(ddp=False)
def max_time(kit):
    started = time.monotonic()
    trace = kit.fit(train=loader(10**5), max_time=timedelta(seconds=0.3), max_epochs=-1)
    assert time.monotonic() - started > 0.3 and 0 < kit.last.global_step < kit.last.num_training_batches
    assert [event[0] for event in trace] == ["validation", "epoch", "end"]


@case(ddp=False)
def should_stop_on_one_rank(kit):
    trace = kit.fit(Net(), StopAt(7, ranks=[1]), train=loader(4000), elche=kit.uneven())
    assert 7 <= kit.last.global_step < 40 and [event[0] for event in trace] == ["validation", "epoch", "end"]

    class AtEpochEnd(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = trainer.global_rank == 1

    kit.fit(Net(), AtEpochEnd(), max_epochs=-1)
    assert kit.last.current_epoch == 1


@case
def limit_batches(kit):
    trace = kit.fit(Counting(83, 2), limit_train_batches=5, limit_val_batches=1)
    kit.assert_once(kit.model.counts, total=2 * 5 * 4 * kit.ranks)
    return [trace, kit.model.counts, kit.fit(limit_train_batches=0.5, limit_val_batches=0)]


@case
def fast_dev_run(kit):
    return kit.fit(fast_dev_run=True) + kit.fit(fast_dev_run=3)


@case
def overfit_batches(kit):
    return [kit.fit(Counting(83, 2), overfit_batches=2), kit.model.counts]


@case
def val_check_interval(kit):
    return [
        kit.fit(val_check_interval=3),
        kit.fit(val_check_interval=0.4),
        kit.fit(val_check_interval=5, check_val_every_n_epoch=None),
        kit.fit(val_check_interval=2, accumulate_grad_batches=3),
    ]


@case(ddp=False)
def val_check_by_time(kit):
    enough = StopWhen(lambda: len(kit.trace.events) > 2)
    trace = kit.fit(Net(), enough, train=loader(4000), val_check_interval=timedelta(seconds=0.05), max_epochs=1)
    steps = [event[2] for event in trace if event[0] == "validation"]
    assert len(steps) > 1 and steps == sorted(steps)


@case
def check_val_every_n_epoch(kit):
    return kit.fit(check_val_every_n_epoch=2, max_epochs=4, num_sanity_val_steps=2)


@case
def reload_dataloaders(kit):
    class Growing(Net):
        def train_dataloader(self):
            return loader(30 + 17 * self.current_epoch)

        def val_dataloader(self):
            return loader(9 + self.current_epoch)

    kit.trainer(reload_dataloaders_every_n_epochs=1, max_epochs=3).fit(Growing())
    return kit.agreed()


@case
def step_and_epoch_schedulers(kit):
    def decay(optimizer, module):
        return lr_scheduler.ExponentialLR(optimizer, 0.9)

    return [
        kit.fit(Net(scheduled(decay, interval="step")), val_check_interval=3),
        kit.fit(Net(scheduled(decay, interval="step", frequency=4)), accumulate_grad_batches=2),
        kit.fit(Net(scheduled(decay, interval="epoch"), norm=False), train=loader(1), max_epochs=3),
    ]


@case
def one_cycle(kit):
    def one_cycle(optimizer, module):
        return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=module.trainer.estimated_stepping_batches)

    trace = kit.fit(Net(scheduled(one_cycle, interval="step")), accumulate_grad_batches=2, val_check_interval=4)
    return [trace, kit.last.estimated_stepping_batches]


@case
def reduce_on_plateau(kit):
    class Flat(Net):
        def validation_step(self, batch):
            self.log("val", torch.tensor(1.0), sync_dist=True)

    def plateau(optimizer, module):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    by_step = scheduled(plateau, monitor="val", interval="step", frequency=3)
    return kit.fit(Flat(scheduled(plateau, monitor="val")), max_epochs=4) + kit.fit(Flat(by_step), val_check_interval=3)


@case
def skipping_the_rest_of_an_epoch(kit):
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    trace = kit.fit(Skipping(), train=loader(800), val=None)
    assert kit.last.global_step < 20
    return [event[:2] for event in trace]


@case(ddp=False)
def one_rank_skips_the_last_step_before_a_stop(kit):
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if self.global_rank else None

    kit.fit(Skipping(), val_check_interval=1)
    assert (kit.last.current_epoch, kit.last.global_step) in [(2, steps) for steps in range(3)]


class Waiting(Net):
    """Waits for steps in each way that people write it."""

    def __init__(self):
        super().__init__()
        self.seen, self.rates, self.last = [], [19, 20], None

    def on_train_batch_start(self, batch, batch_idx):
        step = self.global_step
        tests = (step == 0, not step % 12, (step + 1) % 9 == 0, step in self.rates, step in (5, 33), step == 26.0)
        self.seen += [["start", number, int(step)] for number, holds in enumerate(tests) if holds]
        self.seen += [["index", self.current_epoch, index] for index in (0, 3, 22) if batch_idx == index]
        if step != self.last:
            self.last = step

    def on_train_batch_end(self, *_):
        step = self.trainer.global_step
        tests = (step == 1, step % 10 == 0, step % 7 == 3, step in [24, 25], step - 2 == 47, not step % 16 > 0)
        self.seen += [["end", number, int(step)] for number, holds in enumerate(tests) if holds]


@case
def steps_that_hooks_wait_for(kit):
    seen = []
    for ratios in ([3, 1, 1], [1, 8, 1]):
        pacing = {"window": 4, "ratios": ratios[: kit.ranks], "deal": "batches"} if kit.windowed else {}
        kit.fit(Waiting(), train=loader(100 * kit.ranks), val_check_interval=11, elche={"pacing": pacing})
        seen.append(kit.model.seen)
    return seen


@case
def steps_that_hooks_wait_for_under_manual_optimization_and_on_streams(kit):
    class WaitingGan(Gan):
        def on_train_batch_end(self, *_):
            if self.global_step % 10 == 0 or self.global_step == 24:
                self.seen.append(int(self.global_step))

    class Sharding(Waiting):
        def train_dataloader(self):
            return loader(100 * kit.ranks, sampler=DistributedSampler(range(100 * kit.ranks)))

    gan, sharding = WaitingGan(), Sharding()
    gan.seen = []
    kit.fit(gan, val=None, elche=kit.uneven())
    by_speed = kit.uneven(deal="batches") if kit.windowed else {}
    kit.trainer(use_distributed_sampler=False, elche=by_speed).fit(sharding)
    return [gan.seen, [each for each in sharding.seen if each[0] != "index"]]


@case
def batch_idx_follows_the_epoch(kit):
    class Indexing(Net):
        def training_step(self, batch, batch_idx):
            length = self.trainer.num_training_batches
            last = (batch_idx + 1 == length, (batch_idx + 1) % length == 0, self.trainer.is_last_batch)
            self.rows.append((int(batch_idx), (batch_idx + 1) % 3, last))
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            (indices, remainders, last), self.rows = zip(*self.rows, strict=True), []
            assert indices[0] == 0 < indices[1] and list(indices) == sorted(indices) and indices[-2] > 14, indices
            assert last == (*[(False,) * 3] * (len(last) - 1), (True,) * 3)
            assert list(remainders) == [(count + 1) % 3 for count in range(len(last))]
            self.ends.append(indices[-1])

    model = Indexing(norm=False)
    model.rows, model.ends = [], []
    for options in ({}, {"accumulate_grad_batches": 2}, {"val_check_interval": 24}):
        kit.fit(model, train=loader(96 * kit.ranks + 1), elche=kit.uneven(), **options)
    return model.ends


@case
def counters_are_plain_numbers_to_everything_else(kit):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def scaled(x, step, index):
        return x * step + index

    class Using(Net):
        def training_step(self, batch, batch_idx):
            numbers = {"step": self.global_step, "index": batch_idx, "next": [self.global_step + 1]}
            plain = json.loads(json.dumps(numbers))
            torch.save(numbers, file := io.BytesIO())
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            for copy in (loaded, pickle.loads(pickle.dumps(numbers)), yaml.safe_load(yaml.safe_dump(numbers))):
                assert copy == plain and type(copy["step"]) is type(copy["index"]) is type(copy["next"][0]) is int
            assert f"{numbers['step']:03d} {batch_idx!r}" == f"{plain['step']:03d} {plain['index']}"
            assert scaled(torch.ones(()), self.global_step, batch_idx) == plain["step"] + plain["index"]
            self.log("step", self.global_step)
            return self.loss(batch)

    kit.fit(Using(), val=None)
    assert len(graphs) <= 4


@case
def align_every(kit):
    class Periodic(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.indices.append(batch_idx)
            if self.global_step % 4 == 0:
                self.seen.append(["start", self.global_step])

        def on_train_batch_end(self, *_):
            if self.global_step % 4 == 0:
                weights = self.all_gather(self.net[0].weight.detach())
                self.seen.append(["end", self.global_step, bool((weights == weights[0]).all())])

    model = Periodic()
    model.seen, model.indices = [], []
    kit.fit(model, train=loader(200), max_epochs=1, elche={"pacing": {"align_every": 4}})
    assert [index % 7 for index in model.indices] == [count % 7 for count in range(len(model.indices))]
    return model.seen
