"""The forecast and the advice where data cannot be dealt freely."""

import heapq
import math
import random
from dataclasses import replace

import pytest

from lightning_flodl.core.options import Pacing, Settings
from lightning_flodl.core.probe.advice import advise
from lightning_flodl.core.probe.costs import Costs
from lightning_flodl.core.probe.dealing import SeenStream, with_streams
from lightning_flodl.core.probe.findings import Findings, Overheads, Rank, Work
from lightning_flodl.core.probe.forecast import forecast

FREE = Costs(0.0, 0.0, 0.0)
UNENDED = [SeenStream(90, ended=False), SeenStream(30, ended=False)]


def stepped_one_by_one(work, step_seconds):
    """Each rank's steps and the fit's seconds, if every rank reads its own stream as fast as it can."""
    counts = [0] * len(step_seconds)
    now = 0.0
    for _ in range(work.epochs):
        ends = [
            [now + step * (n + 1) for n in range(size)] for size, step in zip(work.streams, step_seconds, strict=True)
        ]
        steps = heapq.merge(*([(end, rank) for end in own] for rank, own in enumerate(ends)))
        for taken, (end, rank) in enumerate(steps):
            if taken >= work.epoch_steps or sum(counts) >= work.ticks * len(counts):
                break
            counts[rank] += 1
            now = end
    return counts, now


@pytest.mark.parametrize("seed", range(25))
def test_the_forecast_for_own_streams_matches_a_count_of_their_steps(seed):
    choose = random.Random(seed)
    step_seconds = [choose.uniform(0.05, 0.3) for _ in range(choose.randint(2, 4))]
    work = Work(
        streams=tuple(choose.randint(300, 1500) for _ in step_seconds),
        epochs=choose.randint(1, 4),
        epoch_steps=choose.choice([math.inf, choose.randint(600, 3000)]),
        ticks=choose.choice([math.inf, choose.randint(300, 3000)]),
    )
    counts, seconds = stepped_one_by_one(work, step_seconds)
    work = replace(work, epoch_steps=min(work.epoch_steps, sum(work.streams)))
    pacing = choose.choice([Pacing(), Pacing(ratios=[1 / each for each in step_seconds])])
    expected = forecast(Settings(pacing=pacing), work, step_seconds, FREE)
    assert expected.throughput == pytest.approx(sum(counts) / seconds, rel=0.05)
    assert expected.shares == pytest.approx([count / sum(counts) for count in counts], abs=0.03)


def test_in_a_sync_mode_the_longest_stream_goes_on_alone():
    work = Work(streams=(300, 100), epoch_steps=400, epochs=2)
    assert forecast(Settings("cpu_sync"), work, [0.1, 0.1], FREE).seconds == pytest.approx(60)


@pytest.mark.parametrize(
    ("work", "seen", "added"),
    [
        (Work(epochs=4), [SeenStream(30, True), SeenStream(20, True)], {"streams": (30, 20)}),
        (Work(ticks=999), [SeenStream(90, True), SeenStream(30, False)], {"streams": (90, 90)}),
        (Work(epochs=4), UNENDED, {"even": True}),
        (Work(epochs=4, ticks=999), UNENDED, {"even": True}),
        (Work(ticks=999), UNENDED, {"streams_may_end": True}),
        (Work(seconds=999), UNENDED, {"streams_may_end": True}),
        (Work(epochs=4, epoch_steps=999), UNENDED, {"streams_may_end": True}),
    ],
)
def test_what_is_assumed_of_a_stream_whose_end_was_not_seen(work, seen, added):
    assert with_streams(work, seen) == replace(work, **added)


@pytest.mark.parametrize(
    ("data", "kept", "given"),
    [
        ({"streams": (900, 900)}, [1], 2 / 3),
        ({"streams": (900, 900), "needs_all_ranks": True}, [0, 1], 2 / 3),
        ({"even": True, "needs_all_ranks": True}, [0, 1], 2 / 3),
        ({"streams": (300, 900)}, [0, 1], 4 / 3),
        ({"streams_may_end": True}, [0, 1], 4 / 3),
        ({"sources": 1}, [1], 1),
        ({"sources": 50}, [0, 1], 4 / 3),
    ],
)
def test_advice_follows_the_data(data, kept, given):
    ranks = [Rank(rank=n, host="own", device="cpu", name="", step_seconds=each) for n, each in enumerate([0.3, 0.1])]
    overheads = Overheads(reduce=0.001, rest=0.0, stop=None, averaged=True)
    work = Work(epochs=4, **data)
    advice = advise(
        Findings(settings=Settings(), ranks=tuple(ranks), links=(), work=work, overheads=overheads, model_bytes=1)
    )
    assert [rank.rank for rank in advice.advised.ranks] == kept
    assert advice.given.forecast.throughput / advice.alone == pytest.approx(given, rel=0.03)
