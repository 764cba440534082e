"""Advice names what limited the run, and no setting that is in force."""

import itertools
import random
import re
from contextlib import closing, suppress
from dataclasses import asdict

import pytest

from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.options import MODES, Averaging, Pacing, Settings
from lightning_flodl.core.protocol.messages import Doing, View
from lightning_flodl.views import text
from lightning_flodl.views.advice import advise
from lightning_flodl.views.figures import figures
from tests.simulator.scenario import Scenario
from tests.views.recording import Teller, simulated

UNEVEN, TWO_HOSTS, SHORT = [[0.01, 0.025]], [[0.01], [0.01]], Settings(pacing=Pacing(window=4))


@pytest.mark.parametrize(
    ("scenario", "said"),
    [
        (Scenario(UNEVEN, 2000), r"Compute limits the run, with 9\d%"),
        (Scenario([[0.01]], 5000), "One rank does all the work"),
        (Scenario([[0.01, 0.5]], 2000), r"Rank 1 on host0 has only 2.0% .* leave it out"),
        (Scenario(UNEVEN, 2000, Settings("cpu_sync")), r'rank 1 on host0 costs 4.*mode="cpu_cadence".*alone would be'),
        (Scenario(UNEVEN, 2000, Settings("nccl_sync")), r'rank 1 on host0 costs 4.*mode="nccl_cadence"'),
        (Scenario(UNEVEN, 2000, Settings(pacing=Pacing(ratios=(1, 1)))), r"rank 1 on host0 .* the measured speeds"),
        (Scenario(UNEVEN, 2000, Settings(pacing=Pacing(max_batch_diff=0))), r"rank 1 on host0 .* lead by more"),
        (Scenario([[0.01, 0.01]], 2000, SHORT, reduce_seconds=0.05), r"adding up [^=]*tuner[^=]*=\"cpu_async\"[^=]*$"),
        (Scenario(TWO_HOSTS, 2000, SHORT, reduce_seconds=0.05), r'on the link .*wire_dtype="int8" or "int4"'),
        (Scenario([[0.01, 0.04]], 3, epochs=400), "Epoch changes cost"),
        (Scenario(UNEVEN, 6000, sources=(5700, 150, 150)), "no source of data left.* smaller sources"),
    ],
)
def test_it_names_what_limits_a_simulated_run(tmp_path, scenario, said):
    assert re.search(said, advise(simulated(scenario, tmp_path)))


def validating(teller):
    teller.window(ends="segment")
    teller.pause("validation", 0.5)
    teller.pause("checkpoint", 0.05)


def saving(teller):
    teller.window(ends="segment")
    teller.pause("checkpoint", 0.5)


def restarting(teller):
    teller.window(ends="epoch", epoch=int(teller.now))
    teller.now += 1.0


def stopping(teller):
    teller.window(ends="segment")
    teller.now += 1.0


def linked(teller):
    teller.window(reduce=1.0, fold_seconds=0.1)


def folding(teller):
    teller.window(reduce=1.0, fold_seconds=0.9)


def loading(teller):
    teller.window(fetch_seconds=(0.1, 0.8))


def streaming(teller):
    teller.window(steps=(0, 40) if teller.now > 3 else (100, 40), data="streams", dry=(0,))


def waiting(teller):
    teller.window(steps=(40, 40))


LIMITS = {
    validating: r"^Validation costs 34%",
    saving: r"^Checkpoints cost 35%",
    restarting: r"^Epoch changes cost",
    stopping: r"^Other stops between windows",
    linked: r"^Averaging costs 50% .* on the link between the hosts",
    folding: r"^Averaging costs 50% .* adding up",
    loading: r"^Loading data costs .* rank 1 on far",
    streaming: r"^Waiting costs .* each rank has its own stream",
    waiting: r"^Waiting for rank 1 on far",
}


def advice(folder, limit, settings=None, windows=12):
    teller = Teller(folder, hosts=("near", "far")).open(settings)
    with closing(teller.records):
        for _ in range(windows):
            limit(teller)
    return advise(teller.call)


