"""The join window, and what a failed or stuck rank means for the run."""

import pytest

from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.coordinator import HAND_IN_SECONDS, Coordinator, Received, Tick
from lightning_flodl.core.options import Resilience, Settings
from lightning_flodl.core.protocol import messages as m

STALL = 30.0
CONFIGURE = m.Configure(Settings(resilience=Resilience(5.0, STALL, max_failures=0)), "")


class Run:
    """A coordinator with one host, whose ranks say what the test tells them to."""

    def __init__(self, ranks, supervised=True):
        self.core = Coordinator(Admission(), "run", 0.0, supervised=supervised)
        self.now = 0.0
        self.from_host(m.Hello(name="box", devices=("cpu",) * ranks, local=True))

    def from_host(self, message, host=0):
        return self.core.handle(Received(host, message), self.now)

    def send(self, message, *members):
        return self.from_host(m.FromRanks(tuple((member, message) for member in members)))

    def wait(self, seconds, beat):
        """Let time pass, in which the host sends this heartbeat, if any. Says whether the run was given up."""
        for _ in range(seconds):
            self.now += 1
            self.core.roster.hosts[0].heard = self.now
            if beat:
                self.from_host(beat)
            self.core.handle(Tick(), self.now)
        return self.core.stopping

    def evicts(self, member, activity, seconds):
        commands = self.from_host(m.Beat(pulses={member: (activity, seconds)}))
        return m.Evict(member) in [getattr(command, "message", None) for command in commands]


@pytest.mark.parametrize(
    ("start", "target", "ranks", "waited", "asked", "phase"),
    [
        ("auto", 4, 3, 1, False, "waiting"),
        ("auto", 4, 4, 1, False, "forming"),
        ("auto", 4, 2, 10, False, "forming"),
        ("auto", 4, 1, 10, False, "failed"),
        ("auto", None, 2, 1, False, "forming"),
        ("manual", None, 1, 1, True, "waiting"),
        ("manual", None, 9, 99, False, "staging"),
        ("manual", None, 2, 99, True, "forming"),
        ("hybrid", 4, 2, 1, False, "staging"),
        ("hybrid", 4, 2, 1, True, "forming"),
        ("hybrid", 4, 4, 1, False, "forming"),
    ],
)
def test_the_join_window(start, target, ranks, waited, asked, phase):
    assert Admission(2, target, 10, start).phase(ranks, [], waited, asked) == phase


@pytest.mark.parametrize("in_job", [False, True])
def test_the_run_finishes_without_a_rank_whose_device_cannot_be_used(in_job):
    run = Run(2)
    run.send(CONFIGURE, *((0, 1) if in_job else (1,)))
    run.send(m.Fail(text="too old", machine=True, reason="device"), 0)
    run.from_host(m.Exited(member=0, cause="exited", code=1))
    assert run.core.roster.busy == {1} and not run.core.stopping
    run.send(m.JobDone(), 1)
    run.from_host(m.Exited(member=1, cause="exited", code=0))
    assert run.core.phase == "done"


@pytest.mark.parametrize(("activity", "limit"), [(m.STEPPING, STALL), (m.WAITING, STALL), (m.PATIENT, 10 * STALL)])
def test_a_rank_is_stuck_whatever_it_claims_to_be_doing(activity, limit):
    run = Run(2)
    run.send(CONFIGURE, 0, 1)
    assert not run.evicts(1, activity, limit - 1)
    assert run.evicts(1, activity, limit + 1)
    assert run.core.survival.shutdown.reason == "stall" and "for rank 1 on box" in run.core.survival.shutdown.text


@pytest.mark.parametrize("activity", [m.STEPPING, m.WAITING, m.PATIENT])
@pytest.mark.parametrize("supervised", [False, True])
def test_only_a_plain_script_on_one_rank_may_sit_in_a_debugger(activity, supervised):
    run = Run(1, supervised)
    run.send(CONFIGURE, 0)
    assert run.evicts(0, activity, 1e6) == supervised


@pytest.mark.parametrize("admitted", [False, True])
def test_the_run_goes_on_without_a_stuck_joiner(admitted):
    run = Run(1)
    run.send(CONFIGURE, 0)
    run.send(m.Describe({}), 0)
    run.from_host(m.Hello(name="late", devices=("cpu",)), host=1)
    run.from_host(m.FromRanks(((1, m.Describe({})), (1, m.Prepared()))), host=1)
    if admitted:
        run.send(m.Gather(tag="regroup", site="", regroup=True, admit=True), 0)
    assert (1 in run.core.roster.active) == admitted
    commands = run.from_host(m.Beat(pulses={1: (m.WAITING, STALL + 1)}), host=1)
    assert "on late, which is alive and made no progress" in repr(commands)
    assert list(run.core.roster.members) == [0] and not run.core.stopping


