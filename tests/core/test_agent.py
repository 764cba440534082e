"""The agent's decisions, with no process and no clock."""

import pytest

from lightning_flodl.core.agent import EXIT_SECONDS, Act, Agent, Sighting, Signal, ToRank
from lightning_flodl.core.pacing.speed import Timing
from lightning_flodl.core.protocol import messages as m

VIEW = m.View((0, 1), ("box", "box"), (0, 0))
PEERS = (b"first", b"second")
PLAN = m.Plan(terms=m.Terms(window=1, start=0, total=2, final=False), steps=1, lease=(0,))
KILLED = Sighting(ending=("killed", -9))


def taken(agent):
    instructions = list(agent.instructions)
    agent.instructions.clear()
    return instructions


def attach(slot):
    return m.Attach(slot, 100 + slot, m.Handle(1, 8), b"token")


def seated(children=(True, True), restarts=0, attached=(0, 1)):
    agent = Agent(m.Admitted(0, "box", "run"), children, 0.0, vital=not children[0], address="", restarts=restarts)
    for slot in (0, 1):
        agent.from_coordinator(m.Seat(member=slot, slot=slot, view=VIEW), 0.0)
    for slot in attached:
        agent.from_rank(PEERS[slot], attach(slot))
    taken(agent)
    return agent


def tick(agent, now, second=None, *, heard=True, leave=False, abandoned=False):
    """What a tick leads to, heartbeats aside."""
    if heard:
        agent.from_coordinator(m.Beat(30.0), now)
    agent.tick({0: Sighting(), 1: second or Sighting()}, now, leave=leave, abandoned=abandoned)
    return [each for each in taken(agent) if not isinstance(each, m.Beat)]


def report(pause=False):
    return m.Report(window_end=m.WindowEnd(window=1, steps=1, pause=pause), timing=Timing())


def planned():
    agent = seated()
    agent.from_coordinator(m.Commit(round=1, plans={0: PLAN, 1: PLAN}), 0.0)
    assert taken(agent) == [ToRank(PEERS[member], m.Commit(round=1, plans={member: PLAN})) for member in (0, 1)]
    return agent


def test_a_rank_gets_its_welcome_before_what_came_for_it():
    agent = seated(attached=[0])
    agent.from_coordinator(m.ToRanks((1,), m.Close(3)), 0.0)
    assert not taken(agent)
    agent.from_rank(PEERS[1], attach(1))
    watch, welcome, close = taken(agent)
    assert (watch, welcome.message.seat.member, close) == (Act(1, attach(1)), 1, ToRank(PEERS[1], m.Close(3)))


def test_a_hosts_reports_go_up_together():
    agent = planned()
    agent.from_rank(PEERS[0], report())
    assert not taken(agent)
    agent.from_rank(PEERS[1], report())
    assert taken(agent) == [m.FromRanks(((0, report()), (1, report())))]


def test_a_pause_is_not_held_back():
    agent = planned()
    agent.from_rank(PEERS[0], report(pause=True))
    assert taken(agent) == [m.FromRanks(((0, report(pause=True)),))]


def test_a_held_report_goes_up_before_a_death():
    agent = planned()
    agent.from_rank(PEERS[0], report())
    exited = m.Exited(member=1, cause="killed", code=-9)
    assert tick(agent, 0.1, KILLED) == [m.FromRanks(((0, report()),)), Act(1, exited)]


@pytest.mark.parametrize(("restarts", "evicted", "again"), [(0, False, False), (1, False, True), (1, True, False)])
def test_only_a_crash_is_restarted(restarts, evicted, again):
    agent = seated(restarts=restarts)
    if evicted:
        agent.from_coordinator(m.Evict(1), 0.0)
        assert taken(agent) == [Act(1, Signal.KILL)]
    assert (m.Vacancy(1) in tick(agent, 0.1, KILLED)) == again


def test_a_command_that_cannot_start_is_not_tried_again():
    agent = seated(restarts=1, attached=[])
    agent.not_started(1, "no such file")
    (act,) = taken(agent)
    assert (act.on.code, act.on.attached) == (127, False)


def test_the_users_own_process_is_interrupted_before_it_is_killed():
    agent = seated(children=(False, True))
    agent.from_coordinator(m.Evict(0), 0.0)
    assert taken(agent) == [Act(0, Signal.INTERRUPT)]
    assert tick(agent, EXIT_SECONDS - 1) == []
    assert tick(agent, EXIT_SECONDS + 1) == [Act(0, Signal.KILL)]


