"""The forecast and the advice of `probe`, over random cohorts."""

import json
import math
from dataclasses import asdict, replace

import pytest
from hypothesis import example, given, settings as checks, strategies as st

from lightning_flodl.core.options import MODES, Averaging, Pacing, Settings
from lightning_flodl.core.probe import costs, forecast as forecasts, trial
from lightning_flodl.core.probe.advice import advise
from lightning_flodl.core.probe.costs import Costs
from lightning_flodl.core.probe.findings import Findings, Link, Overheads, Rank, Work
from lightning_flodl.core.probe.forecast import forecast
from lightning_flodl.core.report import WindowReport
from lightning_flodl.sidecar.pieces import CHUNK_BYTES

seeded = checks(derandomize=True, deadline=None, max_examples=40, database=None)
FREE, LONG = Costs(0.0, 0.0, 0.0), Work(epoch_steps=20_000, epochs=5)
steps = st.lists(st.floats(0.01, 0.5), min_size=1, max_size=5)
modes = st.sampled_from(MODES).map(Settings)
ends = st.builds(Costs, st.floats(0, 0.1), st.floats(0, 30), st.floats(0, 1))
works = st.builds(
    Work,
    epoch_steps=st.integers(1, 10**6) | st.just(math.inf),
    epochs=st.integers(1, 50) | st.just(math.inf),
    ticks=st.integers(1, 10**5) | st.just(math.inf),
    seconds=st.floats(1, 1e5) | st.just(math.inf),
    validation=st.floats(0.01, 1) | st.integers(1, 500),
    periods=st.lists(st.integers(1, 500), max_size=2).map(tuple),
    even=st.booleans(),
)


def found(seconds, mbit=None, mib=1, work=LONG, settings=Settings(), spare=2**40):  # noqa: B008
    """With `mbit`, the last rank is on another host."""
    hosts = ["own"] * (len(seconds) - 1) + ["far" if mbit else "own"]
    ranks = [Rank(rank=n, host=host, device="cpu", name="", capacity_bytes=spare) for n, host in enumerate(hosts)]
    return Findings(
        settings=settings,
        ranks=tuple(replace(rank, step_seconds=each, timed=9) for rank, each in zip(ranks, seconds, strict=True)),
        links=(Link("far", mbit * 1e6 / 8, mbit * 1e6 / 8, 0.02),) if mbit else (),
        work=work,
        overheads=Overheads(reduce=0.002, rest=0.001, stop=None, averaged=False),
        model_bytes=int(mib * 2**20),
    )


@seeded
@given(modes, works, steps, ends)
def test_no_cohort_beats_the_sum_of_its_speeds(settings, work, seconds, cost):
    expected = forecast(settings, work, seconds, cost)
    limit = len(seconds) / max(seconds) if settings.sync or work.even else sum(1 / each for each in seconds)
    assert 0 < expected.throughput <= 1.001 * limit and sum(expected.shares) == pytest.approx(1)
    length = min(work.epoch_steps * work.epochs, work.ticks * len(seconds))
    if work.seconds == math.inf:
        assert expected.seconds == pytest.approx(length / expected.throughput)


@seeded
@given(st.sampled_from(["cpu_cadence", "cpu_async"]), steps)
@example("cpu_cadence", [0.5, 0.5, 0.328125])  # Windows of two steps leave no slack here, and those of one much.
@example("cpu_cadence", [0.5, 0.3125, 0.01171875])
def test_with_free_averages_speeds_add_up(mode, seconds):
    expected, speeds = forecast(Settings(mode), LONG, seconds, FREE), [1 / each for each in seconds]
    assert expected.throughput == pytest.approx(sum(speeds), rel=0.05)
    assert expected.shares == pytest.approx([each / sum(speeds) for each in speeds], abs=0.03)


@seeded
@given(steps, ends, st.integers(1, 50))
def test_fixed_windows_follow_the_formula(seconds, cost, window):
    ranks, step, endless = len(seconds), seconds[0], Work()
    sync = forecast(Settings("cpu_sync"), endless, seconds, cost)
    assert sync.throughput == pytest.approx(ranks / (max(seconds) + cost.copy + cost.reduce))
    fixed = forecast(Settings(pacing=Pacing(window=window)), endless, [step] * ranks, cost)
    assert fixed.throughput == pytest.approx(ranks * window / (window * step + cost.copy + cost.reduce))


@seeded
@given(modes, steps, st.floats(0.01, 10), st.integers(10, 300))
def test_each_stop_waits_for_a_reduce(settings, seconds, reduce, batches):
    expected = forecast(settings, Work(epoch_steps=batches, epochs=20), seconds, Costs(0.0, reduce, 0.0))
    assert expected.seconds >= 0.98 * 20 * (batches / sum(1 / each for each in seconds) + reduce)


