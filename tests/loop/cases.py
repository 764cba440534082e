"""Cases for a loop of one's own, which share one pair of ranks: `python -m tests.loop.cases NAME...`.

Each case runs on both ranks, and leaves a file for each rank with its error, if any.
"""

import copy
import math
import os
import random
import sys
import time
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, TensorDataset

from lightning_flodl import Cohort, RunAborted, Shards
from tests.support.counting import Visits, fingerprint, visits

DEVICE = "cuda:0" if os.environ.get("FLODL_TEST_DEVICE") == "cuda" else "cpu"
UNEVEN = {"window": 4, "ratios": [3, 1]}
INPUTS = torch.randn(96, 16, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS[:, :1] - INPUTS[:, 1:2].tanh())
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def cohort_of(mode="cpu_cadence", **options):
    return Cohort(mode, devices=[DEVICE] * 2, **options)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(DEVICE)


def loss_of(model, batch):
    return mse_loss(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_alike(*values):
    first, second = everyones(values)
    assert first == second


@contextmanager
def training(mode="cpu_cadence", **options):
    with cohort_of(mode, **options) as cohort:
        model = net()
        yield cohort, *cohort.setup(model, torch.optim.SGD(model.parameters(), 0.05))


def refused(text):
    """The rank that makes the mistake gets its own error. One that comes later learns of that."""
    return pytest.raises((RuntimeError, ValueError, TypeError, RunAborted), match=text)


def as_one_process(accumulate):
    """Plain SGD on DDP's global batches."""
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in DataLoader(DATA, 2 * 4 * accumulate):
        take_step(model, optimizer, batch)
    return model


@case
def sync_modes_end_at_ddps_parameters():
    slices = {"pacing": {"deal": "samples", "ratios": [3, 1]}}
    for mode, accumulate, options in [
        ("cpu_sync", 1, {}),
        ("nccl_sync", 3, {}),
        ("cpu_sync", 1, slices),
        ("nccl_sync", 2, slices),
        ("cpu_sync", 2, {"micro_batch": [None, 3]}),
    ]:
        with training(mode, **options) as (cohort, model, optimizer):
            for span in cohort.train(DataLoader(DATA, 4), epochs=1, accumulate=accumulate):
                for batch in span:
                    (loss_of(model, batch) * span.loss_weight).backward()
                    if span.ends_step:
                        optimizer.step()
                        optimizer.zero_grad()
            assert cohort.step == cohort.steps_per_epoch(DataLoader(DATA, 4), accumulate) == 12 // accumulate
        torch.testing.assert_close(model.state_dict(), as_one_process(accumulate).state_dict(), atol=1e-5, rtol=0)


class Backwards:
    """A batch sampler of one's own, written for one process."""

    def __len__(self):
        return 24

    def __iter__(self):
        return iter([list(range(first, first + 4)) for first in range(92, -1, -4)])


@case
def every_kind_of_data_is_trained_on_once():
    def sharded():
        return DataLoader(range(96), 4, sampler=DistributedSampler(range(96)))

    kinds = [
        ("cpu_cadence", lambda: DataLoader(range(96), 5, shuffle=True, num_workers=1)),
        ("cpu_async", sharded),
        ("nccl_cadence", lambda: DataLoader(range(96), batch_sampler=Backwards())),
        ("cpu_cadence", lambda: DataLoader(range(96), 4, sampler=torch.utils.data.SubsetRandomSampler(range(96)))),
        ("cpu_cadence", lambda: DataLoader(range(96), batch_sampler=BatchSampler(RandomSampler(range(96)), 4, False))),
        ("cpu_cadence", lambda: list(torch.arange(96).split(4))),
        ("cpu_cadence", lambda: DataLoader(Shards(range(0, 96, 8), lambda first: range(first, first + 8)), 4)),
    ]
    for mode, make in kinds:
        with cohort_of(mode, pacing=UNEVEN) as cohort:
            model = Visits(96, 2).to(DEVICE)
            model, optimizer = cohort.setup(model, torch.optim.SGD(model.parameters(), 0.1))
            data = make()
            ends = []
            for span in cohort.train(data, epochs=2):
                for batch in span:
                    optimizer.zero_grad()
                    model(batch.to(DEVICE), span.epoch).backward()
                    optimizer.step()
                ends.append((span.epoch, span.ends_epoch, cohort.step))
            assert visits(model.rows) == [1] * 2 * 96
            assert [end[:2] for end in ends] == [(0, True), (1, True)]
            if not isinstance(getattr(data, "dataset", None), Shards):
                assert ends[1][2] == 2 * cohort.steps_per_epoch(data)


@case
def schedulers_follow_the_cohort_in_a_span_and_the_script_between_spans():
    with cohort_of(pacing={"window": 1, "ratios": [8, 1]}) as cohort:
        model = net()
        first = torch.optim.SGD(model[0].parameters(), 1e-2)
        second = torch.optim.Adam(model[2].parameters(), 1e-2)
        by_step = CosineAnnealingLR(first, 3 * cohort.steps_per_epoch(DataLoader(DATA, 4)))
        _, _, _, by_step, by_epoch = cohort.setup(model, first, second, by_step, ExponentialLR(second, 0.5))
        stops = []
        for span in cohort.train(DataLoader(DATA, 4), epochs=3, max_steps=31, every=5):
            for batch in span:
                second.zero_grad()
                take_step(model, first, batch)
                second.step()
                by_step.step()
            if span.ends_epoch:
                by_epoch.step()
            stops.append(cohort.step)
            assert by_step.get_last_lr() == pytest.approx([0.005 * (1 + math.cos(math.pi * cohort.step / 36))])
            assert_alike(fingerprint(model))
        assert stops == [5, 10, 12, 15, 20, 24, 25, 30, 31]
        assert by_epoch.get_last_lr() == [0.0025] and isinstance(by_step, CosineAnnealingLR)


@case
def autocast_a_scaler_clipping_and_an_average_of_the_weights():
    """Rank 1 overflows in one step of the first optimizer, and so leaves that step out."""
    for mode in ("cpu_cadence", "cpu_sync"):
        with cohort_of(mode) as cohort:
            model = net()
            optimizers = [torch.optim.AdamW(layer.parameters(), 1e-2) for layer in (model[0], model[2])]
            scaler = torch.amp.GradScaler(cohort.device.type)
            moving = torch.optim.swa_utils.AveragedModel(model)
            cohort.setup(model, *optimizers, scaler, moving)
            before = loss_of(model, DATA[:]).item()
            overflows = cohort.rank == 1
            for span in cohort.train(DataLoader(DATA, 4, shuffle=True), epochs=12):
                for batch in span:
                    model.zero_grad()
                    with torch.autocast(cohort.device.type, torch.bfloat16):
                        loss = loss_of(model, batch)
                    scaler.scale(loss).backward()
                    if overflows:
                        model[0].weight.grad.fill_(math.inf)
                        overflows = False
                    for optimizer in optimizers:
                        scaler.unscale_(optimizer)
                        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
                        scaler.step(optimizer)
                    scaler.update()
                    moving.update_parameters(model)
                    cohort.log_loss(loss)
            assert everyones(scaler.get_scale()) == [2.0**16, 2.0**15]
            assert loss_of(model, DATA[:]).item() < before / 2
            assert_alike(fingerprint(model), fingerprint(moving))


@case
def a_compiled_model_a_closure_and_an_outer_optimizer():
    with cohort_of(pacing=UNEVEN, averaging={"outer": lambda each: torch.optim.SGD(each, 0.7, 0.5)}) as cohort:
        plain = net()
        model, optimizer = cohort.setup(torch.compile(plain, backend="aot_eager"), torch.optim.Adam(plain.parameters()))

        def closure(batch):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        for span in cohort.train(DataLoader(DATA, 4), epochs=3):
            for batch in span:
                optimizer.step(lambda batch=batch: closure(batch))
        cohort.save("compiled.pt")
        dist.barrier()
        saved = torch.load("compiled.pt", "cpu")
        torch.testing.assert_close(saved["modules"], [plain.state_dict()], check_device=False, atol=0, rtol=0)
        assert saved["elche"]["outer_optimizer"] and loss_of(model, DATA[:]) < loss_of(net(), DATA[:])


@case
def one_rank_ends_the_training_for_all():
    for how in ("break", "stop", "break before the batches"):
        with training() as (cohort, model, optimizer):
            for span in cohort.train(DataLoader(DATA, 4), epochs=50, every=6):
                if how == "break before the batches" and cohort.step == 18:
                    break
                for batch in span:
                    time.sleep(0.002)
                    take_step(model, optimizer, batch)
                    if how == "stop" and cohort.rank == 0 and cohort.step >= 12:
                        cohort.stop()
                if how == "break" and cohort.rank == 1 and cohort.step == 18:
                    break
            assert 12 < cohort.step <= 24 if how == "stop" else cohort.step == 18
            assert_alike(cohort.step, fingerprint(model))


@case
def a_load_goes_on_as_an_unbroken_run_does():
    def run(steps, path=None):
        with cohort_of(pacing=UNEVEN, averaging={"outer": "mean"}) as cohort:
            model = net()
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            _, _, scheduler, kept = cohort.setup(model, optimizer, ExponentialLR(optimizer, 0.9), {"stops": []})
            if path:
                cohort.load(path)
                assert kept == {"stops": [8, 12, 16]} and cohort.step == 16
            for span in cohort.train(DataLoader(DATA, 4, shuffle=True), max_steps=steps, every=8):
                for batch in span:
                    take_step(model, optimizer, batch)
                    scheduler.step()
                kept["stops"].append(cohort.step)
                cohort.save(f"step{cohort.step}.pt")
        return model.state_dict(), kept["stops"], scheduler.get_last_lr()

    unbroken = run(30)
    torch.testing.assert_close(run(30, "step16.pt"), unbroken, atol=1e-6, rtol=0)


@case
def a_later_call_trains_on_with_what_is_set_up_in_between():
    with cohort_of(pacing=UNEVEN) as cohort:
        model = net()
        model[0].requires_grad_(False)
        frozen = copy.deepcopy(model[0].state_dict())
        _, optimizer = cohort.setup(model, torch.optim.SGD(model[2].parameters(), 0.05))
        for span in cohort.train(DataLoader(DATA, 4), epochs=1):
            for batch in span:
                take_step(model, optimizer, batch)
        torch.testing.assert_close(model[0].state_dict(), frozen, atol=0, rtol=0)
        cohort.save("first.pt")
        model.requires_grad_(True)
        optimizer = cohort.setup(torch.optim.SGD(model.parameters(), 0.05))
        for span in cohort.train(DataLoader(DATA, 8), epochs=2):
            for batch in span:
                take_step(model, optimizer, batch)
        assert (span.epoch, cohort.step) == (2, 24) and not model[0].weight.equal(frozen["weight"])
        assert_alike(fingerprint(model))


@case
def what_rank_0_alone_decides_between_spans_holds_for_all():
    with training(pacing=UNEVEN) as (cohort, model, optimizer):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        plateau, kept = cohort.setup(plateau, {"seen": [], "own": torch.zeros(())})
        for span in cohort.train(DataLoader(DATA, 4), epochs=5):
            for batch in span:
                assert optimizer.param_groups[0]["lr"] == 0.05 * 0.5 ** max(0, span.epoch - 1)
                assert kept["seen"] == list(range(span.epoch))
                kept["own"] += len(batch[0])
                take_step(model, optimizer, batch)
            if cohort.rank == 0:
                plateau.step(1.0)
                kept["seen"].append(span.epoch)
        assert plateau.best == 1.0
        assert sum(everyones(kept["own"].item())) == 5 * len(DATA)
        if cohort.rank == 0:
            model.load_state_dict(net().state_dict())
            optimizer.param_groups[0]["lr"] = 0.0
        for span in cohort.train(DataLoader(DATA, 4), epochs=1):
            for batch in span:
                take_step(model, optimizer, batch)
        torch.testing.assert_close(model.state_dict(), net().state_dict())


@case
def a_run_that_goes_on_draws_other_random_numbers_than_it_began_with():
    def draws(epochs, path=None):
        with training("cpu_sync") as (cohort, model, optimizer):
            random.seed(cohort.rank)
            np.random.seed(cohort.rank)
            torch.manual_seed(cohort.rank)
            if path:
                cohort.load(path)
            drawn = []
            for span in cohort.train(range(4), epochs=epochs):
                for _ in span:
                    drawn += [random.random(), np.random.rand(), torch.rand(()).item()]
                    take_step(model, optimizer, DATA[:4])
            cohort.save(f"drawn{epochs}.pt")
        return [each for rank in everyones(drawn) for each in rank]

    assert len({*draws(1), *draws(2, "drawn1.pt"), *draws(3, "drawn2.pt")}) == 3 * 4 * 3


@case
def a_schedule_as_long_as_one_process_would_train_is_pointed_out():
    with training() as (cohort, model, optimizer), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cohort.setup(CosineAnnealingLR(optimizer, 2 * 24))
        for span in cohort.train(DataLoader(DATA, 4), epochs=2):
            for batch in span:
                take_step(model, optimizer, batch)
        texts = everyones([str(each.message) for each in caught])[0]
    assert any("lasts 48 steps, and this call of train() has 24" in text for text in texts)


def misuse(text, body, after=lambda *_: None, mode="cpu_cadence", train=None, **options):
    with refused(text), training(mode, **options) as (cohort, model, optimizer):
        for span in cohort.train(DataLoader(DATA, 1), epochs=2, **train or {}):
            for batch in span:
                if body(cohort, model, optimizer, batch) == "break":
                    break
            after(cohort, model, optimizer)


@case
def misuse_is_refused_with_the_fix():
    def step(cohort, *arguments):
        take_step(*arguments)

    def by_own_count(cohort, model, optimizer, batch):
        optimizer.param_groups[0]["lr"] *= 0.9
        take_step(model, optimizer, batch)

    def with_another(cohort, model, optimizer, batch):
        take_step(model, torch.optim.Adam(model.parameters()), batch)

    misuse("all_reduce was called inside a span.*Move it behind", lambda *_: dist.all_reduce(torch.ones(1)))
    misuse("A span was left unfinished.*cohort.stop", lambda *_: "break")
    misuse("This Adam was not given to setup", with_another)
    misuse(r"SGD.step\(\) was called outside a span", step, lambda _, __, optimizer: optimizer.step())
    misuse("before the last batch of an accumulation.*span.ends_step", step, train={"accumulate": 2})
    misuse(r"save\(\) was called inside a span", lambda cohort, *_: cohort.save("never.pt"))
    misuse("Compute the rate from cohort.step", by_own_count)
    misuse("No optimizer has stepped.*accumulate", lambda *_: None)
    with refused("Epoch 0 has no batch"), training() as (cohort, _, _):
        next(cohort.train(DataLoader(range(3), 4, drop_last=True), epochs=2))
    misuse("span.loss_weight", lambda *_: None, micro_batch=1)
    with refused("has a scheduler that setup was not given"), training() as (cohort, _, optimizer):
        ExponentialLR(optimizer, 0.5)
        next(cohort.train(range(4), epochs=1))
    with refused("draws other samples on each rank"), training() as (cohort, _, _):
        next(cohort.train(DataLoader(DATA, 4, sampler=OwnPart(range(cohort.rank, 96, 2))), epochs=1))


class OwnPart:
    """A sampler that yields only some indices, and does not say that it shards."""

    def __init__(self, indices):
        self.hidden = indices

    def __len__(self):
        return len(self.hidden)

    def __iter__(self):
        return iter(self.hidden)


@case
def the_trainer_a_cohort_and_fabric_end_at_the_same_parameters():
    """This must be the first case of its process, since a Trainer cannot follow a Cohort."""
    from tests.loop import parity

    parity.check(DEVICE, net, DATA)


def main(*names):
    for name in names:
        error = ""
        try:
            CASES[name]()
        except BaseException:
            error = traceback.format_exc()
        Path(f"{name}.{os.environ.get('RANK', 0)}").write_text(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
