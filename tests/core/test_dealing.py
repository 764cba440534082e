"""Equal steps, slices, round steps and accumulation by hand, on simulated ranks."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies as st

from lightning_flodl import Pacing
from lightning_flodl.core.options import MODES, Settings
from lightning_flodl.core.pacing import spans
from lightning_flodl.core.pacing.accumulation import in_whole_accumulations
from lightning_flodl.core.pacing.ledger import LedgerState
from lightning_flodl.core.pacing.slices import GlobalBatches, SliceLedger, SliceSizes, own_samples
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.training.round_steps import Scale
from tests.simulator.in_step import numbers
from tests.simulator.rank import Rank
from tests.simulator.scenario import Scenario
from tests.simulator.world import Simulation

WINDOWED = [mode for mode in MODES if not mode.endswith("_sync")]
SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)).map(lambda pair: tuple(sorted(pair))), max_size=6)


def simulate(costs, steps, mode="cpu_cadence", seed=0, pacing=None, **options):
    return Simulation(Scenario([costs], steps, Settings(mode, Pacing(**pacing or {})), **options), seed).run()


@pytest.mark.parametrize("deal", ["equal", "samples"])
def test_every_sample_comes_once_under_faults(deal):
    runs = [Simulation(Scenario.dealt(deal, seed), seed).run() for seed in range(120)]
    survived = {fault for run in runs if run.ending == "done" for fault in run.fired}
    assert {"kill", "host", "nan", "join", "leave", "pause"} <= survived


@pytest.mark.parametrize("mode", WINDOWED)
def test_equal_gives_each_rank_ddps_batches_and_ticks_through_pauses(mode):
    for seed in range(8):
        faults = [(0.3 * number + (seed + 1) / 20, "pause") for number in range(5)]
        options = {"stop_every": 37, "depth": 4 * (seed % 2), "noise": 0.2, "reduce_seconds": 0.01, "faults": faults}
        done = simulate([0.01, 0.025, 0.004], 450, mode, seed, {"deal": "equal"}, **options)
        assert done.fired["pause"] == 5 and len(done.reports) < 75
        for number, rank in done.ranks.items():
            assert rank.stepped == [(3 * tick + number, tick + 1) for tick in range(150)]


@pytest.mark.parametrize("mode", MODES)
def test_slices_give_the_sum_of_the_speeds(mode):
    done = simulate([0.05, 0.125], 1200, mode, pacing={"deal": "samples"}, noise=0.02)
    assert 1200 / done.now > 0.9 * 28
    assert done.reports[-1].batch_sizes == pytest.approx((1.43, 0.57), abs=0.08)


@pytest.mark.parametrize("mode", MODES)
def test_the_others_take_each_tick_once_though_ranks_come_and_go(mode):
    faults = [(0.5, "kill"), (1.0, "nan"), (1.5, "join"), (2.0, "pause")]
    done = simulate(
        [0.01, 0.02, 0.01],
        900,
        mode,
        1,
        {"deal": "samples", "max_overshoot": 0 if mode == "cpu_async" else None},
        faults=faults,
        stop_every=50,
    )
    assert done.ending == "done" and len(done.fired) == 4
    survivors = [rank for member, rank in done.ranks.items() if member in done.reports[-1].members]
    assert len(survivors) > 2
    for rank in survivors:
        ticks = [tick for _, tick in rank.stepped]
        assert ticks == list(range(ticks[0], 301))


def test_slices_that_are_lost_in_the_last_window_repeat_the_last_tick():
    done = simulate([0.01, 0.01], 40, pacing={"deal": "samples", "window": 20}, faults=[(0.1, "kill")])
    survivor = done.ranks[done.reports[-1].members[0]]
    assert done.ending == "done" and [tick for _, tick in survivor.stepped] == [*range(1, 21), *[20] * 10]


def test_windows_in_which_no_rank_ever_steps_end_the_run(monkeypatch):
    monkeypatch.setattr(Rank, "wants_pause", property(lambda _: True, lambda *_: None), raising=False)
    simulation = Simulation(Scenario([[0.01, 0.02]], 400))
    simulation.fired["stuck_stepping"] += 1  # The simulator accepts no stall without a cause.
    assert simulation.run().ending == "stall" and "No rank has taken a step in 200 windows" in simulation.core.verdict


def test_a_sign_lets_no_rank_go_and_none_join(monkeypatch):
    monkeypatch.setattr(Rank, "_counting", lambda self: m.Counting(shown=self._shown, sign="it counts"))
    joined = simulate([0.01, 0.02], 400, faults=[(0.5, "join")])
    assert joined.ending == "done" and joined.fired["join"] and {len(each.members) for each in joined.reports} == {2}
    for fault in ("kill", "leave"):
        lost = Simulation(Scenario([[0.01], [0.02]], 400, faults=[(0.5, fault)])).run()
        assert lost.ending == "data_loss" and lost.saved and lost.core.exit_code == 75
        assert "began with 2 rank(s) and has 1" in lost.core.verdict and "because it counts" in lost.core.verdict


@settings(derandomize=True, deadline=None, database=None)
@given(SPANS, SPANS, st.integers(0, 40))
def test_spans_are_sets(ours, theirs, count):
    assert numbers(spans.without(ours, theirs)) == sorted(set(numbers(ours)) - set(numbers(theirs)))
    head, tail = spans.split(spans.merged(ours), count)
    assert (numbers(head), numbers(tail)) == (sorted(set(numbers(ours)))[:count], sorted(set(numbers(ours)))[count:])


@pytest.mark.parametrize("mixed", [False, True])
def test_weights_times_scales_give_each_sample_the_weight_that_ddp_gives_it(mixed):
    for seed in range(60):
        rng = random.Random(seed)
        nominal, size, accumulate = rng.randint(1, 4), rng.randint(2, 9), rng.randint(1, 3)
        runs = ((5, nominal * size), (1, nominal * rng.randint(1, size)))
        batches = GlobalBatches(runs, accumulate, nominal, nominal * -(-6 // accumulate))
        ratios = {member: rng.choice((1, 2.5, 30)) for member in range(rng.randint(1, 5))}
        ledger = SliceLedger(batches, LedgerState(), list(ratios), SliceSizes(list(ratios.values())), mixed=mixed)
        ledger.cut_until(6)
        weights = Counter()
        for steps in zip(*map(ledger.slices, ratios), strict=True):
            masses = [1 if mixed else spans.size(own_samples([step])) for step in steps]
            for mass, step in zip(masses, steps, strict=True):
                for part in step:
                    assert spans.size(part.samples) >= min(2, runs[1][1])
                    share = mass / sum(masses) * part.scale / spans.size(part.samples)
                    weights.update(dict.fromkeys(numbers(part.samples), share))
        expected = [1 / total for count, total in runs for _ in range(count * total)]
        assert [weights[number] for number in range(len(weights))] == pytest.approx(expected)


def shown_counts(rank):
    before, after, _ = map(Counter, zip(*rank.shown, strict=True))
    return before, after


@pytest.mark.parametrize("mode", ["cpu_cadence", "cpu_async"])
@pytest.mark.parametrize(("slowness", "grain"), [(1, 10), (2.5, 10), (5, 10), (20, 50), (45, 100)])
def test_round_steps_come_once_on_every_rank_that_is_fast_enough(mode, slowness, grain):
    for seed, (stop_every, window) in enumerate([(None, None), (100, None), (None, 1), (200, 7), (137, None)]):
        done = simulate([0.01, 0.01 * slowness], 1200, mode, seed, {"window": window}, stop_every=stop_every, noise=0.1)
        for rank, own_grain in zip(done.ranks.values(), (10, grain), strict=True):
            before, after = shown_counts(rank)
            ticks = Scale().round_ticks(own_grain, 11, 600)
            assert {after[tick] for tick in ticks} == {before[tick] for tick in ticks[:-1]} == {1}, seed


@pytest.mark.parametrize("slowness", [2.5, 10])
@pytest.mark.parametrize("stop_every", [None, 10, 50])
def test_round_steps_cost_little_speed(slowness, stop_every, monkeypatch):
    scenario = Scenario([[0.01, 0.01 * slowness]], 4000, stop_every=stop_every, noise=0.1)
    with_them = Simulation(scenario).run().now
    monkeypatch.setattr(Scale, "round_ticks", lambda *_: [])
    assert with_them < 1.02 * Simulation(replace(scenario)).run().now


def test_round_ticks_with_two_optimizers():
    assert Scale(4, 2).round_ticks(10, 0, 13) == [2, 3, 7, 8, 12, 13]
    assert Scale(1, 2).round_ticks(10, 0, 99) == Scale(0, 0.5).round_ticks(10, 0, 99) == []


def test_no_window_ends_within_an_accumulation_but_where_ddp_stops_in_one():
    for seed in range(200):
        rng = random.Random(seed)
        length, ticks = rng.randint(2, 9), rng.randint(1, 80)
        costs = {member: rng.choice((1, 2.5, 10)) for member in range(rng.randint(1, 4))}
        taken = dict.fromkeys(costs, 1)
        while remaining := ticks * len(costs) - sum(taken.values()):
            by_speed = {member: round(rng.randint(1, 3) * 10 / cost) for member, cost in costs.items()}
            begun = {member: count % length for member, count in taken.items()}
            steps = in_whole_accumulations(by_speed, costs, begun, length, remaining, ticks % length)
            assert 0 < sum(steps.values()) <= remaining
            taken = {member: count + steps[member] for member, count in taken.items()}
            is_last = sum(steps.values()) == remaining
            assert {count % length for count in taken.values()} == {ticks % length * is_last}, seed