def test_a_rank_whose_device_cannot_be_used_is_not_restarted():
    agent = seated(restarts=1)
    agent.from_rank(PEERS[1], m.Fail(text="too old", machine=True, reason="device"))
    agent.from_coordinator(m.ToRanks((1,), m.Abort(reason="failure", text="too old", alone=True)), 0.0)
    assert m.Vacancy(1) not in tick(agent, 0.1, Sighting(ending=("exited", 1)))
    assert list(agent.ranks) == [0]


@pytest.mark.parametrize("child", [True, False])
def test_a_stopped_rank_that_began_alone_is_killed_unless_it_is_the_users_own_process(child):
    agent = Agent(m.Admitted(0, "box", "run"), [child], 0.0, vital=not child, address="", restarts=0)
    agent.from_coordinator(m.Seat(member=0, slot=0, view=m.View((0,), ("box",), (0,))), 0.0)
    agent.hear(31.0)
    agent.tick({0: Sighting(stopped=True)}, 31.0, leave=False, abandoned=False)
    assert (Act(0, Signal.KILL) in taken(agent)) == child


def test_a_frozen_rank_is_not_reported_as_stuck():
    agent = seated()
    for now in (1, 2, 20):
        sightings = {0: Sighting(beats=1), 1: Sighting(beats=1, stopped=now > 2)}
        agent.tick(sightings, now, leave=False, abandoned=False)
    assert taken(agent)[-1].pulses == {0: (m.PATIENT, 19), 1: (m.PATIENT, 1)}


def test_a_frozen_rank_is_killed_after_the_timeout():
    agent = seated()
    assert tick(agent, 29.0, Sighting(stopped=True)) == []
    kill, exited = tick(agent, 31.0, Sighting(stopped=True))
    assert kill == Act(1, Signal.KILL) and "frozen for 30 s" in exited.on.cause


def test_a_heartbeat_says_how_long_each_rank_has_made_no_progress():
    agent = seated()
    for now in (1, 2, 3):
        agent.tick({0: Sighting(beats=now), 1: Sighting(beats=1)}, now, leave=False, abandoned=False)
    assert taken(agent)[-1].pulses == {0: (m.PATIENT, 0), 1: (m.PATIENT, 2)}


def test_without_a_coordinator_the_lowest_rank_saves():
    agent = seated()
    agent.from_coordinator(m.ToRanks((0, 1), m.Gathered({}, m.View((1, 0), VIEW.hosts, VIEW.nodes))), 0.0)
    taken(agent)
    assert [(each.peer, each.message.save) for each in tick(agent, 31.0, heard=False)] == [
        (PEERS[0], False),
        (PEERS[1], True),
    ]
    assert "no heartbeat for 30 s" in agent.verdict.text and not agent.over
    assert agent.lost_coordinator


def test_without_a_coordinator_a_rank_that_runs_saves_in_the_place_of_a_stuck_one():
    agent = seated()
    for now in (1, 20):
        agent.tick({0: Sighting(beats=1), 1: Sighting(beats=now)}, now, leave=False, abandoned=False)
    taken(agent)
    agent.lose_coordinator("it ended", 20)
    assert [each.peer for each in taken(agent) if each.message.save] == [PEERS[1]]


def test_a_heartbeat_says_whether_a_transfer_to_its_host_is_moving():
    agent = seated()

    def moving(now, *messages):
        for message in messages:
            agent.from_coordinator(message, now)
        agent.tick({0: Sighting(), 1: Sighting()}, now, leave=False, abandoned=False)
        return taken(agent)[-1].moving

    assert moving(1, m.Chunk(1, 0, b"sum"))
    assert moving(2, m.Part(transfer=0, data=b"file", last=False))
    assert not moving(3, m.Beat(30.0))
    assert moving(20), "the coordinator's heartbeats are queued behind a large message"


def test_a_host_asks_once_to_leave():
    agent = seated()
    assert (tick(agent, 0.1, leave=True), tick(agent, 0.2, leave=True)) == ([m.Leave()], [])


def test_a_rank_that_nobody_will_start_is_given_up():
    (act,) = tick(seated(children=(False, False), attached=[]), 0.1, abandoned=True)
    assert act.member == 1 and "was to start it has ended" in act.on.cause


def test_after_a_clean_end_the_agent_waits_for_the_verdict():
    agent = seated(children=(False, False))
    for peer in PEERS:
        agent.from_rank(peer, m.Bye())
    assert not agent.ranks and not agent.over
    agent.from_coordinator(m.Finish(True), 0.0)
    assert agent.over and not agent.lost_coordinator


def test_an_unexpected_message_is_logged(caplog):
    agent = seated()
    agent.from_coordinator(m.JobDone(), 0.0)
    assert not taken(agent) and "an agent did not expect JobDone" in caplog.text
