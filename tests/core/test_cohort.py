"""The join window."""

import pytest

from lightning_flodl.core.cohort.membership import Admission


@pytest.mark.parametrize(
    ("start", "target", "ranks", "waited", "asked", "phase"),
    [
        ("auto", 4, 3, 1, False, "waiting"),
        ("auto", 4, 4, 1, False, "forming"),
        ("auto", 4, 2, 10, False, "forming"),
        ("auto", 4, 1, 10, False, "failed"),
        ("auto", None, 2, 1, False, "forming"),
        ("manual", None, 1, 1, True, "waiting"),
        ("manual", None, 9, 99, False, "staging"),
        ("manual", None, 2, 99, True, "forming"),
        ("hybrid", 4, 2, 1, False, "staging"),
        ("hybrid", 4, 2, 1, True, "forming"),
        ("hybrid", 4, 4, 1, False, "forming"),
    ],
)
def test_the_join_window(start, target, ranks, waited, asked, phase):
    assert Admission(2, target, 10, start).phase(ranks, [], waited, asked) == phase
