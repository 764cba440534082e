"""Mass and the outer rules."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from lightning_flodl.core.averaging import mass
from lightning_flodl.core.averaging.layout import Region
from lightning_flodl.core.averaging.outer import Side, outer_step
from lightning_flodl.core.options import OuterRule

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.lists(st.integers(0, 1000), max_size=9), st.floats(-8, 8))
def test_weights_sum_to_one_over_the_ranks_that_stepped(steps, gamma):
    weights = mass.weigh({member: mass.mass_of(count, gamma) for member, count in enumerate(steps)})
    assert list(weights) == [member for member, count in enumerate(steps) if count]
    for kind in ("trained", "buffer", "exact"):
        assert sum(weight.of(kind) for weight in weights.values()) == pytest.approx(float(any(steps)))


def test_the_first_rank_that_stepped_gives_the_buffers():
    weights = mass.weigh({7: 0.0, 5: 1.0, 2: 30.0})
    assert {member: weight.exact for member, weight in weights.items()} == {5: 1, 2: 0}


def test_the_outer_rules():
    orthogonal = {0: mass.Products(9, 0, 0), 1: mass.Products(4, 0, 0)}
    assert mass.step_scale(OuterRule("restore"), orthogonal, mass.MeanProducts(4, 0, 0)) == 1.5
    assert mass.step_scale(OuterRule("restore"), orthogonal, mass.MeanProducts(1e-9, 0, 0)) == 2
    assert mass.step_scale(OuterRule("mean"), orthogonal, mass.MeanProducts(4, 0, 0)) == 1
    for name, expected in (("nesterov", 0.5 * (1 + 0.9 * 2.8)), ("slowmo", 0.5 * 2.8)):
        last, new = Side(np.array([5.0]), np.array([2.0])), Side(np.array([1.0]), np.zeros(1))
        outer_step(
            OuterRule(name, 0.5, 0.9), Region("trained", "float64", "", 0, 1), new.values, 1.0, last, new, np.subtract
        )
        assert (5 - new.values[0], new.velocity[0]) == pytest.approx((expected, 2.8))
