"""The epoch's list of batches."""

from itertools import chain, product

from lightning_flodl.plugin.loaders.batch_list import cut_without_padding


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
