"""The coordinator's shell on a private socket of its own, served by a thread."""

import json
import threading
import time
from contextlib import closing

import pytest
import zmq

from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.errors import UsageError
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar import config, uplink
from lightning_flodl.sidecar.folders import Folders
from lightning_flodl.sidecar.server import Server
from lightning_flodl.wire.endpoint import Closed
from rig.processes import SECRET, wait_until


class Served:
    def __init__(self, folder):
        folders = Folders("run")
        folders.open_own(folder, [], fixed=False, resume=False)
        self.server = Server(SECRET, Admission(2, start="manual"), "run", folders)
        self.address, self.context = self.server.listen(config.new_address()), zmq.Context()
        self.limits = (time.monotonic() + 30, bool)
        self._closing, self.results = False, []
        self.thread = threading.Thread(target=lambda: self.results.append(self.server.serve(self._watch)), daemon=True)
        self.thread.start()

    def dial(self, secret=SECRET):
        return uplink.dial(self.context, self.address, secret, *self.limits)

    def expect(self, kind, endpoint):
        return uplink.expect(kind, endpoint, self.address, *self.limits)

    def ask(self, verb):
        (endpoint := self.dial()).send(m.Control(verb))
        with closing(endpoint):
            return self.expect(m.Finish, endpoint)

    def hosts(self):
        return [host["name"] for host in json.loads(self.ask("status").text)["hosts"]]

    def join(self, name):
        return uplink.connect(
            self.context, self.address, SECRET, lambda: m.Hello(name=name, devices=("cpu",)), 30, bool
        )

    def close(self):
        self._closing = True
        self.context.destroy(0)
        self.thread.join(30)
        self.server.close()
        assert self.results, "the server's thread did not end, or raised"

    def _watch(self):
        return m.Stop("test", "The test is over.") if self._closing else None


@pytest.fixture
def served(tmp_path):
    with closing(Served(tmp_path)) as served:
        yield served


def test_a_run_starts_when_it_is_told_to_and_has_its_ranks(served):
    hosts = [served.join("box")]
    assert served.ask("start") == m.Finish(False, "Only 1 of at least 2 rank(s) have joined: add more.")
    hosts.append(served.join("other"))
    refusal = served.ask("begin")
    assert not refusal.ok and "'begin'" in refusal.text and json.loads(served.ask("status").text)["phase"] == "staging"
    assert served.ask("start") == m.Finish(True, "Starting with 2 rank(s).")
    assert served.ask("start") == m.Finish(False, "The run is already forming.")


def test_a_host_whose_link_ends_is_forgotten(served):
    gone, staying = served.join("gone"), served.join("staying")
    assert served.hosts() == ["gone", "staying"] and staying[2].run == "run"
    gone[1].endpoint.socket.close()
    wait_until(lambda: served.hosts() == ["staying"], "the host's loss", 20)


def test_a_hosts_last_words_count_though_its_data_line_ends_first(served):
    control, data, _ = served.join("box")
    data.close()
    wait_until(lambda: served.server._ended_data, "the end of the data line", 20)
    control.send(m.Fail(text="its last words"))
    shutdown = wait_until(lambda: served.server.core.survival.shutdown, "the last words", 20)
    assert "its last words" in shutdown.text


def test_stop_ends_a_run_that_has_not_begun(served):
    assert served.ask("stop").ok
    served.thread.join(20)
    assert served.results == [False] and "Training had not begun" in served.server.core.verdict


@pytest.mark.parametrize("message", [m.DataHello(5), m.Chunk(1, 0, b""), m.Leave()])
def test_a_peer_that_is_no_host_is_hung_up_on(served, message):
    (endpoint := served.dial()).send(message)
    assert served.expect(Closed, endpoint).cause == "the connection closed" and served.hosts() == []


def test_the_view_token_is_no_secret(served):
    for guess in (served.server.status.link, served.server.status.link.partition("=")[2]):
        with pytest.raises(UsageError, match=r"the secret was refused\. Use the secret file"):
            served.dial(guess)


def test_an_address_that_is_taken_or_silent_is_named(served, tmp_path):
    with closing(Server(SECRET, Admission(), "run")) as second:  # noqa: SIM117
        with pytest.raises(UsageError, match=r"Cannot listen .* another --port"):
            second.listen(served.address)
    with pytest.raises(UsageError, match="did not answer"):
        uplink.dial(served.context, config.new_address(), SECRET, time.monotonic() + 0.05, bool)
