"""The last window, speed and the tuner."""

from itertools import product

import pytest
from hypothesis import given, settings, strategies as st

from lightning_flodl import Pacing
from lightning_flodl.core.pacing.cadence import Cadence, finish_together
from lightning_flodl.core.pacing.speed import Speed, Timing, cost_samples
from lightning_flodl.core.pacing.tuner import Tuner

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(0, 12), st.lists(st.floats(0.01, 1), min_size=1, max_size=3))
def test_the_last_window_ends_as_early_as_it_can(total, costs):
    def end(steps):
        return max(count * cost for count, cost in zip(steps, costs, strict=True))

    steps = list(finish_together(total, dict(enumerate(costs)), {}).values())
    best = min(end(each) for each in product(range(total + 1), repeat=len(costs)) if sum(each) == total)
    assert sum(steps) == total and end(steps) == pytest.approx(best)


def test_speed_ignores_warm_up_noise_and_one_hiccup():
    speed = Speed()
    for sample in (30.0, 1.0, 1.01, 0.99, 5.0, 1.01):
        speed.observe(sample)
    assert speed.cost == 1.0


def test_the_two_scales_of_cost_are_never_mixed():
    timings = {0: Timing(busy=10, first=4, fetch=5), 1: Timing(busy=3, first=3, fetch=1)}
    assert cost_samples({0: 4, 1: 0}, timings) == {0: 2}
    assert cost_samples({0: 4, 1: 1}, timings) == {0: 1.25, 1: 2}


@pytest.mark.parametrize(("done", "low", "high"), [(0.0, 0.015, 0.024), (0.5, 0.0105, 0.0168), (1.0, 0.006, 0.0096)])
@pytest.mark.parametrize("start", [1, 1000])
def test_the_tuner_spends_its_allowance_early(done, low, high, start):
    tuner = Tuner(Pacing(overhead_target=0.05), start)
    for _ in range(20):
        tuner.observe(0.01, 0.01, 0.0, full=True, alone=False, done=done)
    assert low <= 1 / (1 + tuner.window) <= high


def test_the_guard_holds_growth_until_the_learning_rate_drops():
    tuner, sizes = Tuner(Pacing()), []
    for divergence in (0.06, 0.07, 0.08, 0.09, 0.1, 0.01, 0.012):
        tuner.observe(1.0, 0.01, divergence, full=True, alone=False)
        sizes.append(tuner.window)
    assert sizes == [2, 4, 8, 8, 8, 16, 32]
    for _ in range(12):
        tuner.observe(1e-5, 0.01, 0.01, full=True, alone=False)
    assert tuner.window == 1


@pytest.mark.parametrize(
    ("overhead", "step", "most", "window"),
    [(0.006, 0.01, 20, 20), (0.02, 0.01, 20, 48), (0.007, 10.0, 1000, 3), (5.0, 10.0, 1000, 12)],
    ids=["the outer rule's most", "unless averaging needs more", "half a minute", "unless it needs longer"],
)
def test_a_window_is_no_longer_than_it_needs_to_be(overhead, step, most, window):
    tuner = Tuner(Pacing(overhead_target=0.05), 500)
    for _ in range(10):
        tuner.observe(overhead, step, 0.0, full=True, alone=False, least=10, most=most)
    assert tuner.window == window


@pytest.mark.parametrize(("flattening", "least", "most"), [(0.0, 190, 200), (0.08, 50, 60)])
def test_the_outer_steps_own_time_hardly_lengthens_a_window(flattening, least, most):
    """Each window's end takes as long as eight steps."""
    cadence = Cadence(Pacing(), [0, 1])
    for _ in range(30):
        steps, _ = cadence.plan([0, 1], 10**6, {}, None)
        timings = {member: Timing(busy=0.01 * count, first=0.01, copy=0.08) for member, count in steps.items()}
        measured = {"seconds": 0.01 * steps[0] + 0.08, "reduce_seconds": 0.0, "divergence": 0.0}
        cadence.observe(steps, timings, **measured, overlapped=False, done=0.0, wanted=(0, 50), flattening=flattening)
    assert least <= steps[0] <= most
