"""The rule "extrapolate" and its guard, on a noisy quadratic."""

import numpy as np
import pytest

from lightning_flodl.core.averaging import guard, mass
from lightning_flodl.core.averaging.extrapolation import RAMP, Extrapolation, Strength


def measured(start, ends, weights):
    steps = {member: start - end for member, end in ends.items()}
    mean = sum(weights[member].parameters * step for member, step in steps.items())
    ranks = {member: mass.Products(step @ step, step @ mean, step @ start) for member, step in steps.items()}
    return ranks, mass.MeanProducts(mean @ mean, mean @ start, start @ start)


class Cohort:
    """`walk` takes a rank from a point through a number of steps."""

    def __init__(self, walk, done=0, **strength):
        self.rule, self.done, self._walk = Extrapolation(1.0, Strength(**strength)), done, walk
        self.average, self.start = np.ones(64), np.ones(64)

    def window(self, *counts, loss=None, strayed=False, late=0.0, sizes=None):
        steps = dict(enumerate(counts))
        masses = {member: mass.mass_of(work, self.rule.gamma) for member, work in enumerate(sizes or counts)}
        weights = mass.weigh(masses)
        ends = {member: self._walk(self.start, steps[member]) for member in weights}
        self.done += sum(counts)
        products = measured(self.start, ends, weights)
        lead = self.rule.lead(steps, masses, *products, [], done=self.done, loss=loss, strayed=strayed, late=late)
        last, self.average = self.average, sum(weights[member].parameters * end for member, end in ends.items())
        self.start = self.average + lead.stretch * (self.average - self.start) + lead.momentum * (self.average - last)
        return lead


def downhill(point, steps):
    return point + 1e-4 * steps


def at_random(scatter):
    rng = np.random.default_rng(0)
    return lambda point, steps: point + scatter * np.linalg.norm(point) * steps**0.5 * rng.normal(size=64) / 8


@pytest.mark.parametrize("counts", [(25, 10), (25, 25, 10, 10), (30, 3), (25,) * 8, (25, 0)])
def test_at_the_power_1_the_cohort_moves_as_far_as_all_its_steps(counts):
    cohort = Cohort(downhill, done=10 * RAMP, power=1)
    for _ in range(100):
        before = cohort.average
        cohort.window(*counts)
    assert cohort.average - before == pytest.approx(1e-4 * sum(counts), rel=1e-3)


@pytest.mark.parametrize(("counts", "momentum"), [((25, 25), 0.62), ((25,) * 8, 7 / 8), ((36, 4), 1 - (28 / 40) ** 2)])
def test_momentum_follows_the_square_of_the_gain_up_to_a_limit(counts, momentum):
    cohort = Cohort(downhill, done=10 * RAMP)
    assert [cohort.window(*counts) for _ in range(5)][-1].momentum == pytest.approx(momentum)


def test_a_model_that_is_mostly_tables_gets_the_momentum_of_the_power_1():
    cohort = Cohort(downhill, done=10 * RAMP)
    cohort.rule.is_mostly_tables = True
    assert [cohort.window(25, 25) for _ in range(5)][-1].momentum == pytest.approx(1 / 2)


@pytest.mark.parametrize(
    ("seconds", "goes_on"),
    [((3.0, 7.5), True), ((6.0, 6.0), False), ((1.0, 12.0), False)],
    ids=["three steps of each", "six of a rank's own", "twelve of the fastest"],
)
def test_flattening_stops_once_it_has_cost_too_much_twice(seconds, goes_on):
    cohort = Cohort(at_random(0.01))
    step_seconds = {0: 1.0, 1: 2.5}
    cohort.rule.observe_cost({0: 1000.0, 1: 1000.0}, step_seconds)
    assert cohort.window(25, 10).flatten == Strength().flatten
    cohort.rule.observe_cost(dict(enumerate(seconds)), step_seconds)
    assert cohort.window(25, 10).flatten == Strength().flatten * goes_on


def test_a_hitch_does_not_stop_flattening():
    cohort = Cohort(at_random(0.01))
    for steps in (100, 1, 100, 100):
        cohort.rule.observe_cost({0: steps}, {0: 1.0})
    assert cohort.window(25, 10).flatten == Strength().flatten


def test_single_steps_are_not_flattened():
    assert Cohort(at_random(0.01)).window(1, 1).flatten == 0


def test_a_gentle_fine_tune_is_not_flattened_but_the_end_of_a_decay_is():
    scatters = [0.0012]
    rng = np.random.default_rng(0)
    cohort = Cohort(lambda point, steps: point + scatters[-1] * steps**0.5 * rng.normal(size=64))
    assert not any(cohort.window(25, 10).flatten for _ in range(20))
    for scatter in (0.004, 0.0012):
        scatters.append(scatter)
        assert cohort.window(25, 10).flatten == Strength().flatten


