"""Cutting a batch into pieces, and putting it together again."""

from collections import namedtuple

import pytest
import torch
from torch.utils.data import default_collate

from lightning_flodl.cli import parsing
from lightning_flodl.core.errors import UsageError
from lightning_flodl.core.options import micro_batches
from lightning_flodl.data.pieces import Splitting, Unjoinable, joined
from lightning_flodl.plugin.lightning.piece_logs import Entry, weights_of

Pair = namedtuple("Pair", "x y")
COLLATES = {
    "fields": lambda samples: default_collate([(torch.full((2,), each), each) for each in samples]),
    "named": lambda samples: default_collate([Pair(torch.ones(3) * each, each) for each in samples]),
    "mapping": lambda samples: default_collate([{"x": each, "name": str(each)} for each in samples]),
    "detection": lambda samples: ([torch.full((3, 2), each) for each in samples], [{"id": each} for each in samples]),
    "labels": lambda samples: [each * 0 for each in samples],
}


@pytest.mark.parametrize("name", COLLATES)
@pytest.mark.parametrize(("samples", "size"), [(4, 2), (6, 3), (7, 3), (5, 1), (33, 32)])
def test_pieces_join_to_the_whole_batch(name, samples, size):
    collate = COLLATES[name]
    pieces = Splitting(collate, size, None)(list(range(samples)))
    assert sum(pieces.sizes) == samples and max(pieces.sizes) <= min(size, min(pieces.sizes) + 1)
    assert repr(joined(pieces.parts, pieces.sizes)) == repr(collate(list(range(samples))))


def test_pieces_with_their_own_padding_do_not_join():
    with pytest.raises(Unjoinable):
        joined([torch.zeros(2, 5), torch.zeros(2, 6)], [2, 2])


def test_a_collate_that_drops_samples_drops_pieces():
    splitting = Splitting(lambda samples: [each for each in samples if each] or None, 2, None)
    assert splitting([0, 0, 1, 1]).parts == [[1, 1]] and splitting([0, 0, 0]) is None


@pytest.mark.parametrize(
    ("sizes", "given", "expected"),
    [
        ([3, 2], [None, None], ([3, 2], 5)),
        ([1, 1], [1, 1], ([1, 1], 2)),
        ([2, 2], [4, 4], ([2, 2], 4)),
        ([3, 2], [32, 32], ([3, 2], 32)),
        ([2, 2], [128, 128], ([128, 128], 256)),
        ([2, 2], [90, 30], ([90, 30], 120)),
    ],
)
def test_a_logged_batch_size_counts_samples_or_tokens_or_is_fixed(sizes, given, expected):
    assert weights_of([Entry(0, {"batch_size": n}, size) for size, n in zip(sizes, given, strict=True)]) == expected


def test_sizes_as_people_give_them():
    assert micro_batches(4) == (4,) and micro_batches([None, 2]) == (None, 2)
    assert parsing.micro_batches("4", 2) == [4, 4] and parsing.micro_batches("[None, 2,]", 2) == [0, 2]
    for bad in (0, -1, 2.5, True, "4", [], [2, 0]):
        with pytest.raises(ValueError, match=r"micro_batch=.* is not valid"):
            micro_batches(bad)
    for bad, text in (("0", "is not valid"), ("four", "is not valid"), ("1,2,3", "has 3 sizes, and the host has 2")):
        with pytest.raises(UsageError, match=text):
            parsing.micro_batches(bad, 2)
