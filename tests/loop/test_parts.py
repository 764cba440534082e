"""The arithmetic of a loop of one's own, with no process."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_flodl import Cohort
from lightning_flodl.engine.checkpoint import values
from lightning_flodl.engine.progress import Progress
from lightning_flodl.loop.position import Position, Request, count
from lightning_flodl.loop.schedulers import MOST_MISSED, Schedule, SchedulerProxy

EPOCH = SimpleNamespace(ticks=10)


def at(epoch, tick):
    return Progress(1, 0, 0, epoch=epoch, first_step=10 * epoch, tick=tick, finished=tick == 10)


@pytest.mark.parametrize("value", [0, -1, 2.5, "3", True])
def test_a_count_that_is_no_whole_number_is_named(value):
    with pytest.raises(ValueError, match=r"train\(every=.*use a whole number from 1 up"):
        count("every", value)


@pytest.mark.parametrize(
    ("every", "max_steps", "epoch", "tick", "stop"),
    [
        (math.inf, math.inf, 1, 3, 10),
        (4, math.inf, 1, 0, 2),
        (4, math.inf, 1, 2, 6),
        (25, math.inf, 1, 0, 10),
        (4, 5, 1, 2, 5),
    ],
)
def test_a_span_ends_at_a_multiple_at_the_limit_or_with_the_epoch(every, max_steps, epoch, tick, stop):
    """The call began at step 10, from which its limit counts. The multiples count from step 0."""
    position = Position(call=1, first_epoch=1, first_step=10)
    assert position.next_stop(Request(math.inf, max_steps, every, 1), at(epoch, tick), EPOCH) == stop


def test_a_later_call_counts_its_own_epochs():
    position = Position(call=1, first_epoch=3, first_step=30)
    request = Request(2, math.inf, math.inf, 1)
    assert [position.is_at_limit(request, at(*each)) for each in [(3, 10), (4, 9), (4, 10)]] == [False, False, True]
    assert position.share_done(request, at(4, 0), EPOCH, 5) == 0.75


def halving():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    optimizer.step()
    schedule = Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    optimizer.step()
    return schedule, SchedulerProxy(schedule)


def test_a_scheduler_moves_to_the_cohorts_step_in_a_span_and_by_one_after_it():
    schedule, scheduler = halving()
    for schedule.target in (3, 3, 2):
        scheduler.step()
        assert scheduler.get_last_lr() == [0.125]
    schedule.target = None
    scheduler.step()
    assert scheduler.get_last_lr() == [0.0625]


@pytest.mark.parametrize(("readings", "moved_to"), [([(True, 2)], 5), ([(False, 2)], 2), ([], 0)])
def test_a_rank_that_had_no_batch_catches_up_with_the_others_scheduler(readings, moved_to):
    schedule, scheduler = halving()
    schedule.settle(readings, 5)
    assert scheduler.last_epoch == moved_to


def test_a_scheduler_that_cannot_follow_the_cohort_is_refused():
    schedule, scheduler = halving()
    schedule.target = 1
    with pytest.raises(RuntimeError, match="got an argument inside a span"):
        scheduler.step(0.3)
    for _ in range(MOST_MISSED + 1):
        schedule.end_step()
    with pytest.raises(RuntimeError, match="call it in every step"):
        scheduler.step()


def test_a_cohort_that_is_not_open_says_so():
    with pytest.raises(RuntimeError, match="inside `with Cohort"):
        Cohort().setup(torch.nn.Linear(1, 1))


def test_an_array_that_has_grown_counts_as_changed():
    assert not values.are_same({"seen": np.array([1.0])}, {"seen": np.array([])})
    assert values.are_same({"seen": np.array([1.0]), "best": np.float64(2)}, {"seen": np.array([1.0]), "best": 2.0})
