"""The coordinator and its agents under seeded faults, and the pacing under known speeds."""

import re
from collections import Counter
from itertools import pairwise

import pytest

from lightning_flodl import Pacing
from lightning_flodl.core.cohort.membership import Admission, Stage
from lightning_flodl.core.cohort.survival import Survival
from lightning_flodl.core.coordinator import Coordinator, Received
from lightning_flodl.core.options import Resilience, Settings
from lightning_flodl.core.pacing.ledger import Ledger
from lightning_flodl.core.protocol import messages as m
from tests.simulator.scenario import FAULTS, Scenario
from tests.simulator.world import Simulation


def test_fault_schedules():
    fired, endings = Counter(), Counter()
    for seed in range(400):
        done = Simulation(Scenario.drawn(seed, max_ranks=8 if seed % 4 else 64), seed).run()
        fired += done.fired
        endings[done.ending] += 1
    assert set(fired) == set(FAULTS)
    assert {"done", "min_ranks", "max_failures", "stall", "stop", "all_lost"} <= set(endings)


def test_fault_schedules_on_shards():
    runs = [Simulation(Scenario.with_shards(seed), seed).run() for seed in range(100)]
    assert {fault for run in runs for fault in run.fired} == set(FAULTS)
    assert sum(run.ending == "done" and bool(run.fired) for run in runs) > 35


@pytest.mark.parametrize("mode", ["cpu_cadence", "cpu_async"])
@pytest.mark.parametrize("sources", [(150,) * 64, (3,) * 3200, (4000, *[50] * 112)])
def test_shards_keep_ranks_busy(mode, sources):
    done = simulate([0.01, 0.025], 9600, mode, depth=2, sources=sources)
    assert 3200 / done.now > 0.9 * 140


def test_two_long_sources_take_no_longer_than_on_the_fast_rank_alone():
    assert simulate([0.01, 0.025], 3000, sources=(1500, 1500)).now < 1.03 * 10


def test_the_simulator_notices_a_lost_lease(monkeypatch):
    monkeypatch.setattr(Ledger, "release", lambda self, member: self._leases.pop(member, None))
    with pytest.raises(AssertionError, match="a position was lost"):
        Simulation(Scenario([[0.01, 0.01]], 500, faults=[(0.5, "kill")])).run()


def with_faults(costs, *faults, mode="cpu_cadence", seed=0):
    settings = Settings(mode, resilience=Resilience(3.0, 6.0))
    scenario = Scenario(costs, 400, settings, stop_every=20, faults=list(faults))
    done = Simulation(scenario, seed).run()
    assert done.fired == Counter(fault for _, fault in faults)
    return done


@pytest.mark.parametrize("mode", ["cpu_cadence", "cpu_async", "nccl_sync"])
@pytest.mark.parametrize("fault", ["stuck_stepping", "stuck_waiting", "stuck_between_segments", "unfinished_round"])
def test_what_is_stuck_is_named_and_the_run_saves(mode, fault):
    done = with_faults([[0.01], [0.02]], (0.5, fault), mode=mode)
    assert done.ending == "stall" and done.saved
    assert re.match(r"Waited \d+ s for (rank [01] on|the average of host) host[01][,.] [wI]", done.core.verdict)


@pytest.mark.parametrize("fault", ["freeze", "brief_freeze", "brief_gil"])
def test_the_run_goes_on_and_loses_only_a_rank_that_stays_frozen(fault):
    done = with_faults([[0.01, 0.02]], (0.5, fault))
    assert done.ending == "done" and len(done.reports[-1].members) == (1 if fault == "freeze" else 2)


def test_a_frozen_rank_that_began_alone_is_killed():
    runs = [with_faults([[0.01]], (0.2, "join"), (1.0, "freeze"), seed=seed) for seed in range(6)]
    assert all(run.ending == "done" for run in runs)
    assert any(0 not in run.reports[-1].members for run in runs), "the first rank was never the frozen one"
    assert with_faults([[0.01]], (1.0, "freeze")).ending == "all_lost"


def test_the_simulator_notices_a_wait_without_a_bound(monkeypatch):
    monkeypatch.setattr(Survival, "_is_awaited", lambda self, member, activity: activity != m.WAITING)
    with pytest.raises(AssertionError, match="the run hangs"):
        with_faults([[0.01, 0.02]], (0.5, "stuck_waiting"))


def test_the_simulator_notices_an_unexpected_message(monkeypatch):
    monkeypatch.setattr(m, "JobDone", m.Save)
    with pytest.raises(AssertionError, match=r"a warning was logged.*did not expect Save"):
        Simulation(Scenario([[0.01]], 5)).run()