def test_an_average_that_comes_late_is_not_stretched_or_levelled():
    assert Cohort(at_random(0.001)).window(25, 10, late=0.5).stretch == 0
    cohort = Cohort(downhill, done=10 * RAMP)
    lead = [cohort.window(30, 5, late=0.5) for _ in range(3)][-1]
    assert cohort.rule.gamma == 1 and lead.momentum == pytest.approx(1 - (35**2 / (30**2 + 5**2)) ** -2)


@pytest.mark.parametrize(("done", "steps"), [(0, 25), (10 * RAMP, 1)])
def test_early_and_over_short_windows_it_restores_the_steps_length(done, steps):
    cohort = Cohort(at_random(0.001), done, power=1)
    lead = [cohort.window(*[steps] * 4) for _ in range(2)][-1]
    assert lead.momentum == pytest.approx(0.75 * 50 / RAMP * (steps > 1)) and 1.8 < 1 + lead.stretch < 2.4


def test_a_sliver_of_a_window_keeps_the_momentum_and_a_death_lowers_it():
    cohort = Cohort(downhill, done=10 * RAMP, power=1)
    usual = [cohort.window(30, 30, 30) for _ in range(20)][-1].momentum
    assert usual == pytest.approx(2 / 3) == pytest.approx(cohort.window(1, 0, 0).momentum, abs=0.01)
    assert cohort.window(30, 30).momentum == pytest.approx(1 / 2, abs=0.01)


def test_what_a_hook_did_is_not_continued():
    reset = []
    cohort = Cohort(lambda point, steps: downhill(point, steps) + len(reset), done=10 * RAMP)
    for _ in range(5):
        assert cohort.window(25, 25).momentum
    assert not cohort.window(25, 25, strayed=True).momentum
    reset.append(1)
    cohort.window(25, 25)
    assert np.array_equal(cohort.start, cohort.average)


@pytest.mark.parametrize("counts", [(25, 10), (100, 40), (25,) * 8])
@pytest.mark.parametrize(("scatter", "backed_off"), [(0.015, 0), (0.04, 1)])
def test_the_guard_reads_the_same_scatter_in_any_cohort(counts, scatter, backed_off):
    cohort = Cohort(at_random(scatter), done=10 * RAMP)
    lead = [cohort.window(*counts) for _ in range(40)][-1]
    assert cohort.rule.guard.backed_off == backed_off == (not lead.momentum) == (not lead.flatten)


@pytest.mark.parametrize("sizes", [(1, 30), (30, 1)])
@pytest.mark.parametrize(("scatter", "backed_off"), [(0.015, 0), (0.04, 1)])
def test_the_guard_reads_the_same_scatter_on_slices_in_any_order(sizes, scatter, backed_off):
    cohort = Cohort(at_random(scatter), done=10 * RAMP)
    for _ in range(40):
        cohort.window(25, 25, sizes=sizes)
    assert cohort.rule.guard.backed_off == backed_off


def test_a_noisy_loss_that_falls_never_fires_the_guard():
    for seed in range(20):
        watching, rng = guard.Guard(), np.random.default_rng(seed)
        for window in range(1000):
            watching.observe(0.0, (0.3 + 20 / (window + 10)) * rng.gamma(4))
            assert not watching.backed_off


@pytest.mark.parametrize("odd", [float("nan"), float("inf")])
def test_one_loss_that_is_not_finite_does_not_blind_the_guard(odd):
    watching = guard.Guard()
    for loss in [1.0, 1.01] * 10 + [odd] + [1.0, 1.01] * 10:
        watching.observe(0.0, loss)
    assert not watching.backed_off
    for _ in range(guard.RISEN_WINDOWS):
        watching.observe(0.0, 2.0)
    assert watching.backed_off == 1


def test_the_guard_mends_a_run_that_momentum_would_blow_up(monkeypatch):
    def final_loss():
        rng = np.random.default_rng(0)
        # Each window overshoots the minimum by 0.6 of the distance, which is stable without momentum.
        cohort = Cohort(lambda point, _: 1 - 0.6 * (point - 1) + 1e-3 * rng.normal(size=64))
        for _ in range(200):
            cohort.window(25, 25, 25, 25, loss=(loss := float(np.mean((cohort.start - 1) ** 2))))
        return loss

    guarded = final_loss()
    monkeypatch.setattr(guard.Guard, "observe", lambda *_: None)
    assert guarded < 0.1 and final_loss() > 1e3
