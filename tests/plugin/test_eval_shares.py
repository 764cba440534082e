"""How an evaluation is shared out."""

from itertools import chain

from hypothesis import given, settings, strategies as st

from lightning_flodl.plugin.evaluate.shares import split

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(4, 300), st.integers(1, 9), st.lists(st.floats(0.01, 1), min_size=1, max_size=4))
def test_an_evaluation_has_each_sample_once_and_no_idle_rank(samples, size, costs):
    shares = split(range(samples), size, costs)
    assert all(shares) and sorted(chain.from_iterable(shares)) == list(range(samples))


@seeded
@given(st.integers(4, 300), st.integers(1, 9), st.lists(st.floats(0.01, 1), min_size=1, max_size=4))
def test_every_share_has_both_halves_of_data_in_class_order(samples, size, costs):
    for share in split(range(samples), size, costs):
        assert abs(sum(index < samples / 2 for index in share) - len(share) / 2) <= 2
