"""Streams: `Shards`, which are dealt, and those that stay with their ranks."""

import json
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_flodl import Shards
from tests.compat.kit import Counting, case, dataset, everyone

SAMPLES = dataset(160)
UNEVEN = [0, 0, 1, 3, 70, 70, 75, 130, 131, 160]


def read(indices):
    """In an order of its own for each epoch."""
    assert data.get_worker_info() is None
    return (SAMPLES[index] for index in random.sample(indices, len(indices)))


def shards(ends=UNEVEN, read=read, **options):
    sources = [range(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
    return data.DataLoader(Shards(sources, read), 4, **options)


class Streaming(Counting):
    def __init__(self, epochs=1, samples=160):
        super().__init__(samples, epochs)
        self.validated = []

    def validation_step(self, batch):
        self.validated += batch[2].tolist()

    def validated_twice(self):
        return sorted(index for each in everyone(self.validated) for index in each) == sorted([*range(160)] * 2)


def account(kit):
    everyone(None)
    files = sorted(kit.folder.glob("elche/*/epochs.jsonl"))
    return [json.loads(line) for line in files[-1].read_text().splitlines()]


@case
def shards_of_one_size_are_read_once_under_any_strategy(kit):
    model, even = Streaming(2), list(range(40, 161, 40))
    trace = kit.fit(model, train=shards(even, num_workers=1), val=shards(even))
    assert model.counts == [1] * 320 and model.validated_twice()
    return [event[:2] for event in trace]


@case(ddp=False)
def shards_of_any_size_are_dealt(kit):
    for ends, options, elche in (
        (UNEVEN, {"num_workers": 2, "persistent_workers": True}, {"micro_batch": [None] * (kit.ranks - 1) + [3]}),
        ([160], {}, {}),
        (list(range(1, 161)), {}, kit.uneven()),
    ):
        model = Streaming(2)
        kit.fit(model, train=shards(ends, **options), val=shards(ends), elche=elche, accumulate_grad_batches=2)
        assert model.counts == [1] * 320
        assert model.validated_twice()
        assert [(row["data"], row["samples"], row["skipped"]) for row in account(kit)[-2:]] == [("shards", 160, 0)] * 2
    steps = [sum(report.steps[rank] for report in kit.trace.reports) for rank in range(2)]
    assert steps[0] > 1.5 * steps[1] or not kit.windowed


@case(ddp=False)
def shards_keep_collectives_in_step(kit):
    class Gathers(Streaming):
        def training_step(self, batch, batch_idx):
            assert kit.windowed or len(self.all_gather(torch.ones(1))) == kit.ranks
            return super().training_step(batch, batch_idx)

    kit.fit(Gathers(), train=shards([30, 47, 160]), val=None, max_epochs=1)
    assert kit.model.counts == [1] * 160


@case(ddp=False)
def a_read_that_raises_is_named_and_shards_resume(kit):
    def failing(indices):
        for number, sample in enumerate(read(indices)):
            if (indices.start, number) == (75, 41):
                raise OSError("the disk is gone")
            yield sample

    saved = kit.folder / "stop.ckpt"
    with pytest.raises(RuntimeError, match=r"Reading range\(75, 130\) failed after 41 samples. OSError: the disk is"):
        kit.fit(Streaming(), train=shards(read=failing), max_epochs=1, elche={"resilience": {"save_path": saved}})
    assert torch.load(saved, weights_only=True)["elche"]["ledger"]["offsets"]
    kit.fit(Streaming(), train=shards(), max_epochs=1, ckpt_path=saved)
    assert kit.model.counts == [1] * 160
    with pytest.raises(ValueError, match="the number of sources was 10"):
        kit.fit(Streaming(), train=shards([80, 160]), max_epochs=1, ckpt_path=saved)


# The samples in an epoch of the streams below.
SHORT = 96
FEW = dataset(SHORT)


class Own(data.IterableDataset):
    def __iter__(self):
        return (SAMPLES[index] for index in self.indices())

    def indices(self):
        return range(torch.distributed.get_rank(), SHORT, torch.distributed.get_world_size())


class Stateful(Own):
    """Each pass has another order, which only its state tells."""

    passes = place = 0

    def __iter__(self):
        order = random.Random(self.passes).sample(self.indices(), len(self.indices()))
        while self.place < len(order):
            self.place += 1
            yield SAMPLES[order[self.place - 1]]
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


class Wrapping(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


LOADERS = {
    "plain": lambda: data.DataLoader(Own(), 4),
    "stateful": lambda: StatefulDataLoader(Stateful(), 4),
    "sized": lambda: StatefulDataLoader(FEW, 4, sampler=data.DistributedSampler(FEW, shuffle=False)),
    "wrapped": lambda: data.DataLoader(Wrapping(shards(range(12, SHORT + 1, 12)).dataset), 4),
}


@case(ddp=False)
def a_stream_resumes_at_its_own_place(kit):
    class SavesInAStep(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == SHORT // 4 // kit.ranks + 2 and (trainer.is_global_zero or not kit.windowed):
                trainer.save_checkpoint(folder / "in a step.ckpt")

    for name, make in LOADERS.items():
        folder = kit.folder / name
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
        at_end = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        kit.fit(Streaming(2, SHORT), saver, at_end, SavesInAStep(), train=make(), val=None, elche=kit.uneven())
        assert kit.model.counts == [1] * 2 * SHORT and account(kit)[-1]["samples"] == SHORT
        for file in ("step=9", "step=12", "epoch=0", "in a step"):
            kit.fit(Streaming(2, SHORT), train=make(), val=None, ckpt_path=folder / f"{file}.ckpt")
            assert kit.model.counts == [1] * 2 * SHORT, (name, file)


@case(ddp=False)
def rejected_batches_of_a_stream_are_read_again(kit):
    class Spoils(Streaming):
        steps = 0

        def training_step(self, batch, batch_idx):
            self.steps += 1
            factor = torch.nan if (self.global_rank, self.steps) == (1, 4) else 1
            return super().training_step(batch, batch_idx) * factor

    for train, samples in ((shards(), 160), (LOADERS["plain"](), SHORT), (LOADERS["stateful"](), SHORT)):
        kit.fit(Spoils(samples=samples), train=train, val=None, max_epochs=1, elche=kit.uneven())
        assert kit.model.counts == [1] * samples and any(report.rejected for report in kit.trace.reports)


class InBatches(data.DistributedSampler):
    """As scvi-tools has it: the loader's `batch_size` is None."""

    def __iter__(self):
        return iter(data.BatchSampler(list(super().__iter__()), 4, drop_last=False))

    def __len__(self):
        return -(-self.num_samples // 4)


class CutOnce(data.DistributedSampler):
    """No other rank can draw its shard."""

    def __init__(self, samples):
        super().__init__(samples)
        self.shard = list(super().__iter__())

    def __iter__(self):
        return iter(self.shard)


class Grouping(data.BatchSampler):
    pass


@case
def the_users_own_distributed_sampler_is_dealt(kit):
    samples, results = dataset(156), []
    for kind, make in (
        ("list", lambda: {"batch_size": 4, "sampler": data.DistributedSampler(samples, seed=5)}),
        ("list", lambda: {"batch_sampler": Grouping(data.DistributedSampler(samples), 4, False)}),
        ("list", lambda: {"batch_size": None, "sampler": InBatches(samples)}),
        ("streams", lambda: {"batch_size": 4, "sampler": CutOnce(samples)}),
    ):
        model = Counting(156, 2)
        model.train_dataloader = lambda make=make: data.DataLoader(samples, **make())
        kit.trainer(use_distributed_sampler=False, elche=kit.uneven()).fit(model)
        assert model.counts == [1] * 312
        assert kit.ddp or [account(kit)[-1][name] for name in ("data", "samples")] == [kind, 156]
        results.append((kit.agreed(), model.net[0].weight.flatten().tolist()))
    return {"all": [trace for trace, _ in results], "sync": [weights for _, weights in results]}
