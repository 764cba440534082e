"""What the coordinator's port tells over HTTP, and to whom."""

import json

import pytest

from lightning_flodl.cli import remote
from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.coordinator import Coordinator, Received
from lightning_flodl.core.protocol.messages import Device, Hello
from lightning_flodl.sidecar.records import Records
from lightning_flodl.sidecar.status import Status
from lightning_flodl.views import text
from tests.views.recording import Teller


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


def test_a_token_is_good_for_one_coordinator():
    assert "the-run" not in get(make(), make().link)


@pytest.fixture
def teller(tmp_path):
    teller = Teller(tmp_path / "run\x1b[2J", hosts=("box\x1b]0;title\x07",) * 2)
    yield teller
    teller.records.close()


def training(teller):
    core = Coordinator(Admission(2), "the-run", 0.0)
    core.handle(Received(0, Hello(name=teller.view.hosts[0], devices=("auto", "auto"))), 0.0)
    teller.open()
    for window in range(1, 11):
        teller.window(reduce=0.25, done=window / 40)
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
