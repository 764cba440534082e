"""The clock that stands still with its process."""

from lightning_flodl.wire import clock


def test_the_clock_stands_still_while_the_process_does(monkeypatch):
    times = iter([0.0, 0.25, 100.0, 100.0, 100.01])
    monkeypatch.setattr(clock, "time", type("time", (), {"monotonic": times.__next__}))
    awake = clock.AwakeClock()
    assert (awake.now(), awake.now()) == (0.25, 0.25 + clock.MAX_GAP)
    assert (awake.tick_is_due(), awake.tick_is_due()) == (True, False)
