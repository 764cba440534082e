"""A rank's side of meetings and collectives, with the other ranks' answers scripted."""

import pickle
from collections import deque

import pytest

from lightning_flodl.core.protocol.messages import Gathered, Seat, View
from lightning_flodl.core.training.phase import Caller, Phase
from lightning_flodl.rank.broadcasts import Replay
from lightning_flodl.rank.cohort import CohortHandle, RankLost

VIEW, SHRUNK = View((4, 2, 9), ("a", "b", "b"), (0, 1, 1)), View((2, 9), ("b", "b"), (0, 0))


class Others:
    """A link. Each answer holds the other living members' values, or is a message as it comes."""

    def __init__(self, answers):
        self.answers, self.sent = deque(answers), []

    def send(self, gather):
        self.sent.append(gather)

    def wait(self, state):
        if isinstance(answer := self.answers.popleft(), Gathered):
            return answer
        parts = {member: pickle.dumps(value) for member, value in answer.items()} | {2: self.sent[-1].data}
        return Gathered({member: parts[member] for member in VIEW.members if member in parts})


def cohort_of(*answers, member=2, **seat):
    return CohortHandle(Others(answers), Seat(member=member, slot=0, view=VIEW, **seat))


def test_an_exchange_names_what_it_is_about():
    cohort = cohort_of({4: "first", 9: "last"})
    assert list(cohort.exchange("a vote", "own").items()) == [(4, "first"), (2, "own"), (9, "last")]
    assert [(gather.tag, gather.regroup) for gather in cohort.link.sent] == [("the exchange of a vote", False)]


def test_a_new_view_renumbers_the_rank_and_is_told_once():
    cohort, seen = cohort_of(Gathered({}, SHRUNK, (9,)), Gathered({}, SHRUNK)), []
    cohort.watchers.append(lambda: seen.append((cohort.rank, cohort.size, cohort.leads)))
    assert (cohort.rank, cohort.leads, cohort.name(9)) == (1, False, "rank 2 on b")
    for _ in range(2):
        cohort.meet("here", admit=True)
    assert seen == [(0, 2, True)] and cohort.fresh == (9,) and cohort.link.sent[0].regroup


def test_the_next_rank_makes_what_a_dead_rank_0_was_to_share():
    assert cohort_of({4: "theirs", 9: None}).share("a vote", pytest.fail) == "theirs"
    assert cohort_of({9: None}, {9: None}).share("a vote", lambda: "own") == "own"


def test_a_collective_fails_only_without_a_rank_that_it_needs():
    assert cohort_of({4: "a", 9: "c"}).collect("all_gather", "b") == ["a", "b", "c"]
    assert cohort_of({4: "a"}).collect("barrier", "b", needs=None) == ["a", "b"]
    assert cohort_of({4: "a"}).collect("broadcast", "b", needs=0)[0] == "a"
    for needs in ({}, {"needs": 2}):
        with pytest.raises(RankLost, match=r"rank 2 on b was lost, and reduce at .*test_cohort.py:\d+ cannot"):
            cohort_of({4: "a"}).collect("reduce", "b", **needs)


def test_inside_a_window_nothing_goes_to_the_others():
    cohort = cohort_of()
    with pytest.raises(RuntimeError, match=r"all_gather was called inside a window.*cpu_sync"):  # noqa: SIM117
        with cohort.during(Phase.WINDOW):
            assert cohort.collect("all_reduce", 5, Caller.LOG) == [5, 5, 5]
            cohort.collect("all_gather", 5)
    assert cohort.phase is Phase.TOGETHER and not cohort.link.sent


def test_a_collective_in_lockstep_is_noted():
    cohort = cohort_of({4: 1, 9: 1}, {4: 1, 9: 1})
    cohort.collect("all_reduce", 1)
    assert not cohort.noted
    with cohort.during(Phase.LOCKSTEP):
        cohort.collect("all_reduce", 1)
    assert cohort.noted == {Phase.LOCKSTEP}


def test_a_joiner_gets_what_the_cohort_agreed_on_at_its_start():
    values = ("first", "x" * 2**21, "last")
    cohort = cohort_of(*({4: value, 9: None} for value in values))
    cohort.remembering = True
    assert [cohort.agree("a vote", "own") for _ in values] == list(values)
    joiner = cohort_of(Gathered({}, SHRUNK, (2,)), joining=True)
    joiner.replay = Replay(cohort.broadcasts.contents())
    assert [joiner.agree("a vote", "own") for _ in range(4)] == [*values, "last"]
    assert joiner.remember("unknown", "own", pytest.fail) == "own"
    assert joiner.exchange("a vote", 1) == {2: 1} and not joiner.link.sent
    joiner.await_admission()
    assert (joiner.joining, joiner.phase, joiner.view) == (False, Phase.TOGETHER, SHRUNK)


@pytest.mark.parametrize("member", [4, 2])
@pytest.mark.parametrize("leading", [False, True])
def test_an_isolated_rank_is_rank_0_only_if_it_is_to_write(member, leading):
    cohort = cohort_of(member=member)
    cohort.isolate(leading=leading)
    assert (cohort.leads, cohort.rank == 0) == (leading, leading)
    assert cohort.share("a vote", lambda: "own") == "own" and not cohort.link.sent
