"""Cutting a batch into pieces, and putting it together again."""

from collections import namedtuple

import pytest
import torch
from torch.utils.data import default_collate

from lightning_flodl.cli import parsing
from lightning_flodl.core.errors import UsageError
from lightning_flodl.core.options import micro_batches
from lightning_flodl.data.joining import Join
from lightning_flodl.data.pieces import Splitting
from lightning_flodl.plugin.patches.trainer.piece_logs import Entry, weights_of


def refuse(what):
    raise ValueError(what)


Pair = namedtuple("Pair", "x y")
COLLATES = {
    "fields": lambda samples: default_collate([(torch.full((2,), each), each) for each in samples]),
    "named": lambda samples: default_collate([Pair(torch.ones(3) * each, each) for each in samples]),
    "mapping": lambda samples: default_collate([{"x": each, "name": str(each)} for each in samples]),
    "detection": lambda samples: ([torch.full((3, 2), each) for each in samples], [{"id": each} for each in samples]),
    "rows": lambda samples: [[float(each), each + 0.5] for each in samples],
    "records": lambda samples: [{"label": "a", "score": each / 2} for each in samples],
    "views": lambda samples: [[torch.tensor(samples), -torch.tensor(samples)], list(map(str, samples))],
    "logits": lambda samples: list(torch.tensor(samples)[:, None] + torch.arange(2)),
    "lists": lambda samples: [list(map(str, samples)), list(samples)],
    "labels": lambda samples: [each * 0 for each in samples],
}

# In pieces of these sizes, a sequence's entries could be fields as well as samples.
AMBIGUOUS = {(4, 2): ("detection", "rows", "views", "logits", "lists"), (6, 3): ("detection",)}


@pytest.mark.parametrize("name", COLLATES)
@pytest.mark.parametrize(("samples", "size"), [(4, 2), (6, 3), (7, 3), (5, 1), (33, 32)])
def test_pieces_join_to_the_whole_batch(name, samples, size):
    collate = COLLATES[name]
    pieces = Splitting(collate, size)(list(range(samples)))
    assert sum(pieces.sizes) == samples and max(pieces.sizes) <= min(size, min(pieces.sizes) + 1)
    whole = repr(collate(list(range(samples))))
    if name in AMBIGUOUS.get((samples, size), ()):
        with pytest.raises(ValueError, match="predictions"):
            Join(pieces.sizes, "predictions", refuse)(pieces.parts)
    else:
        for kind in ("outputs", "predictions"):
            assert repr(Join(pieces.sizes, kind, pytest.fail)(pieces.parts)) == whole
    if size != 2 or name not in ("logits", "lists"):
        assert repr(Join(pieces.sizes, "batch", pytest.fail)(pieces.parts)) == whole


def test_what_cannot_be_joined_raises_when_it_is_used():
    parts = [{"ids": torch.tensor([n, n]), "tokens": torch.zeros(2, 5 + n)} for n in range(2)]
    whole = Join([2, 2], "batch", refuse)(parts)
    assert whole["ids"].tolist() == [0, 0, 1, 1]
    for use in (len, list, bool, torch.sum, lambda each: each.shape, lambda each: each[0], lambda each: 2 * each):
        with pytest.raises(ValueError, match=r"batch\['tokens'\]"):
            use(whole["tokens"])
    with pytest.raises(ValueError, match=r"predictions\['tokens'\]"):
        Join([2, 2], "predictions", refuse)(parts)


def test_single_numbers_in_outputs_are_means_or_counts():
    parts = [{"loss": torch.tensor(1.0), "hits": 2}, {"loss": torch.tensor(5.0), "hits": 2}]
    assert Join([3, 1], "outputs", refuse)(parts) == {"loss": 2.0, "hits": 4}
    with pytest.raises(ValueError, match="loss"):
        Join([3, 1], "predictions", refuse)(parts)


def test_a_collate_that_drops_samples_drops_pieces():
    splitting = Splitting(lambda samples: [each for each in samples if each] or None, 2)
    assert splitting([0, 0, 1, 1]).parts == [[1, 1]] and splitting([0, 0, 0]) is None


@pytest.mark.parametrize(
    ("collate", "sizes"),
    [
        (lambda kept: {"x": torch.zeros(len(kept), 4), "y": torch.tensor(kept)}, [1, 4]),
        (lambda kept: torch.zeros(len(kept), 9), [1, 4]),
        (lambda kept: (torch.zeros(len(kept), 4), torch.zeros(len(kept), 4)), [4, 4, 4]),  # Time comes first.
        (lambda kept: torch.zeros(1, 9 * len(kept)), [4, 4, 4]),
    ],
)
def test_a_piece_weighs_what_its_collate_has_kept(collate, sizes):
    assert Splitting(lambda samples: collate([each for each in samples if each > 6]), 4)(list(range(12))).sizes == sizes


def test_a_list_of_images_has_dropped_nothing():
    assert Splitting(lambda samples: [torch.zeros(3, 9, 9 + each) for each in samples], 4)(list(range(7))).sizes == [
        4,
        3,
    ]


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
    for bad in (0, -1, 2.5, True, "four", [], [2, 0]):
        with pytest.raises(ValueError, match=r"micro_batch=.* is not valid"):
            micro_batches(bad)
    for bad, text in (("0", "is not valid"), ("four", "is not valid"), ("1,2,3", "has 3 sizes, and the host has 2")):
        with pytest.raises(UsageError, match=text):
            parsing.micro_batches(bad, 2)
