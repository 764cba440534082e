"""A rank's link, against a scripted agent and on a clock that only waiting turns."""

import itertools
import os
from collections import deque
from types import SimpleNamespace

import pytest
import torch

from lightning_flodl.core.protocol import messages as m, states
from lightning_flodl.rank import link as links
from lightning_flodl.rank.link import Halt, Link
from lightning_flodl.rank.peer_group import PeerGroup
from lightning_flodl.wire.endpoint import Closed, Opened

SEAT = m.Seat(member=0, slot=3, view=m.View((0,), ("box",), (0,)))
WELCOME = m.Welcome(seat=SEAT, run="run", local=True, vital=False, address="")
ABORT = m.Abort(reason="stop", text="it was stopped")


class Agent:
    """Stands in for the endpoint and for the clock. `meanwhile` runs inside each call on the socket."""

    def __init__(self):
        self.events, self.heard, self.now, self.polls = deque(), [], 1000.0, 0
        self.meanwhile = lambda: None

    def dial(self, address):
        return self

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def send(self, message):
        self.meanwhile()
        self.heard.append(message)

    def next_event(self, timeout):
        self.polls += 1
        self.meanwhile()
        if self.events:
            return self.events.popleft()
        self.now += timeout
        return None


@pytest.fixture
def agent(monkeypatch):
    agent = Agent()
    monkeypatch.setattr(links, "Endpoint", lambda context, key: agent)
    monkeypatch.setattr(links, "time", agent)
    monkeypatch.setattr(links.DescriptorSocket, "dial", lambda address: (links.DescriptorSocket(), b"token"))
    monkeypatch.setattr("lightning_flodl.wire.clock.time", agent)
    monkeypatch.setattr("lightning_flodl.wire.shared.time", SimpleNamespace(monotonic=agent.monotonic))
    return agent


@pytest.fixture
def link(agent):
    link = Link("address", "key")
    yield link
    link.close()


def test_it_attaches_once_the_channel_is_open(agent, link):
    agent.events += [None, Opened(), None, WELCOME]
    assert link.attach(3, 5, lambda: None) is WELCOME
    assert agent.heard == [m.Attach(3, os.getpid(), link.pulse.memory.handle, b"token")]


@pytest.mark.parametrize(
    ("events", "text"), [([], "waited for in vain"), ([Closed("refused")], r"formed \(refused\)"), ([ABORT], "stopped")]
)
def test_attaching_ends_with_its_cause(agent, link, events, text):
    agent.events += events
    with pytest.raises(Halt, match=text):
        link.attach(3, 5, lambda: None)
    assert agent.now < 1006


def test_a_failed_sidecar_is_named_before_the_closed_link(agent, link):
    def trouble():
        raise RuntimeError("a sidecar ended")

    agent.events.append(Closed("the connection closed"))
    with pytest.raises(RuntimeError, match="a sidecar ended"):
        link.attach(3, 5, trouble)


def test_a_wait_notes_a_close_and_logs_what_it_does_not_expect(agent, link, caplog):
    activities = set()
    agent.meanwhile = lambda: activities.add(link.pulse.read()[1])
    agent.events += [m.Close(7), m.Save(), None, m.Answer(b"value")]
    assert link.wait(states.ASKING) == m.Answer(b"value")
    assert link.closed.window == 7 and "did not expect Save" in caplog.text
    assert activities == {m.WAITING} and link.pulse.read()[1] == m.PATIENT


def test_a_waiting_rank_beats_at_every_slice(agent, link):
    beats = []
    agent.meanwhile = lambda: beats.append(link.pulse.read()[0])
    agent.events += [*[None] * 9, m.Answer()]
    link.wait(states.ASKING)
    assert len(set(beats)) == 10


def test_a_rank_in_a_collective_beats_while_it_waits_and_no_longer_says_so_afterwards(agent, link):
    group = PeerGroup(SimpleNamespace(link=link), torch.device("cpu"), "", (20.0, 20.0))
    pulses = []
    agent.meanwhile = lambda: pulses.append(link.pulse.read()[:2])
    group._await(lambda: len(pulses) == 10, 20.0, "all_reduce")
    assert len(set(pulses)) == 10 and {activity for _, activity in pulses} == {m.WAITING}
    assert link.pulse.read()[1] == m.PATIENT


def test_an_abort_passes_through_the_users_except(agent, link):
    agent.events.append(ABORT)
    with pytest.raises(Halt) as caught:
        link.store("get", "key")
    assert caught.value.abort is ABORT and not isinstance(caught.value, Exception)


@pytest.mark.parametrize("saves", [False, True])
def test_a_rank_whose_agent_ends_is_on_its_own(agent, link, saves):
    link.saves_if_orphaned = saves
    agent.events.append(Closed("the connection closed"))
    with pytest.raises(Halt, match="agent is lost") as caught:
        link.poll()
    assert (caught.value.abort.alone, caught.value.abort.save) == (True, saves)


@pytest.mark.parametrize(("heartbeat", "limit"), [(1, 10), (30, 60)])
def test_a_wait_lasts_as_long_as_the_agent_shows_life(agent, link, heartbeat, limit):
    link.heartbeat_timeout = heartbeat
    agent.meanwhile = lambda: agent.now < 1100 and link.pulse.touch()
    with pytest.raises(Halt, match=f"no sign of life for {limit} s"):
        link.wait(states.MEETING)
    assert agent.now == pytest.approx(1100 + limit, abs=0.3)


def test_a_pause_of_the_whole_machine_is_no_silence(agent, link):
    agent.meanwhile = lambda: agent.sleep(3600 * (agent.polls == 3))
    agent.events += [*[None] * 6, m.Answer(b"value")]
    assert link.wait(states.ASKING).value == b"value" and agent.now >= 4600


def test_a_signal_handler_never_uses_a_socket_that_is_in_use(agent, link):
    calls = itertools.count()
    agent.meanwhile = lambda: next(calls) or link.send_from_signal(m.Leave())
    link.send(m.JobDone())
    assert agent.heard == [m.JobDone()]
    link.poll()
    link.send_from_signal(m.Save())
    assert agent.heard == [m.JobDone(), m.Leave(), m.Save()]


def test_short_steps_do_not_each_look_at_the_socket(agent, link):
    agent.events += [None, m.Close(4)]
    for _ in range(1000):
        link.glance()
        agent.now += 1e-4
    assert link.closed.window == 4 and agent.polls <= 4