def test_a_rank_that_misses_its_fit_is_not_admitted_to_the_next():
    core = Coordinator(Admission(), "run", 0.0)

    def send(host, item):
        return core.handle(Received(host, m.FromRanks(((host, item),))), 0.0)

    core.handle(Received(0, m.Hello(name="first", devices=("cpu",))), 0.0)
    send(0, m.Configure(Settings(), ""))
    send(0, m.Describe({}))
    core.handle(Received(1, m.Hello(name="late", devices=("cpu",))), 0.0)
    send(1, m.Describe({}))
    send(1, m.Prepared())
    assert core.roster.at(Stage.READY) == [1]
    assert "finished its `fit` before a joining rank on late was ready" in repr(send(0, m.Configure(Settings(), "")))
    assert not core.roster.at(Stage.READY)


def simulate(costs, steps=3000, mode="cpu_cadence", **options):
    pacing = Pacing(**options.pop("pacing", {}))
    return Simulation(Scenario([costs], steps, Settings(mode, pacing), **options)).run()


@pytest.mark.parametrize("costs", [[0.01, 0.025], [0.01, 0.023], [0.01, 0.01], [0.01, 0.1], [0.01, 0.01, 0.025, 0.025]])
def test_ranks_are_kept_busy(costs):
    done = simulate(costs, noise=0.05, depth=4)
    assert 3000 / done.now > 0.95 * sum(1 / cost for cost in costs)


def test_ranks_end_a_window_together_although_their_speeds_drift():
    done = simulate([0.01, 0.025], 12_000, noise=0.5, pacing={"min_window": 40})
    waits = [max(report.wait_seconds) for report in done.reports[3:-1]]
    assert len(waits) > 50 and sum(waits) / len(waits) < 0.025  # With fixed counts of steps it is 0.05.


def test_hundreds_of_ranks():
    done = Simulation(Scenario([[0.01, 0.02] * 4] * 32, 20_000, faults=[(0.3, "host")])).run()
    assert done.core.phase == "done" and len(done.reports[-1].steps) == 248


def test_windows_start_short_and_at_most_double():
    totals = [sum(report.steps) for report in simulate([0.01, 0.04], reduce_seconds=0.2).reports]
    assert totals[0] == 2 and max(totals) > 200
    assert all(later <= 2 * earlier + 2 for earlier, later in pairwise(totals[:-1]))


def test_a_rank_that_slows_is_adapted_to_within_three_windows():
    reports = simulate([0.01, 0.01], reduce_seconds=0.01, faults=[(6.0, "slow")]).reports
    first = next(index for index, report in enumerate(reports) if report.time > 6.0)
    assert all(3.5 < max(report.steps) / min(report.steps) < 4.5 for report in reports[first + 3 : -2])
    assert reports[first + 1].seconds < 1.5 * reports[first - 1].seconds, "the slow rank held its window"


def test_a_rank_alone_averages_rarely_until_another_joins():
    reports = simulate([0.01], 4000, faults=[(15.0, "join")]).reports
    alone, together = ([report for report in reports if (len(report.steps) > 1) == many] for many in (False, True))
    assert len(alone) < 30 and sum(together[1].steps) < 12


def test_a_new_rank_is_measured_in_a_short_window():
    reports = simulate([0.01, 0.01], 6000, reduce_seconds=0.02, faults=[(15.0, "join")]).reports
    first = next(index for index, report in enumerate(reports) if len(report.steps) > 2)
    assert max(reports[first].steps) == 1 and max(report.seconds for report in reports[:first]) > 0.5


def test_fractions_are_carried_over():
    reports = simulate([0.01, 0.01], 3500, pacing={"window": 1, "ratios": [2.5, 1]}).reports
    # The last window has a step for each of the two round ticks that end the epoch.
    assert {report.steps for report in reports[:-1]} == {(2, 1), (3, 1)} and reports[-1].steps == (5, 2)
    assert sum(report.steps[0] for report in reports) == 2500


def test_limits_on_a_window():
    reports = simulate([0.01, 0.1], 500, pacing={"max_batch_diff": 3, "max_window": 4}, reduce_seconds=0.5).reports
    assert max(report.steps[0] - report.steps[1] for report in reports) == 3
    assert max(report.window_size for report in reports) == 4


def test_async_windows_are_at_once_twice_as_long_as_a_slow_reduce():
    done = simulate([0.02, 0.05], 5600, "cpu_async", stop_every=1400, reduce_seconds=0.9)
    assert 5600 / done.now > 0.93 * 70 and max(report.steps[0] for report in done.reports) < 1.3 * 90
    assert done.reports[1].steps[0] > 85


@pytest.mark.parametrize("ranks", [2, 3])
def test_async_still_hides_the_reduce_after_a_death(ranks):
    done = simulate([0.01] * ranks, 6000, "cpu_async", reduce_seconds=0.3, faults=[(3.0, "kill")])
    after = [report for report in done.reports if len(report.steps) < ranks][2:-2]
    assert done.fired["kill"] and len(after) > 2
    assert max(max(report.wait_seconds) for report in after) < 0.03


def test_async_hides_the_reduce():
    times = [
        simulate([0.01, 0.025], mode=mode, pacing={"window": 6}, reduce_seconds=0.05).now
        for mode in ("cpu_async", "cpu_cadence")
    ]
    assert times[0] < 1.03 * 3000 / 140 < 0.8 * times[1]
