"""What the coordinator's port tells over HTTP, and to whom."""

import json
import math
import re

import pytest

from lightning_flodl.cli import remote
from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.coordinator import Coordinator, Lost, Received, Tick
from lightning_flodl.core.options import Pacing, Settings
from lightning_flodl.core.protocol.messages import Device, Hello, Stop, View
from lightning_flodl.sidecar.records import Records
from lightning_flodl.sidecar.status import Status
from lightning_flodl.views import text
from lightning_flodl.views.figures import figures
from tests.simulator.scenario import Scenario
from tests.views.recording import Teller, simulated


def make(run="the-run", host="private-box", error="403 for /shard?signature=abc\nprivate data"):
    core, records = Coordinator(Admission(2), run, 0.0), Records(None)
    core.handle(Received(0, Hello(name=host, devices=("cpu",))), 0.0)
    records.note(Note("abort", error))
    return Status(core, records)


def get(status, target):
    head, _, body = status.respond(f"GET {target} HTTP/1.1\r\n\r\n".encode()).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 ")
    return body.decode()


def test_it_is_read_only():
    status = make()
    assert b" 405 " in status.respond(f"POST {status.link} HTTP/1.1".encode()) and b" 405 " in status.respond(b"GET")
    assert b" 404 " in status.respond(f"GET /stop{status.link[1:]} HTTP/1.1".encode())


def test_the_link_shows_the_run_but_quotes_no_traceback():
    status = make()
    state = json.loads(get(status, f"/state.json?other=1&{status.link[2:]}"))
    assert (state["phase"], state["run"], state["hosts"][0]["name"]) == ("waiting", "the-run", "private-box")
    assert "403 for" in (page := get(status, status.link)) and "private data" not in page


@pytest.mark.parametrize("query", ["", "?", "?view", "?view=", "?view={short}", "?view={token}0", "?view=\u00e9"])
def test_a_stranger_gets_what_any_run_in_that_phase_would_say(query):
    status, other = make(), make("another", "other-box", "another error")
    token = status.link.partition("=")[2]
    query = query.format(token=token, short=token[:-1])
    for path in ("/", "/state.json"):
        get(status, path + status.link[1:])  # What was built for a viewer is kept for a while.
        assert get(status, path + query) == get(other, path) and "waiting" in get(other, path)
    assert json.loads(get(status, f"/state.json{query}")) == {"phase": "waiting"}


def test_a_run_that_is_asked_to_stop_says_so_until_it_is_over():
    status = make()
    status._core._stopping = (Stop("stop", "Asked."), 0.0)
    assert status.state()["phase"] == json.loads(get(status, "/state.json"))["phase"] == "stopping"
    status._core.handle(Tick(), 1.0)
    status._core.handle(Lost(0, "its link ended"), 1.0)
    assert status.state()["phase"] == "stopped"


def test_a_token_is_good_for_one_coordinator():
    assert "the-run" not in get(make(), make().link)


@pytest.fixture
def teller(tmp_path):
    teller = Teller(tmp_path / "run\x1b[2J", hosts=("box\x1b]0;title\x07",) * 2)
    yield teller
    teller.records.close()


def training(teller, **fields):
    core = Coordinator(Admission(2), "the-run", 0.0)
    core.handle(Received(0, Hello(name=teller.view.hosts[0], devices=("auto", "auto"))), 0.0)
    teller.open()
    for window in range(1, 11):
        teller.window(reduce=0.25, done=window / 40, **fields)
    return Status(core, teller.records)


def test_the_state_has_devices_memory_speeds_and_the_time_left(teller):
    state = json.loads(json.dumps(training(teller).state()))
    assert state.keys() >= {"version", "release", "run", "phase", "page", "mode", "hosts", "ranks", "joining"}
    assert state.keys() >= {"window", "epoch", "global_step", "window_size", "reduce_seconds", "loss"}
    expected = {"rank": 1, "device": "cuda:1", "device_name": "Card 1", "peak_memory": 2**30, "memory_capacity": 2**33}
    expected |= {"steps": 400, "share": 2 / 7, "steps_per_second": 40, "wait_seconds": 2.5, "waiting": 0.2}
    assert {key: state["ranks"][1][key] for key in expected} == pytest.approx(expected)
    assert (state["speedup"], state["seconds_left"]) == pytest.approx((1.12, 37.5))
    assert state["hosts"][0]["devices"] == ["cuda:0", "cuda:1"]


