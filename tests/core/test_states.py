"""The table of states, and the coordinator's use of it."""

import logging

import pytest

from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.coordinator import Coordinator, Received
from lightning_flodl.core.options import Settings
from lightning_flodl.core.protocol import messages as m, states

GATHER = m.Gather(tag="barrier", site="")


@pytest.fixture
def levels(caplog):
    caplog.set_level(logging.DEBUG, "lightning_flodl")
    return lambda: [record.levelname for record in caplog.records]


@pytest.mark.parametrize(
    ("message", "accepted", "logged"),
    [(m.Halted(True), True, []), (GATHER, False, ["DEBUG"]), (m.Save(), False, ["WARNING"])],
)
def test_a_message_is_accepted_or_logged(levels, message, accepted, logged):
    assert (states.HALTING_MEMBER.accepts(message), levels()) == (accepted, logged)


def test_every_message_has_a_state_that_accepts_it():
    accepted = {kind for state in vars(states).values() if isinstance(state, states.State) for kind in state._accepted}
    records = {m.Message, m.Handle, m.View, m.Stretch, m.Ticks, m.Needs, m.Pace, m.WindowEnd, m.Terms, m.Outcome}
    records |= {m.RunPlace, m.Identity, m.Counting}
    records |= {m.Connect, m.Confirm, m.Hangup, m.Upload, m.Download}  # The shells keep these to themselves.
    records |= {m.Holds, m.Wanted}
    in_any_state, handshakes = {m.Close, m.MetricBackup, m.Abort, m.Share, m.Put, m.Get, m.Bye}, {m.Admitted, m.Welcome}
    assert set(m.Message.__subclasses__()) - accepted <= records | in_any_state | handshakes


@pytest.mark.parametrize(
    ("host", "message", "level"),
    [
        (0, m.FromRanks(((0, m.Halted(True)),)), "WARNING"),
        (0, m.Save(), "WARNING"),
        (0, m.FromRanks(((7, GATHER),)), "DEBUG"),
        (0, m.Spoiled(99, (0,)), "DEBUG"),
        (0, m.Exited(member=7, cause="gone already"), "DEBUG"),
        (5, m.Beat(), "DEBUG"),
    ],
)
def test_the_coordinator_drops_nothing_in_silence(levels, host, message, level):
    core = Coordinator(Admission(), "run", 0.0)
    core.handle(Received(0, m.Hello(name="first", devices=("cpu",))), 0.0)
    core.handle(Received(0, m.FromRanks(((0, m.Configure(Settings(), "")),))), 0.0)
    assert core.phase == "training" and not levels()
    assert core.handle(Received(host, message), 0.0) == [] and levels() == [level]
