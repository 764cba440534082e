"""The timing of a window, on a clock that the test turns."""

import gc
import multiprocessing
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from lightning_flodl.core.pacing.speed import Timing
from lightning_flodl.rank import timer as timers


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timers, "time", clock)
    return clock


def step(timer, clock, seconds):
    timer.step_begins()
    clock.now += seconds
    timer.step_ended()


def test_time_between_steps_counts_unless_the_timer_is_suspended(clock):
    timer = timers.WindowTimer(torch.device("cpu"))
    clock.now += 50
    step(timer, clock, 4)
    clock.now += 1
    step(timer, clock, 2)
    assert timer.elapsed() == 7
    for _ in range(2):
        timer.suspend()
        clock.now += 50
    step(timer, clock, 2)
    assert timer.elapsed() == 9
    timer.suspend()
    timer.fetch, timer.copy, timer.blocked = 3, 0.5, 100
    assert timer.read() == Timing(9, 4, 3, 0.5, 100)


def test_a_snapshot_inside_the_first_step_ends_that_step(clock):
    timer = timers.WindowTimer(torch.device("cpu"))
    timer.step_begins()
    clock.now += 2
    timer.suspend()
    clock.now += 50
    timer.step_ended()
    timer.fetch = 5
    assert timer.read() == Timing(2, 2, 2, 0, 0)


def test_a_window_with_no_step_took_no_time(clock):
    timer = timers.WindowTimer(torch.device("cpu"))
    clock.now += 50
    timer.step_ended()
    timer.suspend()
    assert (timer.elapsed(), timer.read()) == (0, Timing(0, 0, 0, 0, 0))


def test_a_gpu_is_timed_by_its_own_events_and_only_three_of_them(clock, monkeypatch):
    recorded = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.milliseconds = 3000 * clock.now  # The device lags behind the host.
            recorded.append(self)

        def elapsed_time(self, end):
            return end.milliseconds - self.milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(timers, "_spare_events", defaultdict(list))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    timer = timers.WindowTimer(torch.device("cuda", 0))
    for _ in range(10):
        step(timer, clock, 1)
    timer.suspend()
    assert (timer.elapsed(), timer.read(), len(recorded)) == (10, Timing(30, 3, 0, 0, 0), 3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_forked_worker_may_collect_a_timer_as_garbage():
    gc.disable()
    try:
        cycle = [timers.WindowTimer(torch.device("cuda", 0))]
        cycle[0].step_begins()
        cycle.append(cycle)
        del cycle
        worker = multiprocessing.get_context("fork").Process(target=gc.collect)
        worker.start()
    finally:
        gc.enable()
    worker.join(60)
    assert worker.exitcode == 0
