"""The epoch's list of batches."""

import io
from itertools import chain, product

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_flodl.engine.loaders import packing
from lightning_flodl.engine.loaders.batch_list import EpochList, arrange, cut, cut_without_padding, draw_alone, pooled
from lightning_flodl.engine.loaders.sampler import CohortSampler
from lightning_flodl.engine.progress import Basis, Progress


def drawn(samples, ranks, size, *, drop_last=False, padded):
    sampler = CohortSampler(DistributedSampler(range(samples), ranks, 0), Basis(ranks, 1, 5), pads=True)
    sampler.set_epoch(3)
    loader = DataLoader(range(samples), size, sampler=sampler, drop_last=drop_last)
    return draw_alone(loader, sampler, Progress(ranks, 1, 5), padded=padded)


def in_turn(ranks):
    return [steps[tick] for tick in range(max(map(len, ranks))) for steps in ranks if tick < len(steps)]


def test_arrays_give_the_batches_of_torchs_samplers():
    for samples, ranks, size, drop_last in product([1, 2, 7, 30, 31, 49], [1, 2, 3], [1, 2, 4], [False, True]):
        shards = [DistributedSampler(range(samples), ranks, rank, seed=8) for rank in range(ranks)]
        ddps = [list(BatchSampler(shard, size, drop_last)) for shard in shards]
        unpadded = [list(shard)[: len(range(shard.rank, samples, ranks))] for shard in shards]
        for padded, batches in ((True, ddps), (False, cut_without_padding(unpadded, size, drop_last=drop_last))):
            steps = arrange([drawn(samples, ranks, size, drop_last=drop_last, padded=padded)], "min_size", 5, 2)
            assert list(steps) == in_turn([cut([(batch,) for batch in each[:5]], 2) for each in batches])
            assert steps.batches == len(ddps[0][:5])


def test_a_shorter_loader_is_cycled_or_left_out():
    both = [pooled([[[0], [2], [4]], [[1], [3], [5]]], 2), pooled([[[6], [8]], [[7], [9]]], 2)]
    for mode, end in (("min_size", []), ("max_size", [None, None]), ("max_size_cycle", [[6], [7]])):
        assert [step[0][1] for step in arrange(both, mode, None, 1)] == [[6], [7], [8], [9], *end]


@pytest.mark.parametrize("nominal", [1, 2, 3, 4])
def test_pooled_shards_of_any_lengths_fill_the_clocks_ranks_evenly(nominal):
    shards = [packing.pack([[n] for n in each]) for each in (range(9), (), range(20, 22))]
    steps = arrange([pooled(shards, nominal)], "min_size", None, 1)
    assert [step[0][0][0] for step in steps] == [0, 20, 1, 21, *range(2, 9)]
    assert steps.batches == -(-11 // nominal)


@pytest.mark.parametrize(
    ("make", "in_arrays"),
    [
        *((make, True) for make in (list, tuple, np.array, torch.tensor, max)),
        (lambda batch: list(np.array(batch)), True),
        (lambda batch: list(torch.tensor(batch)), True),
        (lambda batch: [(index, "large") for index in batch], False),
        (lambda batch: [str(index) for index in batch], False),
        (lambda batch: [2**70 + index for index in batch], False),
    ],
)
def test_a_stored_list_gives_indices_back_as_the_sampler_made_them(make, in_arrays):
    batches = [make([3, 1]), make([2**40]), make([0, 4, 5])]
    steps = arrange([pooled([packing.pack(batches[:1]), packing.pack(batches[1:])], 1)], "min_size", None, 1)
    assert isinstance(steps.loaders[0], packing.Packed) == in_arrays
    torch.save(steps.to_stored(), file := io.BytesIO())
    again = EpochList.from_stored(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert repr([step[0][0] for step in again]) == repr(batches) and again.digest == steps.digest


def test_shards_that_miss_or_repeat_a_part_do_not_have_each_sample_once():
    halves = [packing.pack(cut(list(range(rank, 99, 2)), 4)) for rank in (0, 1)]
    assert packing.has_each_once(packing.join(halves), 100)
    assert not any(packing.has_each_once(packing.join(halves[:1] * times), 100) for times in (1, 2, 3))


def test_indices_that_no_checkpoint_can_hold_are_not_stored():
    steps = arrange([pooled([packing.pack([slice(0, 2)])], 1)], "min_size", None, 1)
    assert steps[0] == [(slice(0, 2),)] and steps.to_stored() is None


def test_the_list_has_each_sample_once_and_no_new_lone_sample():
    for samples, ranks, size in product(range(1, 60), range(1, 6), range(1, 6)):
        shards = [list(range(rank, samples, ranks)) for rank in range(ranks)]
        batches = list(chain.from_iterable(cut_without_padding(shards, size, drop_last=False)))
        assert sorted(chain.from_iterable(batches)) == list(range(samples))
        ddp_has_one = size == 1 or len(shards[0]) % size == 1
        assert ddp_has_one or min(map(len, batches)) > 1, (samples, ranks, size)
        batches = list(chain.from_iterable(cut_without_padding(shards, size, drop_last=True)))
        kept = list(chain.from_iterable(batches))
        assert all(len(batch) == size for batch in batches) and len(set(kept)) == len(kept)
        assert len(batches) == min(samples // size, len(shards[0]) // size * ranks)
