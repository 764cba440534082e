"""Options, mass, speed, the tuner, the join window and the epoch's list."""

import math
import re
from itertools import chain, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_flodl import Averaging, Pacing, Resilience
from lightning_flodl.core.averaging import mass
from lightning_flodl.core.averaging.outer import Side, outer_step
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.options import OuterRule, Settings
from lightning_flodl.core.pacing.cadence import finish_together
from lightning_flodl.core.pacing.speed import Speed, Timing, cost_samples
from lightning_flodl.core.pacing.tuner import Tuner
from lightning_flodl.plugin.evaluate.shares import split
from lightning_flodl.plugin.loaders.batch_list import cut_without_padding

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: Settings.parse("nccl_async"), 'Use "cpu_async"'),
        (lambda: Settings.parse("cpu_cadance"), 'Did you mean "cpu_cadence"?'),
        (lambda: Settings.parse("cpu_sync", {"window": 4}), 'Pacing(window=4) has no effect in mode="cpu_sync"'),
        (lambda: Settings.parse("cpu_cadence", {"windw": 4}), 'Did you mean "window"?'),
        (lambda: Settings.parse("cpu_cadence", Averaging()), "pass Pacing(...) or a mapping"),
        (lambda: Pacing(window=0), "Pacing(window=0) is not valid"),
        (lambda: Pacing(window=True), "whole number"),
        (lambda: Pacing(min_window=9, max_window=3), "at least 9"),
        (lambda: Pacing(ratios=[1, 0]), "one positive number per rank"),
        (lambda: Pacing(overhead_target=5), "a number in (0, 1)"),
        (lambda: Averaging(gamma=math.nan), "Averaging(gamma=nan)"),
        (lambda: Averaging(wire_dtype="float16"), '"bfloat16"'),
        (lambda: Averaging(outer_lr=0.5), '"nesterov"'),
        (lambda: Resilience(heartbeat_timeout="30"), "heartbeat_timeout='30'"),
    ],
)
def test_bad_options_name_the_fix(build, text):
    with pytest.raises((ValueError, TypeError), match=re.escape(text)):
        build()


@seeded
@given(st.lists(st.integers(0, 1000), max_size=9), st.floats(-8, 8))
def test_weights_sum_to_one_over_the_ranks_that_stepped(steps, gamma):
    weights = mass.weigh({member: mass.mass_of(count, gamma) for member, count in enumerate(steps)})
    assert list(weights) == [member for member, count in enumerate(steps) if count]
    for kind in ("trained", "buffer", "exact"):
        assert sum(weight.of(kind) for weight in weights.values()) == pytest.approx(float(any(steps)))


def test_the_outer_rules():
    orthogonal = {0: mass.Products(9, 0, 0), 1: mass.Products(4, 0, 0)}
    assert mass.step_scale(OuterRule("restore"), orthogonal, mass.MeanProducts(4, 0, 0)) == 1.5
    assert mass.step_scale(OuterRule("restore"), orthogonal, mass.MeanProducts(1e-9, 0, 0)) == 2
    assert mass.step_scale(OuterRule("mean"), orthogonal, mass.MeanProducts(4, 0, 0)) == 1
    for name, expected in (("nesterov", 0.5 * (1 + 0.9 * 2.8)), ("slowmo", 0.5 * 2.8)):
        last, new = Side(np.array([5.0]), np.array([2.0])), Side(np.array([1.0]), np.zeros(1))
        outer_step(OuterRule(name, 0.5, 0.9), "trained", new.values, 1.0, last, new, np.subtract)
        assert (5 - new.values[0], new.velocity[0]) == pytest.approx((expected, 2.8))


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


@pytest.mark.parametrize(("done", "low", "high"), [(0.0, 0.03, 0.048), (0.5, 0.019, 0.032), (1.0, 0.009, 0.015)])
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


@seeded
@given(st.integers(4, 300), st.integers(1, 9), st.lists(st.floats(0.01, 1), min_size=1, max_size=4))
def test_an_evaluation_has_each_sample_once_and_no_idle_rank(samples, size, costs):
    spans = split(samples, size, costs)
    assert all(spans) and list(chain.from_iterable(spans)) == list(range(samples))
