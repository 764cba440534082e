"""The table of the collectives that each phase allows."""

import itertools

import pytest

from lightning_flodl.core.training.phase import ALLOWED, Caller, Phase, Verdict


def verdicts(phase):
    return {ALLOWED[phase, caller] for caller in Caller}


def test_every_call_has_a_verdict():
    assert set(ALLOWED) == set(itertools.product(Phase, Caller))


def test_a_rank_that_is_alone_waits_for_nobody_and_is_refused_nothing():
    assert verdicts(Phase.ALONE) == {Verdict.LOCAL}


@pytest.mark.parametrize("phase", [Phase.WINDOW, Phase.SHARED_BATCHES])
def test_nothing_meets_where_ranks_run_different_numbers_of_batches(phase):
    assert verdicts(phase) == {Verdict.LOCAL, Verdict.REFUSE}


@pytest.mark.parametrize("phase", [Phase.TOGETHER, Phase.LOCKSTEP, Phase.EQUAL_BATCHES, Phase.EQUAL_HOOKS])
def test_everything_meets_where_ranks_run_as_under_ddp(phase):
    assert verdicts(phase) <= {Verdict.MEET, Verdict.NOTE}


@pytest.mark.parametrize("caller", [Caller.USER, Caller.METRIC])
def test_the_users_own_call_is_never_answered_with_one_ranks_value(caller):
    assert [phase for phase in Phase if ALLOWED[phase, caller] is Verdict.LOCAL] == [Phase.ALONE]


@pytest.mark.parametrize(
    ("equal", "shared"), [(Phase.EQUAL_BATCHES, Phase.SHARED_BATCHES), (Phase.EQUAL_HOOKS, Phase.SHARED_HOOKS)]
)
def test_a_first_validation_notes_just_what_sharing_would_refuse(equal, shared):
    for caller in Caller:
        assert (ALLOWED[equal, caller] is Verdict.NOTE) == (ALLOWED[shared, caller] is Verdict.REFUSE), caller
