"""An epoch and its windows on one rank, against a coordinator whose answers are written out."""

import math
from collections import deque
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_flodl.core.options import Settings
from lightning_flodl.core.pacing.ledger import LedgerState
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.engine.dealing import Dealing
from lightning_flodl.engine.fit.clock import Clock
from lightning_flodl.engine.fit.driver import Driver
from lightning_flodl.engine.fit.epoch import Epoch
from lightning_flodl.engine.loaders.sources import Dealt
from lightning_flodl.engine.progress import Extent, Progress
from lightning_flodl.rank.cohort import CohortHandle

TICKS = 10


class Rank:
    """The first of two ranks. The batch at each position of its epoch holds just that position."""

    def __init__(self, mode="cpu_cadence", driver=None):
        self.sent = []
        self.answers = deque()
        link = MagicMock(send=self.sent.append, wait=lambda _: self.answers.popleft(), closed=None, waited=0.0)
        cohort = CohortHandle(link, m.Seat(member=0, slot=0, view=m.View((0, 1), ("host", "host"), (0, 0))))
        self.reducer = MagicMock(cohort=cohort, device=torch.device("cpu"), start=None, wait=self.answers.popleft)
        settings = Settings(mode)
        self.model = MagicMock(reducer=self.reducer, settings=settings, module=torch.nn.Linear(1, 1))
        self.model.configure_mock(steps=0, outgrown=False)
        source = self.source = Dealt([DataLoader(range(2 * TICKS), 1)])
        source.steps = [[([position],)] for position in range(2 * TICKS)]
        self.progress = Progress(nominal=2, seed=0, sampler_seed=0)
        clock = Clock(self.progress, Extent(2 * TICKS, TICKS, TICKS, dealt=True), Dealing(settings, cohort, print))
        self.epoch = Epoch(self.model, source, clock, driver or Driver())

    def told(self, kind):
        return [message for message in self.sent if isinstance(message, kind)]


def plan(window, start, total, lease, **terms):
    terms = m.Terms(window=window, start=start, total=total, **{"final": False} | terms)
    return m.Plan(terms=terms, steps=len(lease), lease=lease)


def commit(done, following=None, rejected=()):
    report = SimpleNamespace(members=(0, 1), steps=(1, 1), rejected=rejected, window_size=1, step_seconds=(1.0, 1.0))
    ledger = LedgerState(done, done)
    ended = following is None
    outcome = m.Outcome(report=report, ledger=ledger, tallies=(), tick=done // 2, ended=ended, drained=False, view=None)
    return m.Commit(round=1, outcome=outcome, plans={0: following})


def batches_of(rank):
    """Runs the planned segment as a plain loop does."""
    for _ in rank.epoch.steps():
        rank.source.begin_batch()
        yield rank.source.take()
        rank.epoch.windows.stepped()


@pytest.mark.parametrize(
    ("mode", "stop", "limit"),
    [("cpu_cadence", 4, 8), ("cpu_cadence", math.inf, 20), ("cpu_cadence", 9, 18), ("cpu_sync", 9, 18)],
)
def test_a_segment_asks_for_the_steps_up_to_its_stop(mode, stop, limit):
    rank = Rank(mode)
    rank.answers.append(plan(1, 0, 2, (0,)))
    rank.epoch.plan_segment(stop)
    with closing(rank.epoch.steps()) as steps:
        next(steps)
    (begin,) = rank.told(m.Begin)
    assert (begin.stretch.limit, begin.ticks.stop) == (limit, min(stop, TICKS))
    assert begin.needs.lockstep == (mode == "cpu_sync")


def test_the_leased_batches_come_in_order_and_each_window_is_reported():
    rank = Rank()
    last = plan(2, 4, 4, (4, 6), final=True)
    rank.answers.extend([plan(1, 0, 4, (0, 1, 3)), commit(4, last), commit(8)])
    rank.epoch.plan_segment(4)
    assert [int(batch) for (batch,) in batches_of(rank)] == [0, 1, 3, 4, 6]
    assert [(each.window_end.window, each.window_end.steps) for each in rank.told(m.Report)] == [(1, 3), (2, 2)]
    assert (rank.progress.tick, rank.progress.ledger.done) == (4, 8)
    assert rank.reducer.load.call_count == 2


def test_a_driver_that_is_stopping_ends_the_window_early():
    driver = Driver()
    rank = Rank(driver=driver)
    rank.answers.extend([plan(1, 0, 8, (0, 1, 2, 3)), commit(2)])
    rank.epoch.plan_segment(4)
    for _ in batches_of(rank):
        driver.is_stopping = lambda: True
    (report,) = rank.told(m.Report)
    assert report.window_end.steps == 1
    assert report.window_end.pause


def test_a_rejected_rank_forgets_its_optimizers_state():
    rank = Rank()
    rank.answers.extend([plan(1, 0, 2, (0,)), commit(1, rejected=(0,))])
    rank.epoch.plan_segment(4)
    list(batches_of(rank))
    rank.model.forget_optimizer_state.assert_called_once()
    assert not rank.epoch.windows.uncommitted


def test_inside_a_window_only_the_ranks_own_progress_has_its_steps():
    rank = Rank()
    rank.answers.append(plan(1, 0, 8, (0, 2, 4), final=True))
    rank.epoch.plan_segment(4)
    batches = batches_of(rank)
    for _ in range(3):
        next(batches)
    own = rank.epoch.own_progress()
    assert own.ledger.done == 2
    assert own.tick < 4
    rank.reducer.load.assert_not_called()
    rank.epoch.fall_back()
    rank.reducer.load.assert_called_once()
    assert rank.progress.ledger.done == 0


def test_a_segment_beyond_a_short_list_only_moves_the_clock():
    rank = Rank()
    rank.progress.tick = TICKS - 1
    rank.progress.ledger = LedgerState(2 * TICKS, 2 * TICKS)
    rank.epoch.plan_segment(math.inf)
    assert not list(batches_of(rank))
    rank.epoch.close_segment()
    assert rank.progress.finished
    assert not rank.sent
