"""A rank's window, driven by hand."""

from types import SimpleNamespace

import pytest

from lightning_flodl.core.pacing.ledger import LedgerState
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.training import window as w
from lightning_flodl.core.training.phase import Phase


def plan(steps, total=4, start=0, ahead=0, **terms):
    terms = m.Terms(**{"window": 1, "start": start, "total": total, "final": False} | terms)
    return m.Plan(terms=terms, steps=steps, lease=tuple(range(start, start + steps + ahead)), ahead=ahead)


def opened(first, **needs):
    stretch = m.Stretch(epoch=0, total=20, ledger=LedgerState(), limit=20)
    begin = m.Begin(stretch=stretch, ticks=m.Ticks(nominal=2, tick=0, stop=10), needs=m.Needs(**needs), pace=m.Pace())
    window = w.Window(begin, first, 0, sized=True)
    assert window.handle(w.Ready()) == [w.Lease(first.lease)]
    return window


def commit(following=None, steps=(3, 1), rejected=()):
    report = SimpleNamespace(members=(0, 1)[: len(steps)], steps=steps, rejected=rejected)
    outcome = m.Outcome(
        report=report, ledger=LedgerState(), tallies=(), tick=2, ended=not following, drained=False, view=None
    )
    return m.Commit(round=1, outcome=outcome, plans={0: following})


def steps(window, **ready):
    """The ticks that it steps to until it does something else, and that."""
    ticks = []
    while (instructions := window.handle(w.Ready(**ready))) and isinstance(instructions[0], w.Step):
        ticks.append(instructions[0].tick)
        assert window.handle(w.Stepped()) == [w.Show(ticks[-1])]
    return ticks, instructions


def test_from_plan_to_average():
    window, done = opened(plan(3)), commit()
    assert steps(window) == ([0, 1, 2], [w.Snapshot(3)]) and window.phase is Phase.WINDOW
    assert window.handle(w.Ready()) == [m.WindowEnd(window=1, steps=3, tick=2)]
    assert window.handle(done) == [w.Adopt(done, w.How.LOAD, done.outcome), w.Show(2)]
    assert window.handle(w.Ready()) == [done.outcome]
    assert (window.state, window.phase) == (w.State.ENDED, Phase.TOGETHER)


def test_only_the_last_step_of_the_final_window_reaches_the_stop():
    assert steps(opened(plan(3, start=16, final=True)))[0] == [8, 9, 10]
    assert steps(opened(plan(3, start=15)))[0] == [8, 8, 9]


@pytest.mark.parametrize(
    ("terms", "ready", "count"),
    [
        ({"seconds": 1.0}, {"busy": 2.0}, 1),
        ({}, {"closed": m.Close(1)}, 1),
        ({"lockstep": True}, {"pause": True, "stopping": True}, 0),
        ({}, {"pause": True}, 0),
        ({"closing": True}, {}, 0),
        ({"whole": True}, {"closed": m.Close(1), "pause": True}, 3),
        ({"whole": True}, {"exhausted": True}, 0),
    ],
)
def test_what_ends_a_window_early(terms, ready, count):
    assert steps(opened(plan(3, **terms)), **ready)[1] == [w.Snapshot(count)]


def test_lockstep_averages_before_the_batch_ends():
    window = opened(plan(1, total=2, lockstep=True), lockstep=True)
    window.handle(w.Ready())
    assert window.handle(w.Stepped()) == [w.Snapshot(1)] and window.phase is Phase.LOCKSTEP


@pytest.mark.parametrize(("rejected", "how", "lease"), [((), w.How.MERGE, (6,)), ((0,), w.How.RESTART, (4, 5, 6))])
def test_steps_taken_ahead_count_in_the_next_window_unless_the_rank_is_rejected(rejected, how, lease):
    window = opened(plan(3, ahead=2))
    steps(window)
    assert not window.handle(w.Ready())[0].blocking
    assert len(steps(window)[0]) == 2 and window.state is w.State.WAITING
    assert window.handle(commit(plan(3, start=4), rejected=rejected))[0].how is how
    assert window.handle(w.Ready()) == [w.Lease(lease)]


def test_an_event_out_of_turn_is_named():
    with pytest.raises(RuntimeError, match="STEPPING does not accept Commit"):
        opened(plan(3)).handle(commit())


def test_a_ledger_takes_in_a_ranks_own_steps():
    assert LedgerState(3, 5, (1, 4)).including([4, 7]) == LedgerState(5, 8, (1, 5, 6))
    assert LedgerState(3).including([-1, -1]) == LedgerState(5)
