"""The account of a record's time, its figures, and the size of its page."""

import json
import random
import tracemalloc
from argparse import Namespace
from contextlib import closing
from pathlib import Path

import pytest

from lightning_flodl.cli import remote, report
from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.errors import UsageError
from lightning_flodl.sidecar.status import Status
from lightning_flodl.views import page, record
from lightning_flodl.views.advice import advise
from lightning_flodl.views.figures import figures
from lightning_flodl.views.history import LISTED_CALLS, WHOLE_CALLS, History
from tests.simulator.scenario import Scenario
from tests.views.recording import Teller, simulated

STORED = sorted(path.parent for path in (Path(__file__).parents[1] / "stored").glob("*/*/windows.jsonl"))


@pytest.fixture
def teller(tmp_path):
    with closing((teller := Teller(tmp_path)).records):
        yield teller


def read(folder):
    history = History()
    for row in record.in_order(folder):
        history.add(row)
    return history


def assert_accounted(call):
    edges = [edge for each in call.slices for edge in (each.start, each.end)]
    assert edges[0] == 0 and edges[1:-1:2] == edges[2::2] and edges[-1] == call.end
    assert sum(figures(call)["activities"].values()) == pytest.approx(call.end)


@pytest.mark.parametrize("seed", range(30))
def test_all_time_and_all_steps_are_accounted_for_whatever_befalls_the_run(tmp_path, seed):
    scenario = Scenario.drawn(seed, max_ranks=8)
    live, history = simulated(scenario, tmp_path, seed), read(tmp_path)
    assert_accounted(call := history.calls[-1])
    assert (figures(call), advise(call)) == (figures(live), advise(live)) and call.is_over
    if call.finished:
        assert sum(rank["steps"] for rank in figures(call)["ranks"]) == scenario.steps * scenario.epochs
    assert "nan" not in page.render("run", history)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(8, 100))])
def test_a_run_can_be_looked_at_in_any_state(tmp_path, monkeypatch, seed):
    """The coordinator builds the views, so an error in one would end the run."""
    for least in ("LEAST_WINDOWS", "LEAST_SECONDS", "LEAST_SECONDS_RUNNING"):  # These runs are too short for advice.
        monkeypatch.setattr(f"lightning_flodl.views.advice.{least}", 1e-9)
    chance, phases = random.Random(seed), set()

    def look(core, records):
        if core.over or core.stopping or chance.random() < 0.1:
            status = Status(core, records)
            state = json.loads(json.dumps(status.state(), allow_nan=False))
            phases.add(state["phase"])
            assert remote._describe(state, "host:1")
            assert b" 200 " in status.respond(f"GET {status.link} HTTP/1.1".encode()) and "nan" not in status.sum_up()

    simulated(
        Scenario.with_shards(seed) if seed % 2 else Scenario.drawn(seed, max_ranks=8), tmp_path / "run", seed, look
    )
    assert phases & {"done", "stopped", "failed"}


def test_each_activity_has_its_seconds(teller):
    teller.open()
    teller.now += 3.0
    for epoch in range(200):
        teller.window(reduce=0.25, steps=(100, 20), fetch_seconds=(0.5, 0.0), epoch=epoch, ends="epoch")
        teller.pause("validation", 2.0, val_loss=1 / (epoch + 1))
        teller.pause("checkpoint", 0.5)
        teller.now += 0.125
    teller.records.close_job()
    assert_accounted(call := read(teller.folder).calls[0])
    each = {"compute": 0.5, "loading": 0.25, "averaging": 0.25, "waiting": 0.25, "validation": 2.0, "checkpoint": 0.5}
    spent = {activity: 200 * seconds for activity, seconds in each.items()} | {
        "start-up": 3.0,
        "epoch change": 24.875,
        "ending": 0.125,
    }
    assert figures(call)["activities"] == pytest.approx(spent)
    assert call.losses["val_loss"].points()[:2] == [(6.25, 1.0), (10.125, 0.5)]


def test_speeds_leave_out_the_warm_up_and_throughput_the_validations(teller):
    teller.open().window(steps=(1, 1), compute_seconds=(9.0, 9.0))
    for _ in range(5):
        teller.window(reduce=0.25, ends="segment")
        teller.pause("validation", 7.0)
    shown = figures(teller.call)
    assert [rank["steps_per_second"] for rank in shown["ranks"]] == pytest.approx([100, 40])
    assert [rank["share"] for rank in shown["ranks"]] == pytest.approx([501 / 702, 201 / 702])
    assert (shown["steps_per_second"], shown["speedup"]) == pytest.approx((112, 1.12))


def test_a_running_call_shows_the_speeds_of_its_last_windows(teller):
    teller.open()
    for costs in [(0.01, 0.025)] * 500 + [(0.01, 0.05)] * 150:
        teller.costs = costs
        teller.window()
    assert figures(teller.call, teller.live())["ranks"][1]["steps_per_second"] == pytest.approx(20)


