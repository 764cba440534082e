"""The figures and the advice where every rank takes every step."""

import json
from contextlib import closing

import pytest

from lightning_flodl.core.options import Pacing, Settings
from lightning_flodl.views import page, record, text
from lightning_flodl.views.advice import advise
from lightning_flodl.views.figures import figures
from lightning_flodl.views.history import History
from tests.views.recording import Teller

EQUAL, SAMPLES = Pacing(deal="equal"), Pacing(deal="samples")
SIGN = "the script takes `global_step % 2`"


def told(folder, settings, costs=(0.01, 0.025), **facts):
    teller = Teller(folder, costs).open(settings)
    with closing(teller.records):
        for _ in range(20):
            teller.window(steps=(40, 40), **facts)
    return teller.call


def read_again(folder, change):
    history = History()
    for row in record.in_order(folder):
        history.add(json.loads(json.dumps(change(row))))
    return history


def test_slices_are_counted_by_their_samples(tmp_path):
    call = told(tmp_path, Settings(pacing=SAMPLES), costs=(0.015, 0.015), batch_sizes=(1.5, 0.5))
    shown = figures(call)
    ranks = [[rank[key] for key in ("steps", "batch_size", "share", "steps_per_second")] for rank in shown["ranks"]]
    assert ranks == [pytest.approx([800, 1.5, 0.75, 100]), pytest.approx([800, 0.5, 0.25, 100 / 3])]
    assert (shown["steps_per_second"], shown["speedup"]) == pytest.approx((400 / 3, 4 / 3))
    assert advise(call).startswith("Compute limits the run, with 100%")
    assert "1.50x" in text.summary(shown, "") and "deal samples" in page.render("run", read_again(tmp_path, dict))


def test_a_record_without_batch_sizes_or_a_sign_counts_steps(tmp_path):
    told(tmp_path, Settings())
    old = read_again(tmp_path, lambda row: {key: row[key] for key in row.keys() - {"batch_sizes", "sign"}})
    shown = figures(old.calls[-1])
    assert [(rank["share"], rank["batch_size"]) for rank in shown["ranks"]] == [(0.5, None)] * 2
    assert "batch" not in text.table(shown)[0]


@pytest.mark.parametrize(
    ("settings", "facts", "named"),
    [
        (Settings(pacing=EQUAL), {}, {"samples", "batches"}),
        (Settings(pacing=EQUAL), {"ends": "epoch"}, {"samples", "batches"}),
        (Settings(pacing=EQUAL), {"data": "shards"}, {"batches"}),
        (Settings("cpu_sync"), {"lockstep": True}, {"samples", "cpu_cadence"}),
        (Settings("cpu_sync"), {"lockstep": True, "collectives": True}, {"samples"}),
        (Settings("cpu_sync", EQUAL), {"lockstep": True, "data": "streams"}, {"cpu_cadence", "auto"}),
        (Settings(pacing=SAMPLES), {"batch_sizes": (1.0, 1.0)}, set()),
        (Settings(), {}, set()),
    ],
)
def test_ranks_that_wait_are_told_of_another_deal_where_it_would_help(tmp_path, settings, facts, named):
    said = advise(told(tmp_path, settings, **facts))
    assert said.startswith("Waiting for rank 1")
    assert set(said.split('"')[1::2]) == named


def test_a_wait_inside_a_step_is_no_part_of_the_ranks_speed(tmp_path):
    told(tmp_path, Settings("cpu_sync"), costs=(0.025, 0.025), lockstep=True, collectives=True)
    call = read_again(tmp_path, lambda row: row | {"collective_seconds": [0.61, 0.01]}).calls[-1]
    shown = figures(call)
    assert [rank["steps_per_second"] for rank in shown["ranks"]] == pytest.approx([100, 40])
    assert shown["speedup"] == pytest.approx(0.8) and advise(call).startswith("Waiting for rank 1")


def test_the_advice_quotes_the_sign(tmp_path):
    told(tmp_path, Settings())
    said = advise(read_again(tmp_path, lambda row: row | {"sign": SIGN}).calls[-1])
    assert SIGN in said and 'deal="samples"' in said