@pytest.mark.parametrize("limit", LIMITS)
def test_it_names_the_limit_and_nothing_that_the_run_did_not_do(tmp_path, limit):
    said = advice(tmp_path, limit)
    assert re.search(LIMITS[limit], said) and "leave it out" not in said
    assert ("alidat" in said, "Checkpoint" in said, "wire_dtype" in said) == (
        limit is validating,
        limit is saving,
        limit is linked,
    )


def all_settings():
    pacings = (Pacing(), Pacing(window=1), Pacing(max_window=1), Pacing(ratios=(1, 1)), Pacing(share_evaluation=False))
    pacings += (Pacing(deal="equal"), Pacing(deal="samples"))
    for mode, pacing, wire in itertools.product(MODES, pacings, ("float32", "bfloat16", "int8", "int4")):
        with suppress(ValueError):
            yield Settings(mode, pacing, Averaging(wire_dtype=wire))


@pytest.mark.parametrize("limit", [linked, folding, waiting, validating])
def test_what_it_names_is_not_in_force_and_can_be_set(tmp_path, limit):
    for settings in all_settings():
        said = advice(tmp_path, limit, settings)
        assert settings.mode not in said and settings.averaging.wire_dtype not in said
        assert f'deal="{settings.pacing.deal}"' not in said
        assert "tuner" not in said or settings.pacing.window
        assert "shared out" not in said or settings.pacing.share_evaluation is False
        for fix in said.split(", or "):
            named = dict(re.findall(r'(\w+)="(\w+)"', fix))
            averaging = asdict(settings.averaging) | {key: named[key] for key in named.keys() - {"mode", "deal"}}
            pacing = asdict(settings.pacing) | {"deal": named.get("deal", settings.pacing.deal)}
            Settings.parse(named.get("mode", settings.mode), pacing, averaging)
        if limit is linked:
            assert ("int4" in said) == (settings.averaging.wire_dtype != "int4")


def test_steps_with_collective_calls_are_left_in_lockstep(tmp_path):
    def in_lockstep(teller):
        teller.window(steps=(1, 1), lockstep=True, collectives=True)

    said = advice(tmp_path, in_lockstep, Settings("cpu_sync"), windows=500)
    assert said.startswith("Waiting for rank 1") and "mode" not in said


def test_an_overlap_is_not_advised_where_each_window_ends_at_a_stop(tmp_path):
    said = advice(tmp_path, lambda teller: teller.window(reduce=1.0, ends="epoch"))
    assert "int8" in said and "more steps between" in said and "cpu_async" not in said


def test_a_death_a_join_and_the_ending_are_not_taken_for_limits(tmp_path):
    teller = Teller(tmp_path, costs=(0.01, 0.025, 0.025)).open()
    with closing(teller.records):
        for members, pause, waited in [((0, 1, 2), 0, 0), ((0, 1), 0, 30), ((0, 1, 3), 30, 0)]:
            teller.view = View(members, ("box",) * len(members), ())
            teller.costs = tuple(0.025 if member else 0.01 for member in members)
            teller.now += pause + waited
            teller.window(seconds=1.0 + waited, wait_seconds=(waited,) * len(members))
            teller.window(busy=4.0, ends="segment" if waited else "")
        teller.now += 30
        teller.records.note(Note("abort", "The run was stopped."))
    assert advise(teller.call).startswith("Compute limits the run, with 100%")
    assert dict(text.facts(figures(teller.call)))["spent on"] == "compute 100% (of 12 s of steady training)"
    spent = {"compute": 15, "waiting": 30, "start-up": 30, "ending": 30}
    assert figures(teller.call)["activities"] == pytest.approx(spent)


@pytest.fixture
def teller(tmp_path):
    with closing((teller := Teller(tmp_path, hosts=("near", "far"))).records):
        yield teller.open()


def advice_now(teller):
    return advise(teller.call, teller.live())