def test_the_page_has_every_call(teller, capsys):
    for number in range(WHOLE_CALLS + 3):
        teller.open(call="test" if number % 2 else "fit")
        teller.pause("test", 1.0) if number % 2 else teller.window()
        if number in (0, WHOLE_CALLS + 2):
            teller.records.note(Note("abort", f"rank 0 ended the run:\nTraceback\nValueError: cause {number}\x1b[2J"))
        else:
            teller.records.close_job()
    assert report.run(Namespace(run_dir=teller.folder, output=None)) == 0
    html, said = (teller.folder / "report.html").read_text(), capsys.readouterr().out
    assert all(f"{n + 1}. {'test' if n % 2 else 'fit'}<" in html for n in range(WHOLE_CALLS + 3))
    assert html.count("<section") == WHOLE_CALLS and "ValueError: cause 0" in html
    assert f"ended the run: ValueError: cause {WHOLE_CALLS + 2}" in said and "\x1b" not in said


@pytest.mark.parametrize("begun", [False, True])
def test_a_run_that_ended_before_any_window_has_a_page(teller, begun):
    if begun:
        teller.open()
    teller.now += 2.0
    teller.records.note(Note("abort", "rank 0 ended the run:\n" + "a frame\n" * 9999 + "ValueError: the cause"))
    assert report.run(Namespace(run_dir=teller.folder, output=None)) == 0
    html = (teller.folder / "report.html").read_text()
    assert "ValueError: the cause" in html and "No window was completed" in html and ("Card 1" in html) == begun


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_an_older_record_is_accounted_for_and_advised_on_no_setting(folder):
    assert_accounted(call := (history := read(folder)).calls[-1])
    assert "=" not in advise(call) and "workstation" in page.render("old", history)


def test_a_damaged_record_is_refused(teller):
    teller.open().window()
    row = record.read_rows(path := teller.folder / record.WINDOWS)[0]
    for damage in ({"steps": [1]}, {"time": "late"}, {"members": None}, {"hosts": [1, 2], "members": [5, 6]}):
        path.write_text(json.dumps(row | damage))
        with pytest.raises(UsageError, match="is damaged"):
            report.run(Namespace(run_dir=teller.folder, output=None))


def grown(history, rows):
    tracemalloc.start()
    try:
        for row in rows:
            history.add(row)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("windows", [4_000, pytest.param(200_000, marks=pytest.mark.long)])
def test_a_long_record_takes_bounded_memory(teller, windows):
    teller.open().window()
    (row,), history = record.read_rows(teller.folder / record.WINDOWS), History()
    rows = (row | {"window": n, "time": n * 1.5, "epoch": n // 9, "ends": "epoch"} for n in range(1, windows + 1))
    assert grown(history, rows) < 2**20
    assert_accounted(history.calls[0])
    assert len(page.render("run", history)) < 200_000 and history.calls[0].last["window"] == windows


def test_the_page_stays_small_with_many_calls_ranks_and_events(tmp_path):
    teller = Teller(tmp_path, costs=(0.01, 0.025) * 20, hosts=("'" * 200,) * 40)
    with closing(teller.records):
        for number in range(LISTED_CALLS + 2, 0, -1):
            teller.open()
            for _ in range(150 if number <= WHOLE_CALLS else 0):
                teller.window(reduce=0.2, steps=(50, 40) * 20, fetch_seconds=(0.1,) * 40, ends="segment")
                teller.pause("validation", 0.3, val_loss=1.0)
                teller.records.note(Note("death", "'" * 9999))
            teller.records.note(Note("abort", "'" * 9999))
    html = page.render("run", teller.records.history)
    assert len(html.encode()) < 5_000_000 and "2 earlier calls are left out" in html


@pytest.mark.parametrize("behind", [0.0, 3600.0])
def test_a_resumed_fit_follows_its_start_whatever_the_clock_says(tmp_path, monkeypatch, behind):
    monkeypatch.setattr("time.time", lambda: 10_000.0)
    with closing((first := Teller(tmp_path)).records):
        first.open().window()
    monkeypatch.setattr("time.time", lambda: 10_000.0 - behind)
    with closing((second := Teller(tmp_path)).records):
        second.open(after=first.job).window()
    assert float(second.job) > float(first.job)
    (call,) = read(tmp_path).calls
    assert call.last["window"] == 2


@pytest.mark.parametrize("hosts", [("box", "box"), ("other", "other")])
def test_a_resumed_fit_is_one_call(tmp_path, hosts):
    with closing((first := Teller(tmp_path)).records):
        first.open().window()
        first.window()
    with closing((second := Teller(tmp_path, hosts=hosts)).records):
        second.open(after=first.job).window()
        second.records.close_job()
    (call,) = read(tmp_path).calls
    assert_accounted(call)
    assert call.finished and call.last["window"] == 3
    assert sum(rank["steps"] for rank in figures(call)["ranks"]) == 3 * (100 + 40)
    assert len(call.members) == (2 if hosts[0] == "box" else 4)


def test_the_start_of_a_resumed_fit_is_no_part_of_its_speed(tmp_path):
    with closing((first := Teller(tmp_path)).records):
        first.open().window()
        first.window()
    with closing((second := Teller(tmp_path)).records):
        second.open(after=first.job).now += 7.0
        second.window(steps=(1, 1), compute_seconds=(9.0, 9.0))
        second.window()
    shown = figures(read(tmp_path).calls[0])
    assert [rank["steps_per_second"] for rank in shown["ranks"]] == pytest.approx([100, 40])
    assert (shown["steps_per_second"], shown["activities"]["start-up"]) == pytest.approx((140, 7))
