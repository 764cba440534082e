"""Loaders, samplers and streams."""

import os

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

from tests.compat.kit import Counting, Net, case, dataset, everyone, loader
from tests.support import samplers as own


class Recording(Net):
    def __init__(self, pick=lambda batch: batch):
        super().__init__(norm=False)
        self.seen, self.pick = [], pick

    def training_step(self, batch, batch_idx):
        self.seen.append(self.pick(batch)[2].tolist())
        return super().training_step(self.pick(batch), batch_idx)

    def everywhere(self):
        return sorted(index for batches in everyone(self.seen) for batch in batches for index in batch)


@case
def datamodule(kit):
    class Module(L.LightningDataModule):
        def prepare_data(self):
            kit.folder.mkdir(exist_ok=True)
            with (kit.folder / "prepared").open("a") as file:
                file.write("x")

        def setup(self, stage):
            self.prepared = (kit.folder / "prepared").read_text()

        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return loader(21)

    module = Module()
    kit.trainer().fit(Net(), module)
    return [kit.agreed(), module.prepared]


@case
def workers(kit):
    def with_pid(samples):
        return [*data.default_collate(samples), os.getpid()]

    class Watching(Counting):
        def training_step(self, batch, batch_idx):
            self.pids.add(batch[3])
            return super().training_step(batch, batch_idx)

    traces = []
    for persistent in (True, False):
        model = Watching(211, 2)
        model.pids = set()
        train = loader(211, shuffle=True, num_workers=2, persistent_workers=persistent, collate_fn=with_pid)
        traces.append(kit.fit(model, train=train, val_check_interval=7, elche=kit.uneven()))
        kit.assert_once(model.counts)
        assert len(model.pids) == (2 if persistent else 4), "workers were restarted within an epoch"
    return traces


@case
def samplers(kit):
    class Drifting(Counting):
        def on_train_batch_end(self, *_):
            torch.rand(0 if kit.ddp else 1 + self.global_rank)

    trace = kit.fit(Drifting(83, 2), train=loader(sampler=data.SubsetRandomSampler(range(0, 72, 2))))
    assert kit.model.counts == [int(index % 2 == 0 and index < 72) for index in range(83)] * 2
    weighted = data.WeightedRandomSampler(torch.arange(83), 60, generator=torch.Generator().manual_seed(3))
    return [trace, kit.fit(Recording(), train=loader(sampler=weighted)), kit.model.everywhere()]


@case(ddp=False)
def a_sampler_with_its_own_randomness(kit):
    class Unseeded(data.Sampler):
        def __len__(self):
            return 84

        def __iter__(self):
            return iter(sorted(range(84), key=lambda _: os.urandom(4)))

    kit.fit(Counting(84, 2), train=loader(84, sampler=Unseeded()))
    assert kit.model.counts == [1] * 168


@case
def batch_samplers_and_subclasses(kit):
    class Reversed(data.BatchSampler):
        def __iter__(self):
            return (batch[::-1] for batch in super().__iter__())

    class Wrapping(data.DataLoader):
        def __iter__(self):
            yield from ({"batch": batch} for batch in super().__iter__())

    batches = Reversed(data.SequentialSampler(range(90)), 4, False)
    traces = [kit.fit(Recording(), train=data.DataLoader(dataset(90), batch_sampler=batches))]
    seen = sorted(batch for each in everyone(kit.model.seen) for batch in each)
    traces.append(kit.fit(Recording(lambda batch: batch["batch"]), train=Wrapping(dataset(90), 4, num_workers=1)))
    return [traces, seen, kit.model.everywhere()]


def batched(kind, samples=48):
    return data.DataLoader(dataset(samples), batch_sampler=kind(data.SequentialSampler(range(samples)), 4, False))


@case
def batch_samplers_are_pooled(kit):
    results = []
    for kind, options in (
        (own.Unsized, {}),
        (own.Unsized, {"limit_train_batches": 4, "accumulate_grad_batches": 3}),
        (own.PlansOnce, {"val_check_interval": 0.5}),
        (own.ReadsItsRank, {}),
        (own.Overstated, {"val": None}),
        (own.Understated, {}),
    ):
        trace = kit.fit(Recording(), train=batched(kind), **options)
        results.append([trace, sorted(batch for each in everyone(kit.model.seen) for batch in each)])
    endless = kit.fit(Recording(), train=batched(own.Endless), max_steps=8, val=None)
    return [results, endless]


@case(ddp=False)
def batch_samplers_with_unequal_shards(kit):
    for kind, samples in ((own.Lopsided, 48), (own.PlansOnce, 49), (own.PlansOnce, 1)):
        trace = kit.fit(Counting(samples, 2), train=batched(kind, samples))
        kit.assert_once(kit.model.counts)
        assert [event[0] for event in trace].count("validation") == 2


