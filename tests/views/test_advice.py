"""Advice names what limited the run, and no setting that is in force."""

import itertools
import re
from contextlib import closing, suppress
from dataclasses import asdict

import pytest

from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.options import MODES, Averaging, Pacing, Settings
from lightning_flodl.core.protocol.messages import Doing, View
from lightning_flodl.views.advice import advise
from lightning_flodl.views.figures import figures
from tests.simulator.scenario import Scenario
from tests.views.recording import Teller, simulated

UNEVEN, TWO_HOSTS, SHORT = [[0.01, 0.025]], [[0.01], [0.01]], Settings(pacing=Pacing(window=4))


@pytest.mark.parametrize(
    ("scenario", "said"),
    [
        (Scenario(UNEVEN, 2000), r"Compute limits the run, with 9\d%"),
        (Scenario([[0.01]], 500), "One rank does all the work"),
        (Scenario([[0.01, 0.5]], 2000), r"Rank 1 on host0 has only 2.0% .* leave it out"),
        (Scenario(UNEVEN, 2000, Settings("cpu_sync")), r'rank 1 on host0 costs 4.*mode="cpu_cadence".*alone would be'),
        (Scenario(UNEVEN, 2000, Settings("nccl_sync")), r'rank 1 on host0 costs 4.*mode="nccl_cadence"'),
        (Scenario(UNEVEN, 2000, Settings(pacing=Pacing(ratios=(1, 1)))), r"rank 1 on host0 .* the measured speeds"),
        (Scenario(UNEVEN, 2000, Settings(pacing=Pacing(max_batch_diff=0))), r"rank 1 on host0 .* lead by more"),
        (Scenario([[0.01, 0.01]], 2000, SHORT, reduce_seconds=0.05), r"^Folding [^=]*tuner[^=]*=\"cpu_async\"[^=]*$"),
        (Scenario(TWO_HOSTS, 2000, SHORT, reduce_seconds=0.05), r'^The link .*wire_dtype="int8" or "int4"'),
        (Scenario([[0.01, 0.04]], 3, epochs=40), "Short epochs"),
        (Scenario(UNEVEN, 2000, sources=(1900, 50, 50)), "The data limit .* smaller sources"),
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
    validating: r"^Validation limits the run, at 34%",
    saving: r"^Checkpoints limit the run, at 35%",
    restarting: r"^Short epochs limit",
    stopping: r"^Stops between windows",
    linked: r"^The link between the hosts",
    folding: r"^Folding",
    loading: r"^Loading data limits the run, .* rank 1 on far",
    streaming: r"^The data limit the run: each rank has its own stream",
    waiting: r"^Waiting for rank 1 on far",
}


def advice(folder, limit, settings=None):
    teller = Teller(folder, hosts=("near", "far")).open(settings)
    with closing(teller.records):
        for _ in range(12):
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
    said = advice(
        tmp_path, lambda teller: teller.window(steps=(1, 1), lockstep=True, collectives=True), Settings("cpu_sync")
    )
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
            teller.window(ends="segment" if waited else "")
        teller.now += 30
        teller.records.note(Note("abort", "The run was stopped."))
    assert advise(teller.call).startswith("Compute limits the run, with 100%")
    spent = {"compute": 6, "waiting": 30, "start-up": 30, "ending": 30}
    assert figures(teller.call)["activities"] == pytest.approx(spent)


def test_a_running_fit_is_advised_on_the_ranks_that_it_has_now(tmp_path):
    teller = Teller(tmp_path, hosts=("near", "far")).open()
    with closing(teller.records):
        for _ in range(5):
            linked(teller)
        teller.window(ends="segment")
        teller.records.told(Doing("validation"), 0, 0, "")
        teller.now += 30
        teller.records.note(Note("death", "rank 1 on far is lost", 1))
        teller.records.told(Doing(""), 0, 0, "")
        teller.view, teller.costs = View((0,), ("near",), ()), (0.01,)
        for _ in range(2):
            teller.window()
    assert advise(teller.call, running=True).startswith("One rank does all") and "link" in advise(teller.call)
    assert figures(teller.call, teller.now)["steps_per_second"] == pytest.approx(100)


def test_one_pause_just_after_a_change_of_ranks_is_no_limit(tmp_path):
    teller = Teller(tmp_path, hosts=("near", "far")).open()
    with closing(teller.records):
        teller.window()
        teller.view, teller.costs = View((0,), ("near",), ()), (0.01,)
        for pause, advice in ((0, "Too few"), (0, "One rank"), (2, "Too few"), (30, "Validation limits")):
            teller.window(ends="segment")
            teller.records.told(Doing("validation"), 0, 0, "")
            teller.now += pause
            teller.records.told(Doing(""), 0, 0, "")
            assert advise(teller.call, running=True).startswith(advice)
