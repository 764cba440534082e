"""A project's loaders. A sample is its own index, and no sampler draws from a global generator."""

import random

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler, SequentialSampler


class ByEpoch(Sampler):
    """Two thirds of the samples, and other ones in each epoch."""

    def __init__(self, samples):
        self.samples, self.epoch = samples, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.samples - self.samples // 3

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.samples), len(self)))


class Buckets(BatchSampler):
    """Sorts what its sampler gives, as bucketing by length does."""

    def __iter__(self):
        order = sorted(self.sampler, key=lambda index: (index % 5, index))
        return iter(BatchSampler(order, self.batch_size, self.drop_last))


class Stream(IterableDataset):
    """Equally long on all ranks, or DDP would hang."""

    def __init__(self, samples):
        ranks = dist.get_world_size()
        self.indices = range(dist.get_rank(), -(-samples // ranks) * ranks, ranks)

    def __iter__(self):
        return iter(self.indices)


def loader(data):
    indices, size, options = range(data.samples), data.batch_size, {"num_workers": data.workers}
    if kind := {"batches": BatchSampler, "buckets": Buckets}.get(data.sampler):
        return DataLoader(indices, batch_sampler=kind(SequentialSampler(indices), size, data.drop_last), **options)
    options["drop_last"] = data.drop_last
    match data.sampler:
        case "stream":
            return DataLoader(Stream(data.samples), batch_size=size, **options)
        case "distributed":
            options["sampler"] = DistributedSampler(indices, seed=7)
        case "subset":
            options["sampler"] = [index for index in reversed(indices) if index % 4 != 1]
        case "repeats":
            options["sampler"] = random.Random(0).choices(indices, k=data.samples)
        case "by epoch":
            options["sampler"] = ByEpoch(data.samples)
    return DataLoader(indices, batch_size=size, shuffle=data.sampler == "shuffle", **options)