def test_no_name_steers_the_terminal(teller):
    status = training(teller)
    teller.records.told(Device(device="cpu", name="\x9b31m\r\nCard", peak=1, capacity=2), 0, 0, teller.view.hosts[0])
    lines = text.start_line("cpu_sync", teller.view.hosts, str(teller.folder), ["resilience.save_path=\x1b[H"])
    for shown in (remote._describe(status.state(), "host:1"), status.sum_up(), lines):
        assert "\\x1b" in shown and shown.replace("\n", "").isprintable() and "\nCard" not in shown


def test_the_end_of_a_fit_does_not_name_a_record_that_was_not_written(teller):
    teller.folder.touch()
    assert "10 windows, not recorded\n" in training(teller).sum_up()


def texts(status):
    """What `status` prints, and the words of a page that is built just now."""
    return remote._describe(status.state(), "host:1"), re.sub("<[^>]*>", " ", status._page())


def test_both_show_the_latest_losses_and_no_earlier_one_in_their_place(teller):
    status = training(teller)
    teller.pause("validation", 1.0, val_loss=0.25)
    assert all("0.1 in training, val_loss 0.25" in shown for shown in texts(status))
    assert (status.state()["loss"], status.state()["evaluated"]) == (0.1, {"val_loss": 0.25})
    teller.window(steps=(0, 0), loss=None)
    assert status.state()["loss"] == 0.1
    teller.window(loss=math.nan)
    teller.pause("validation", 1.0, val_loss=math.inf)
    assert all("no finite value in training, val_loss not finite" in shown for shown in texts(status))


def test_a_script_that_gives_no_loss_is_not_said_to_have_diverged(teller):
    status = training(teller, loss=None)
    assert not any("finite" in shown for shown in texts(status))


def test_both_say_whom_the_run_waits_for():
    assert all("waiting for 1 more rank(s), to have --min-ranks 2" in shown for shown in texts(make()))


def watched(scenario, folder):
    """Each state that `status` could have given during a simulated run, with the words of the command and the page."""
    seen = []

    def look(core, records):
        if not seen or records.elapsed - seen[-1][0]["seconds"] > 0.3:
            status = Status(core, records)
            seen.append((status.state(), *texts(status)))

    simulated(scenario, folder, look=look)
    return seen


@pytest.mark.parametrize("mode", ["cpu_cadence", "cpu_async", "nccl_cadence"])
def test_both_follow_the_steps_within_a_window(tmp_path, mode):
    scenario = Scenario([[0.05], [0.1]], 900, Settings(mode, Pacing(window=60)))
    seen = [each for each in watched(scenario, tmp_path) if each[0]["window"] == 2]
    for rank, planned in enumerate((120, 60)):
        assert {state["ranks"][rank]["window_steps_planned"] for state, *_ in seen} == {planned}
        taken = [state["ranks"][rank]["window_steps_taken"] for state, *_ in seen]
        assert taken == sorted(taken) and len(set(taken)) >= 5 and taken[0] < planned / 4 < planned * 3 / 4 < taken[-1]
    for state, *shown in seen:
        fast, slow = (rank["window_steps_taken"] for rank in state["ranks"])
        assert all(f"{fast + slow} of 180 steps taken" in each and f"{slow} of 60" in each for each in shown)


@pytest.mark.parametrize("fault", ["host", "silence", "leave"])
def test_both_name_a_lost_host_at_once(tmp_path, fault):
    seen = watched(Scenario([[0.05], [0.05], [0.05]], 3000, faults=[(5.0, fault)]), tmp_path)
    training = [
        each for each in seen if each[0]["phase"] == "training" and each[0]["done"] is None and each[0]["ranks"]
    ]
    assert {len(state["ranks"]) for state, *_ in training} >= {2, 3}
    for state, *shown in training[:-1]:
        lost = {"host0", "host1", "host2"} - {rank["host"] for rank in state["ranks"]}
        assert {host["name"] for host in state["lost_hosts"]} == lost
        assert all(re.search(rf"lost host +{name}, after .* on {name} ", each) for name in lost for each in shown)


def test_a_host_is_lost_until_it_is_back_and_its_error_is_not_quoted(teller):
    teller.view = View((0, 1), ("near", "far"), ())
    teller.open().window()
    teller.records.note(Note("death", "rank 1 on far is lost: <b>\nprivate data", 1, member=1, lost_host="far"))
    assert figures(teller.call)["lost_hosts"] == [{"name": "far", "time": 1.0, "cause": "rank 1 on far is lost: <b>"}]
    teller.change_ranks({0: 0.01})
    teller.open(call="test")
    assert ("lost host", "far, before this call: rank 1 on far is lost: <b>") in text.facts(figures(teller.call))
    teller.view, teller.costs = View((0, 2), ("near", "far"), ()), (0.01, 0.01)
    teller.window()
    assert figures(teller.call)["lost_hosts"] == []
