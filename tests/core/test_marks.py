"""The ticks that hooks wait for, on simulated ranks."""

import random
from collections import Counter

import pytest

from lightning_flodl import Pacing
from lightning_flodl.core.options import Settings
from tests.simulator.scenario import Scenario
from tests.simulator.world import Simulation


def drawn(seed):
    rng = random.Random(seed)
    costs = [0.01 * rng.choice((1, 1, 2.5, 10)) for _ in range(rng.randint(2, 5))]
    ticks, pacing = rng.randint(1, 300), Pacing(window=rng.choice((None, 1, 7, 200)))
    period = rng.choice((1, 2, 3, 10, 50))
    marks = {*range(rng.randrange(period), ticks + 1, period), *rng.choices(range(ticks + 1), k=rng.randint(0, 6))}
    return Scenario(
        [costs],
        ticks * len(costs),
        Settings(rng.choice(("cpu_cadence", "cpu_async")), pacing),
        stop_every=rng.choice((None, None, 1, 3, 10, 41)),
        noise=0.2,
        marks=tuple(sorted(marks)),
        faults=[(rng.uniform(0, ticks * 0.02), "slow") for _ in range(rng.randint(0, 2))],
    )


def test_each_mark_shows_once_before_and_once_after_a_step_on_every_rank():
    for seed in range(60):
        scenario = drawn(seed)
        ticks = scenario.steps // len(scenario.costs[0])
        for rank in Simulation(scenario, seed).run().ranks.values():
            before, after, _ = map(Counter, zip(*rank.shown, strict=True))
            assert {before[mark] for mark in scenario.marks if mark < ticks} <= {1}, seed
            assert {after[mark] for mark in scenario.marks if mark} <= {1}, seed


def test_each_rank_knows_its_last_step_of_an_epoch():
    for seed in range(60, 90):
        scenario = drawn(seed)
        scenario.marks, ticks = (), scenario.steps // len(scenario.costs[0])
        for rank in Simulation(scenario, seed).run().ranks.values():
            assert [tick == ticks for _, _, tick in rank.shown] == [False] * (len(rank.shown) - 1) + [True], seed


@pytest.mark.parametrize("window", [None, 500])
def test_sparse_marks_change_no_window(window):
    def windows(marks):
        scenario = Scenario([[0.01, 0.025]], 6000, Settings(pacing=Pacing(window=window)), marks=marks)
        return [report.steps for report in Simulation(scenario).run().reports]

    assert windows(tuple(range(50, 3001, 50))) == windows(())
