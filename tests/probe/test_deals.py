"""The forecast and the advice for equal steps, for slices and for pieces."""

import json
import shlex
from argparse import Namespace
from dataclasses import asdict, replace

import pytest

from lightning_flodl.cli import launch, probe_command, probe_report
from lightning_flodl.cli.main import parse
from lightning_flodl.core import overrides
from lightning_flodl.core.options import Pacing, Settings
from lightning_flodl.core.probe import slices
from lightning_flodl.core.probe.advice import advise
from lightning_flodl.core.probe.findings import Findings, Overheads, Rank, Work
from lightning_flodl.core.probe.loss import MEAN, OTHER, SUM, TOKEN_MEAN, UNKNOWN, Loss

BATCH = 35
SIGN = "the script takes `global_step % 2`"
SYNC, EQUAL, SAMPLES = (
    Settings("cpu_sync"),
    Settings(pacing=Pacing(deal="equal")),
    Settings(pacing=Pacing(deal="samples")),
)


def rank(number, seconds, fixed=0.0, **more):
    """The share `fixed` of its step does not grow with the batch."""
    timed = tuple((size, seconds * (fixed + (1 - fixed) * size / BATCH)) for size in (10, BATCH, 2 * BATCH))
    more = {"seconds_by_size": timed, "largest_batch": 2 * BATCH} | more
    return Rank(rank=number, host="own", device=f"cuda:{number}", name="", step_seconds=seconds, timed=9, **more)


UNEVEN = (rank(0, 0.1), rank(1, 0.25))
SMALL = (rank(0, 0.1), rank(1, 0.1, micro_batch=9, needs_pieces=True))


def answer(settings=Settings(), ranks=UNEVEN, kind=MEAN, fixed=(), **more):  # noqa: B008
    """The report, its text, and the launch that it advises, with the settings that the script then has."""
    findings = Findings(
        settings=settings,
        ranks=ranks,
        links=(),
        work=Work(epoch_steps=20_000, epochs=2),
        overheads=Overheads(reduce=0.0001, rest=0.0, stop=None, averaged=True),
        model_bytes=1,
        step_samples=BATCH,
        loss=Loss(kind, "what was measured"),
        **more,
    )
    assert Findings.from_dict(json.loads(json.dumps(asdict(findings)))) == findings
    options = parse(["probe", "--devices", "1", "--bind", "127.0.0.1", "-m", "json.tool"])
    hosts = launch.Hosts(Namespace(**vars(options), start="auto"))
    advice = advise(findings, fixed)
    report = probe_report.of(findings, advice, probe_command.of(hosts, findings, advice.advised))
    launched = parse(shlex.split(report["command"])[1:])
    assert overrides.settings(launched.set, settings.mode, pacing=settings.pacing) == advice.advised.settings
    return report, probe_report.as_text(report), launched


@pytest.mark.parametrize("kind", [MEAN, TOKEN_MEAN])
@pytest.mark.parametrize(("settings", "sign"), [(SYNC, ""), (EQUAL, ""), (Settings(), SIGN)])
def test_equal_steps_go_at_the_slowest_pace_and_slices_get_the_speed_back(settings, sign, kind):
    report, text, launched = answer(settings, kind=kind, sign=sign)
    given, advised = report["given"], report["advised"]
    assert (given["deal"], given["throughput"]) == ("equal", pytest.approx(8, rel=0.01))
    assert (advised["slices"], advised["throughput"]) == ([50, 20], pytest.approx(14, rel=0.01))
    assert "pacing.deal=samples" in launched.set and launched.micro_batch is None
    assert (f'because {SIGN}. To get the speed back, set deal="samples"' in text) == bool(sign)


