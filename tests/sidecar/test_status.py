"""What the coordinator's port tells over HTTP, and to whom."""

import json

import pytest

from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.coordinator import Coordinator, Received
from lightning_flodl.core.protocol.messages import Hello
from lightning_flodl.sidecar.records import Records
from lightning_flodl.sidecar.status import Status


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