@pytest.mark.parametrize("mode", ["cpu_cadence", "cpu_async"])
def test_a_long_fit_is_forecast_as_if_it_were_played_to_its_end(monkeypatch, mode):
    fit = (Settings(mode), Work(epoch_steps=900, epochs=400), [0.05, 0.125], Costs(0.01, 0.5, 0.2))
    short = forecast(*fit)
    monkeypatch.setattr(forecasts, "WINDOWS", 10**6)
    assert short.seconds == pytest.approx(forecast(*fit).seconds, rel=0.02)


@pytest.mark.parametrize(
    ("findings", "kept", "mode", "wire_dtype"),
    [
        (found([0.1, 0.25]), [0, 1], "cpu_cadence", "float32"),
        (found([0.1, 0.1, 0.25, 0.25]), [0, 1, 2, 3], "cpu_cadence", "float32"),
        (found([0.1, 1.0]), [0], "cpu_cadence", "float32"),
        (found([1.0, 0.25, 0.1, 2.0]), [1, 2], "cpu_cadence", "float32"),
        (found([0.1, 0.25], settings=Settings("nccl_sync")), [0], "nccl_sync", "float32"),
        (found([0.1, 0.25], work=replace(LONG, even=True)), [0], "cpu_cadence", "float32"),
        (found([0.1, 0.25], mbit=1000), [0, 1], "cpu_cadence", "float32"),
        (found([0.1, 0.25], mbit=100, mib=100), [0, 1], "cpu_async", "int8"),
        (found([0.1, 0.1], mbit=100, mib=10, spare=0), [0, 1], "cpu_cadence", "int8"),
        (found([0.1, 0.1], mbit=100, mib=100, spare=0), [0, 1], "cpu_cadence", "int4"),
        (found([0.1, 0.25], mbit=10, mib=1000), [0], "cpu_cadence", "float32"),
        (found([0.25, 0.1], mbit=10, mib=1000), [1], "cpu_cadence", "float32"),
        (found([0.1, 0.25], mbit=100, mib=100, work=Work(epoch_steps=20, epochs=999)), [0], "cpu_cadence", "float32"),
    ],
)
def test_advice(findings, kept, mode, wire_dtype):
    plan = advise(findings).advised
    assert ([each.rank for each in plan.ranks], plan.settings.mode) == (kept, mode)
    assert plan.settings.averaging.wire_dtype == wire_dtype


@checks(seeded, max_examples=15)
@given(steps, st.floats(1, 1e4), st.floats(0.1, 2000), works, modes)
def test_advice_accounts_for_every_rank_and_keeps_what_was_set(seconds, mbit, mib, work, settings):
    findings = found(seconds, mbit, mib, work, settings)
    advice = advise(findings, {"mode", "averaging.wire_dtype"})
    ranks = [*advice.advised.ranks, *(rank for each in advice.left_out for rank in each.ranks)]
    assert sorted(rank.rank for rank in ranks) == list(range(len(seconds))) and advice.advised.ranks
    assert advice.advised.settings == settings and advice.given.ranks == findings.ranks
    assert Findings.from_dict(json.loads(json.dumps(asdict(findings)))) == findings


def test_costs_are_those_that_were_seen_where_nothing_changes():
    findings = found([0.1, 0.1], mbit=100, settings=Settings(averaging=Averaging(wire_dtype="int8")))
    for reduce in (0.045, 0.5):
        findings = replace(findings, overheads=Overheads(reduce=reduce, rest=0.03, stop=0.4, averaged=True))
        same, wider = (costs.of(findings, findings.links, wire_dtype) for wire_dtype in ("int8", "float32"))
        assert (same.copy + same.reduce, same.stop) == pytest.approx((reduce + 0.03, 0.4))
        assert costs.of(findings, (), "int8").reduce < same.reduce < wider.reduce
    assert costs.CHUNK_BYTES == CHUNK_BYTES


def window(counts, seconds):
    blank = dict.fromkeys(WindowReport.__dataclass_fields__, 0)
    return WindowReport(**blank | {"members": (0, 1), "steps": counts, "compute_seconds": seconds})


def test_a_trial_waits_for_each_first_step_and_leaves_the_warm_up_out():
    timing = trial.Trial(0)
    assert not timing.is_over(90, steps=1)
    timing.add(window((1, 0), (90.0, 0.0)), now=90)
    assert timing.is_over(90 + trial.MOST_SECONDS, steps=2)
    timing.add(window((2, 1), (5.0, 99.0)), now=200)
    assert timing.timed() == trial.Timed(2, 5.0)
    assert not timing.is_over(200 + trial.SECONDS, steps=3) and timing.is_over(200 + trial.SECONDS, steps=4)
    for number in range(1, 30):
        timing.add(window((10, 0), (1.0, 0.0)), now=200 + number)
    assert timing.timed() == trial.Timed(290, 29.0)
    assert timing.is_over(200 + trial.MOST_SECONDS, steps=293) and not timing.is_over(219, steps=293)


def test_waits_in_collectives_are_no_part_of_a_step():
    ranks = {0: trial.Timed(10, 5.2, waited=4.7), 1: trial.Timed(10, 5.2, waited=0.2), 2: trial.Timed()}
    assert trial.step_seconds(ranks) == pytest.approx({0: 0.07, 1: 0.52})
