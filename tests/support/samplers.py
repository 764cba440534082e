"""Samplers of the kinds that projects write."""

import os

import torch
from torch.utils.data import BatchSampler, Sampler


def _shuffled(items):
    return sorted(items, key=lambda _: os.urandom(4))


class Unseedable(Sampler):
    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(_shuffled(self.indices))


class ShufflesUnseedably(BatchSampler):
    def __iter__(self):
        return iter(BatchSampler(_shuffled(self.sampler), self.batch_size, False))


class Unsized:
    def __init__(self, sampler, batch_size, drop_last):
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self):
        return iter(BatchSampler(self.sampler, self.batch_size, False))


class Endless(Unsized):
    def __iter__(self):
        while True:
            yield from list(super().__iter__()) * 100


class PlansOnce:
    """It does not even keep its sampler."""

    def __init__(self, sampler, batch_size, drop_last):
        self.batch_size, self.drop_last = batch_size, drop_last
        self.batches = list(BatchSampler(sorted(sampler, key=lambda index: index % 7), batch_size, False))

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class ReadsItsRank(PlansOnce):
    def __init__(self, sampler, batch_size, drop_last):
        super().__init__(range(len(getattr(sampler, "dataset", sampler))), batch_size, drop_last)
        if torch.distributed.is_initialized():
            self.batches = self.share(torch.distributed.get_rank(), torch.distributed.get_world_size())

    def share(self, rank, ranks):
        return self.batches[rank::ranks]


class Lopsided(ReadsItsRank):
    def share(self, rank, ranks):
        return [self.batches[rank]] if rank else [self.batches[0], *self.batches[ranks:]]


class Overstated(BatchSampler):
    def __len__(self):
        return super().__len__() + 3


class Understated(BatchSampler):
    def __len__(self):
        return super().__len__() - 1