@case(ddp=False)
def a_batch_sampler_that_ignores_its_shard(kit):
    class Episodes(data.BatchSampler):
        def __iter__(self):
            return (torch.randperm(48)[:4] for _ in range(len(self)))

    kit.fit(Recording(), train=batched(Episodes))
    batches = [tuple(batch) for each in everyone(kit.model.seen) for batch in each]
    assert len(set(batches)) == len(batches) == 24


@case(ddp=False)
def reloaded_data_drawn_at_random(kit):
    """Under DDP the ranks' generators stay alike, so they draw the same part."""

    class Redrawing(Recording):
        def train_dataloader(self):
            self.parts.append(torch.randperm(83)[:24].tolist())
            return data.DataLoader(data.Subset(dataset(), self.parts[-1]), 4)

        def on_train_batch_end(self, *_):
            torch.rand(1 + self.global_rank)

    model = Redrawing()
    model.parts = []
    kit.trainer(reload_dataloaders_every_n_epochs=1, limit_val_batches=0).fit(model)
    assert model.parts[0] != model.parts[1] and model.everywhere() == sorted(model.parts[0] + model.parts[1])


@case
def numbers_and_indices_of_any_type(kit):
    results = []
    for indices in (np.arange(8, 40), torch.arange(8, 40), tuple(range(8, 40))):
        for train in (data.DataLoader(data.Subset(dataset(), indices), 4), loader(sampler=indices)):
            results.append([kit.fit(Recording(), train=train, val=None, max_epochs=1), kit.model.everywhere()])
    numbers = {"max_steps": 5, "min_steps": 2, "accumulate_grad_batches": 2, "log_every_n_steps": 2}
    numbers |= {"limit_train_batches": 8, "val_check_interval": 4}
    saver = L.pytorch.callbacks.ModelCheckpoint(kit.folder, "{step}", every_n_train_steps=np.int64(2), save_top_k=-1)
    options = {name: np.int64(value) for name, value in numbers.items()}
    results.append(list(kit.fit(Net(), saver, **options)))
    assert kit.ddp or torch.load(kit.folder / kit.checkpoints()[0], weights_only=True)["global_step"] == 2
    return [results, kit.checkpoints(), kit.fit(max_steps=4.0)]


@case
def drop_last(kit):
    trace = kit.fit(Recording(), train=loader(8 * kit.ranks - 1, drop_last=True), max_epochs=1)
    assert all(len(batch) == 4 for batch in kit.model.seen)
    seen = kit.model.everywhere()
    assert not kit.windowed or len(set(seen)) == len(seen) == 8 * kit.ranks - 4
    return trace


@case
def several_loaders(kit):
    results = []
    for train, pick in (
        ({"a": loader(48), "b": loader(24)}, "b"),
        ([loader(48), loader(24)], 0),
        (CombinedLoader([loader(48), loader(24)], "min_size"), 0),
    ):
        trace = kit.fit(Recording(lambda batch, pick=pick: batch[pick]), train=train, val=[loader(9), loader(21)])
        results.append([trace, kit.model.everywhere()])
    return results


class Stream(data.IterableDataset):
    def __init__(self, sizes):
        self.sizes = sizes

    def __iter__(self):
        rank, samples = torch.distributed.get_rank(), dataset(1000)
        return (samples[100 * rank + index % 100] for index in range(self.sizes[rank]))


class SizedStream(Stream):
    def __len__(self):
        return self.sizes[torch.distributed.get_rank()]


@case
def streams(kit):
    results = []
    for kind, options in (
        (Stream, {}),
        (SizedStream, {"accumulate_grad_batches": 3}),
        (Stream, {"val_check_interval": 4}),
    ):
        trace = kit.fit(Recording(), train=data.DataLoader(kind([40] * 3), 4), **options)
        results.append([trace, kit.model.everywhere()])
    endless = data.DataLoader(Stream([10**9] * 3), 4)
    return [results, kit.fit(train=endless, limit_train_batches=7), kit.fit(train=endless, max_steps=9, val=None)]


@case(ddp=False)
def streams_of_unequal_length(kit):
    sizes = [60, 8, 22][: kit.ranks]
    for kind in (Stream, SizedStream):
        trace = kit.fit(Recording(), train=data.DataLoader(kind(sizes), 4))
        expected = [100 * rank + index for rank, size in enumerate(sizes) for index in range(size)]
        assert kit.model.everywhere() == sorted(expected * 2)
        ticks = -(-sum(-(-size // 4) for size in sizes) // kit.ranks)
        assert [event[2] for event in trace if event[0] == "validation"] == [ticks, 2 * ticks]


@case
def dataloader_iter(kit):
    class Fetching(Recording):
        def training_step(self, dataloader_iter):
            batch, *_ = next(dataloader_iter)
            self.seen.append(batch[2].tolist())
            return self.loss(batch)

    return [kit.fit(Fetching(), train=loader(48)), kit.model.everywhere()]