def test_after_a_save_a_script_takes_its_time_until_another_rank_waits_for_it():
    run = Run(3)
    run.send(CONFIGURE, 0, 1, 2)
    run.send(m.Fail(text="a bug"), 0)
    run.send(m.Halted(True), 0, 1, 2)
    run.send(m.Saved("checkpoint"), 0)
    assert run.evicts(2, m.WAITING, STALL + 1)
    assert not run.evicts(1, m.PATIENT, 1e6)
    run.send(CONFIGURE, 0)
    assert run.evicts(1, m.PATIENT, 1e6)


LISTENING = {0: (m.WAITING, 0.0), 1: (m.WAITING, 0.0)}


def test_ranks_that_all_wait_are_told_for_whom():
    run = Run(2)
    run.send(CONFIGURE, 0, 1)
    run.send(m.Gather(tag="barrier", site=""), 0)
    assert not run.wait(59, m.Beat(pulses=LISTENING))
    assert run.wait(3, m.Beat(pulses=LISTENING))
    assert "Waited 61 s for rank 1 on box." in run.core.survival.shutdown.text


def test_a_saver_whose_transfer_stands_still_is_replaced():
    run = Run(2)
    run.send(CONFIGURE, 0, 1)
    run.send(m.Fail(text="a bug"), 0)
    run.send(m.Halted(True), 0, 1)
    assert run.core.survival.shutdown.saver == 0
    run.wait(62, m.Beat(pulses=LISTENING))
    assert run.core.survival.shutdown.saver == 1


@pytest.mark.parametrize(
    "beat",
    [
        pytest.param(m.Beat(pulses=LISTENING, moving=True), id="a slow transfer"),
        pytest.param(None, id="heartbeats behind a large message"),
        pytest.param(m.Beat(pulses=LISTENING | {1: (m.STEPPING, 0.0)}), id="a rank at work"),
        pytest.param(m.Beat(pulses=LISTENING | {1: (m.PAUSED, 0.0)}), id="Ctrl-Z"),
    ],
)
def test_what_is_no_standstill(beat):
    run = Run(2)
    run.send(CONFIGURE, 0, 1)
    run.wait(1, m.Beat(pulses=LISTENING))
    assert not run.wait(200, beat)


def stopped_in_a_boundary():
    run = Run(2)
    run.send(CONFIGURE, 0, 1)
    run.core._is_training = True
    run.core.handle(m.Stop("sigterm", "The run was stopped by SIGTERM."), run.now)
    return run


def test_a_stop_waits_for_the_end_of_the_boundary():
    run = stopped_in_a_boundary()
    run.send(m.Gather(tag="the meeting after a save", site=""), 0, 1)
    assert run.core.survival.shutdown is None
    run.send(m.Gather(tag="the meeting at an epoch's end", site="", regroup=True, may_stop=True), 0, 1)
    assert run.core.survival.shutdown.reason == "sigterm"


@pytest.mark.parametrize("saving_seconds", [0, 60])
def test_a_stop_waits_for_a_save_and_then_a_bounded_time(saving_seconds):
    run = stopped_in_a_boundary()
    run.send(m.Doing("checkpoint"), 0)
    run.wait(saving_seconds, None)
    run.send(m.Doing(""), 0)
    run.wait(int(HAND_IN_SECONDS), None)
    assert run.core.survival.shutdown is None
    run.wait(1, None)
    assert run.core.survival.shutdown.reason == "sigterm"


@pytest.mark.parametrize(
    ("event", "code"),
    [
        (m.Stop("stop", ""), 3),
        (m.Stop("sigint", ""), 130),
        (m.Stop("sigterm", ""), 143),
        (m.Stop("sigusr1", ""), 143),
        (m.Fail(text="a bug"), 1),
        (m.Fail(text="a device failed", reason="failure"), 75),
        (m.Fail(text="out of memory", reason="failure", lasting=True), 1),
        (m.JobDone(), 0),
    ],
)
def test_the_exit_code_tells_a_loop_what_to_do(event, code):
    run = Run(1)
    run.send(CONFIGURE, 0)
    run.send(event, 0)
    run.from_host(m.Exited(member=0, cause="exited", code=int(code != 0)))
    assert run.core.over and run.core.exit_code == code
    assert (run.core.phase == "failed") == (code in (1, 75))