def test_a_running_fit_is_advised_on_the_ranks_that_it_has_now(teller):
    for _ in range(20):
        linked(teller)
    assert "link" in advice_now(teller)
    teller.window(ends="segment")
    teller.records.told(Doing("validation"), 0, 0, "")
    teller.now += 30
    teller.records.note(Note("death", "rank 1 on far is lost", 1, member=1))
    assert advice_now(teller).startswith("It is too early")
    teller.records.told(Doing(""), 0, 0, "")
    teller.change_ranks({0: 0.01})
    for _ in range(31):
        assert advice_now(teller).startswith("It is too early")
        teller.window()
    assert advice_now(teller).startswith("One rank does all") and "link" in advise(teller.call)
    assert figures(teller.call, teller.live())["steps_per_second"] == pytest.approx(100)


def test_the_rank_that_was_waited_for_is_named_though_it_is_gone(teller):
    for _ in range(20):
        waiting(teller)
    teller.change_ranks({0: 0.01})
    teller.window()
    assert advise(teller.call).startswith("Waiting for the lost rank on far")


def test_slow_first_windows_get_no_verdict(teller):
    for _ in range(8):
        teller.window(busy=0.1, reduce=0.4)
        assert advice_now(teller) == "It is too early to tell what limits the run."
    assert figures(teller.call, teller.live())["speedup"] < 0.5
    assert advise(teller.call) == "The fit trained too briefly to tell what limited it."


def test_the_fastest_rank_is_called_faster_only_while_the_table_shows_that(teller):
    verdicts = []
    for reduce in [3.0] * 50 + [0.02] * 70:
        teller.window(reduce=reduce)
        speedup = figures(teller.call, teller.live())["speedup"]
        verdicts.append("alone would be faster" in advice_now(teller))
        assert not verdicts[-1] or speedup < 1
    assert any(verdicts) and not verdicts[-1] and speedup == pytest.approx(1.37, abs=0.01)


def test_a_cost_of_eight_percent_is_no_limit_even_among_many(teller):
    for _ in range(40):
        teller.window(reduce=0.08, fetch_seconds=(0.07, 0.07), ends="segment")
        teller.pause("validation", 0.1)
        teller.pause("checkpoint", 0.08)
    assert "validation 8%" in dict(text.facts(figures(teller.call)))["spent on"]
    assert advise(teller.call) == "Compute has 74% of the run's time, and no single other cost is worth a change."


def test_a_cost_near_a_tenth_does_not_turn_the_verdict_back_and_forth(teller):
    said = []
    for window in range(1, 300):
        teller.window(ends="" if window % 20 else "segment")
        teller.pause("validation", 0.0 if window % 20 else 2.3)
        said.append(advice_now(teller))
    assert all(each.startswith("Compute limits the run") for each in said[30:])
    assert any(each.endswith("Validate less often, or on fewer batches.") for each in said)


def test_one_long_pause_is_no_limit_until_it_has_come_again(teller):
    for expected in ("It is too early", "Validation costs 50%"):
        for _ in range(39):
            teller.window()
        teller.window(ends="segment")
        teller.pause("validation", 39.5)
        assert advice_now(teller).startswith(expected)


# What each opening of the advice calls the activity that it quotes.
QUOTED = {
    "Compute": "compute",
    "Loading": "loading",
    "Averaging": "averaging",
    "Waiting": "waiting",
    "Validation": "validation",
    "Checkpoints": "checkpoint",
    "Epoch changes": "epoch change",
    "Other stops": "other",
}


@pytest.mark.parametrize("seed", range(12))
def test_each_share_that_it_quotes_stands_in_the_table(teller, seed):
    chance = random.Random(seed)
    kinds = [*chance.sample(list(LIMITS), 2), *[Teller.window] * chance.choice((0, 2, 9))]
    quotes = 0
    teller.now += chance.uniform(0, 100)
    for window in range(120):
        if window == 60:
            teller.view = View((0, 2), ("near", "far"), ())
        chance.choice(kinds)(teller)
        for live in (None, teller.live()):
            spent = dict(text.facts(figures(teller.call, live)))["spent on"]
            for opening, share in re.findall(rf"({'|'.join(QUOTED)})[^.]*? (\d+%)", advise(teller.call, live)):
                assert f"{QUOTED[opening]} {share}" in spent and int(share[:-1]) >= 10
                quotes += 1
    assert quotes