def test_a_loss_that_cannot_be_judged_is_left_to_the_user():
    _, text, _ = answer(Settings(), kind=UNKNOWN, sign=SIGN)
    assert "To get the speed back, deal samples if you know that each loss is a mean" in text


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"kind": SUM}, 'a sum over samples: what was measured. So do not use deal="samples"'),
        ({"kind": OTHER}, "would train on another loss"),
        ({"kind": UNKNOWN}, "could not tell whether the loss is a mean"),
        ({"obstacle": "it cannot cut a stream"}, "cannot give the fast ranks more to do: it cannot cut a stream."),
        ({"fixed": {"pacing.deal"}}, "must keep its pace"),
        ({"ranks": (rank(0, 0.1, fixed=0.9), rank(1, 0.25, fixed=0.9))}, "Leave out rank 1"),
    ],
)
def test_slices_are_not_advised_where_they_may_not_fit_or_do_not_win(more, said):
    report, text, launched = answer(sign=SIGN, **more)
    assert said in text and 'set deal="samples"' not in text
    assert report["advised"]["ranks"] == [0] and "pacing.deal=samples" not in launched.set


@pytest.mark.parametrize(("settings", "ranks"), [(Settings(), UNEVEN), (SYNC, (rank(0, 0.1), rank(1, 0.105)))])
def test_slices_are_only_forecast_where_no_rank_waits(settings, ranks):
    report, text, _ = answer(settings, ranks)
    assert report["advised"] == report["given"] and report["sliced"]["deal"] == "samples" and "loss is" not in text


@pytest.mark.parametrize(
    ("more", "given", "advised"),
    [
        ({}, "samples", "samples"),
        ({"kind": UNKNOWN}, "samples", "samples"),
        ({"kind": SUM}, "samples", "equal"),
        ({"obstacle": "it cannot cut a stream"}, "equal", "equal"),
    ],
)
def test_a_script_keeps_its_own_slices_unless_they_are_known_not_to_fit(more, given, advised):
    settings = Settings("cpu_sync", Pacing(deal="samples", ratios=[4, 3]))
    report, _, _ = answer(settings, (rank(0, 0.1), rank(1, 0.12)), **more)
    assert (report["given"]["deal"], report["advised"]["deal"]) == (given, advised)
    assert report["given"]["slices"] == ([40, 30] if given == "samples" else [])


def test_slices_that_were_not_timed_are_said_to_be_a_guess():
    report, text, _ = answer(SAMPLES, tuple(replace(each, seconds_by_size=()) for each in UNEVEN))
    assert report["given"]["slices"] == [50, 20] and "could not be timed" in text


def test_a_slice_that_the_device_was_not_seen_to_hold_is_stepped_in_pieces():
    _, _, launched = answer(SYNC, (rank(0, 0.1, largest_batch=BATCH), rank(1, 0.25)))
    assert launched.micro_batch == f"{BATCH},none"


@pytest.mark.parametrize(
    ("kind", "devices", "said"),
    [
        (MEAN, "cuda:0,cuda:1", "as micro_batch needs"),
        (SUM, "cuda:0", "micro_batch does not fit the loss"),
        (UNKNOWN, "cuda:0", "Use micro_batch only if you know"),
    ],
)
def test_pieces_are_advised_only_for_a_mean(kind, devices, said):
    _, text, launched = answer(ranks=SMALL, kind=kind)
    assert launched.devices == devices and ("9" in launched.micro_batch) == (kind == MEAN) and said in text


def test_where_no_rank_holds_a_batch_of_a_sum_the_batch_must_shrink():
    _, text, launched = answer(ranks=(replace(SMALL[1], rank=0),), kind=SUM)
    assert launched.micro_batch == "none" and "unless you lower the batch size" in text


def test_time_that_does_not_follow_the_samples_moves_the_cut():
    ranks = (rank(0, 0.1, fixed=0.5), rank(1, 0.2, fixed=0.5))
    report, _, _ = answer(SAMPLES, ranks)
    assert report["given"]["slices"] == [58, 12]
    assert report["given"]["throughput"] == pytest.approx(15, rel=0.01)


def test_only_loading_and_computing_grow_with_the_batch():
    steps = slices.whole_steps({4: 0.03, 8: 0.04, 16: 0.08}, 8, step_seconds=0.1, loading=0.02)
    assert dict(steps) == pytest.approx({4: 0.08, 8: 0.1, 16: 0.16})
    assert [slices.sizes_to_time(BATCH, own, [0.1, 0.25]) for own in (0.1, 0.25)] == [
        [18, 35, 50, 70],
        [10, 20, 30, 35],
    ]
