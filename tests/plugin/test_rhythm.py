"""What a rank that repeats and skips ticks makes of the calls that its script makes by hand."""

import random

import pytest

from lightning_flodl.plugin.clock.rhythm import Rhythm


def ticks_of_a_rank(seed, pace, marks, stop):
    """The clock before and after each step. Each mark comes once."""
    rng, shown, estimate = random.Random(seed), 0, 0.0
    while shown < stop:
        estimate += pace * rng.uniform(0.5, 1.5)
        following = min(mark for mark in (*marks, stop) if mark > shown)
        after = min(following, max(int(estimate), shown + (shown in marks)))
        yield shown, after
        shown = after


@pytest.mark.parametrize("pace", [0.7, 1.75, 5.5])
@pytest.mark.parametrize(
    ("calls", "marks"),
    [
        (lambda tick: 1, ()),
        (lambda tick: 2 if tick >= 37 else 1, (36, 37)),
        (lambda tick: int(tick < 37), (36, 37)),
        (lambda tick: int(tick % 15 == 0), range(0, 200, 15)),
        (lambda tick: int(tick % 15 != 0), range(0, 200, 15)),
    ],
)
def test_the_count_is_ddps(pace, calls, marks):
    for seed in range(20):
        rhythm, awaited = Rhythm(), {0, 1, 199, *marks}
        for before, after in ticks_of_a_rank(seed, pace, awaited, 200):
            rhythm.add(calls(before), after, is_awaited=before in awaited)
        assert rhythm.is_regular and rhythm.at(200) == sum(map(calls, range(200))), seed


@pytest.mark.parametrize("calls", [lambda step: step % 4 == 3, lambda step: step % 6 < 3])
def test_calls_by_a_count_of_the_ranks_own_have_no_rhythm(calls):
    rhythm = Rhythm()
    for step in range(30):
        rhythm.add(int(calls(step)), step + 1, is_awaited=False)
    assert not rhythm.is_regular
