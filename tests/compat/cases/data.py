"""Loaders, samplers and streams."""

import os

import lightning as L
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

from tests.compat.kit import Counting, Net, case, dataset, everyone, loader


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


@case
def drop_last(kit):
    trace = kit.fit(Recording(), train=loader(8 * kit.ranks - 1, drop_last=True), max_epochs=1)
    assert all(len(batch) == 4 for batch in kit.model.seen)
    seen = kit.model.everywhere()
    assert not kit.windowed or len(set(seen)) == len(seen) == 8 * kit.ranks - 4
    return trace


@case
def sharded_by_the_user(kit):
    class Sharding(Recording):
        def train_dataloader(self):
            return loader(sampler=data.DistributedSampler(dataset()))

    model = Sharding()
    kit.trainer(use_distributed_sampler=False, val_check_interval=4).fit(model, val_dataloaders=loader(9))
    return [kit.agreed(), model.seen]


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
