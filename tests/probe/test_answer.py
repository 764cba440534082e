"""The text and the command lines that follow from a probe's findings."""

import json
import re
import shlex
from argparse import Namespace
from dataclasses import replace

import pytest

from lightning_flodl.cli import cluster, launch, probe_command, probe_report
from lightning_flodl.cli.main import parse
from lightning_flodl.core import overrides
from lightning_flodl.core.options import Pacing, Resilience, Settings
from lightning_flodl.core.probe.advice import advise
from lightning_flodl.core.probe.findings import Findings, Link, Overheads, Rank, Work

SCRIPT = ["-m", "json.tool", "--name", "it's"]
LISTED = "version: 1\nhosts:\n  - address: old\n  - address: rented\n"


def rank(number, host, device, seconds, **more):
    return Rank(rank=number, host=host, device=device, name="a card", step_seconds=seconds, timed=9, **more)


def answer(ranks, mbits, *words, settings=Settings(), work=Work()):  # noqa: B008
    findings = Findings(
        settings=settings,
        ranks=tuple(ranks),
        links=tuple(Link(host, mbit * 1e6 / 8, mbit * 1e6 / 8, 0.001) for host, mbit in mbits.items()),
        work=work,
        overheads=Overheads(reduce=0.01, rest=0.001, stop=None, averaged=False),
        model_bytes=2**24,
    )
    options = parse(["probe", "--devices", "1", "--bind", "127.0.0.1", *map(str, words), *SCRIPT])
    hosts, advice = launch.Hosts(Namespace(**vars(options), start="auto")), advise(findings)
    report = probe_report.of(findings, advice, probe_command.of(hosts, findings, advice.advised, 4321))
    report = json.loads(json.dumps(report, allow_nan=False))
    return report, parse(shlex.split(report["command"])[1:]), probe_report.as_text(report)


@pytest.fixture
def listed(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(LISTED)
    return path


def test_each_host_is_told_its_devices_and_pieces(listed):
    ranks = [
        *(rank(0, "own", "cuda:0", 0.1), rank(1, "own", "cpu", 3.0)),
        *(rank(2, "old", "cuda:0", 0.0, failure="it was lost"), rank(3, "old", "cuda:1", 0.2, micro_batch=4)),
        *(rank(4, "rented", "cuda:0", 0.1), rank(5, "laptop", "cuda:0", 0.2)),
    ]
    mbits = {"old": 1e4, "rented": 0.01, "laptop": 1e4}
    report, launched, text = answer(ranks, mbits, "--cluster", listed, "--port", 99, "--set", "averaging.gamma=0.5")
    assert report["advised"]["ranks"] == [0, 3, 5]
    assert (launched.devices, launched.micro_batch, launched.min_ranks, launched.port) == ("cuda:0", "none", 3, 99)
    assert (launched.script, launched.cluster) == (SCRIPT, listed) and "averaging.gamma=0.5" in launched.set
    joined = parse(shlex.split(report["joins"].pop("laptop"))[1:])
    assert (joined.address, joined.devices, joined.script, report["joins"]) == ("127.0.0.1:99", "cuda:0", SCRIPT, {})
    assert (launched.bind, joined.name) == ("127.0.0.1", "laptop")
    assert report["cluster_changes"]["rented"] == "remove it"
    listed.write_text(f"version: 1\nhosts:\n  - {{address: old, {report['cluster_changes']['old']}}}\n")
    (old,) = cluster.read(listed).hosts
    assert ("cuda:1" in old.devices, "4" in old.micro_batch) == (True, True)
    for line in ("rank 2 on old: it was lost", "rank 4 on rented: its link is too slow", "rank 1 on own: it adds only"):
        assert f"Leave out {line}" in text


def test_a_far_host_that_is_best_alone_is_launched_there(listed):
    ranks = [rank(0, "own", "cpu", 2.0), rank(1, "rented", "cuda:0", 0.1), rank(2, "rented", "cuda:1", 0.1)]
    report, launched, text = answer(ranks, {"rented": 100}, "--cluster", listed)
    assert (launched.devices, launched.cluster, report["command_host"]) == ("cuda:0,cuda:1", None, "rented")
    assert "To train, run on rented:" in text


@pytest.mark.parametrize("port", [0, 99])
@pytest.mark.parametrize("seconds", [(0.1, 2.0), (2.0, 0.1), (0.1, 0.1)], ids=["here alone", "there alone", "both"])
def test_every_form_of_the_command_listens_as_the_probe_did(seconds, port):
    ranks = [rank(0, "own", "cpu", seconds[0]), rank(1, "-far", "cpu", seconds[1])]
    report, launched, _ = answer(ranks, {"-far": 1e4}, "--port", port)
    joined = [parse(shlex.split(line)[1:]) for line in report["joins"].values()]
    port = port or 4321 * len(joined)
    assert (launched.bind, launched.port) == ("127.0.0.1", port)
    assert [(each.address, each.name) for each in joined] == [(f"127.0.0.1:{port}", "-far")] * (len(set(seconds)) == 1)


def test_a_rank_whose_stream_no_other_would_read_stays():
    ranks = [rank(0, "own", "cpu", 0.1), rank(1, "own", "cpu", 0.4)]
    _, launched, text = answer(ranks, {}, work=Work(even=True, needs_all_ranks=True))
    assert launched.devices == "cpu,cpu"
    assert (
        re.search(r"have 0\.(49|50) times the fastest one's speed. None can be left out", text) and "pays" not in text
    )


def test_options_that_count_ranks_follow_those_that_stay():
    pacing, resilience = Pacing(ratios=[10, 0.1, 5]), Resilience(min_ranks=3)
    ranks = [rank(0, "own", "cuda:0", 0.1), rank(1, "own", "cpu", 10.0), rank(2, "own", "cuda:1", 0.2)]
    _, launched, _ = answer(ranks, {}, settings=Settings(pacing=pacing, resilience=resilience))
    settings = overrides.settings(launched.set, "cpu_cadence", pacing=pacing, resilience=resilience)
    assert settings == Settings(pacing=Pacing(ratios=[10, 5]), resilience=replace(resilience, min_ranks=2))
    assert launched.devices == "cuda:0,cuda:1"
