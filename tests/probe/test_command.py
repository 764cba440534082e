"""`probe` on real cohorts. How near its forecast comes is for benchmarks/probe.py to show."""

import shlex
import signal
from contextlib import closing

import pytest

from lightning_flodl.cli.main import parse
from rig.proxy import Proxy

from .runs import Probe


def test_a_small_device_behind_a_slow_link_is_measured_and_left_out(processes):
    """The model would take two minutes to cross."""
    probe = Probe(processes, values=6_000_000, fits=[8, 2], validates=True, loader={"num_workers": 1})
    probe.start("--json", "--devices", 1, "--min-ranks", 2)
    with closing(Proxy(probe.port(), rate=200_000, delay=0.01)) as proxy:
        far = probe.join(proxy.port, "--devices", 1)
        report = probe.report()
        assert "has been measured" in far.succeeds()
    assert {note for note in probe.notes if "1 oom" in note} == {"1 oom 8", "1 oom 4"}
    assert [rank["micro_batch"] for rank in report["ranks"]] == [None, 2]
    assert all(rank["timed"] and rank["step_seconds"] >= 0.05 and rank["peak_bytes"] for rank in report["ranks"])
    assert max(proxy.carried) < report["model_bytes"] / 5 and report["model_bytes"] == 24_000_000
    assert [link["host"] for link in report["links"]] == ["far"] and report["links"][0]["round_trip"] >= 0.02
    assert [(each["hosts"], "link" in each["reason"]) for each in report["leave_out"]] == [(["far"], True)]
    assert probe.notes.count("0 validation") == 2 and "0 validated ['val']" in probe.notes
    advised = parse(shlex.split(report["command"])[1:])
    assert (advised.command, advised.devices, advised.script) == ("launch", "cpu", list(map(str, probe.script)))
    assert "the script prints this" in probe.started.output


def test_a_script_with_a_sign_is_forecast_in_equal_steps_and_timed_in_slices(processes):
    probe = Probe(processes, takes_turns=True, seconds=[0.1, 0.2], fits=[9, 99])
    probe.start("--json", "--devices", 2)
    report = probe.report()
    assert "`global_step % 2`" in report["sign"] and (report["loss"]["kind"], report["obstacle"]) == ("mean", "")
    assert (report["given"]["deal"], report["given"]["shares"]) == ("equal", [0.5, 0.5])
    assert sum(report["sliced"]["slices"]) == 16
    assert (
        all(len(rank["seconds_by_size"]) > 1 for rank in report["ranks"]) and report["ranks"][0]["largest_batch"] <= 9
    )


def test_a_crash_saves_nothing_and_runs_no_more_of_the_script(processes):
    probe = Probe(processes, crashes=[9])
    probe.start("--devices", 1).fails("ZeroDivisionError: on purpose", "the probe failed")
    probe.assert_traceless()
    assert "as ckpt_path" not in probe.started.output


def test_ctrl_c(processes):
    probe = Probe(processes, seconds=[1, 1])
    started = probe.start("--devices", 2)
    started.until(lambda: probe.notes.count("1 step") > 1, "steps")
    started.process.send_signal(signal.SIGINT)
    started.fails("stopped by SIGINT")
    probe.assert_traceless()


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"fits": [0, 8]}, "Leave out rank 0 on {}: not even one sample"),
        ({"fits": [8, 4], "manual": True}, "Leave out rank 1 on {}: a batch does not fit its memory, and micro_batch"),
        ({"seconds": [0.05, 1], "tunes": True}, "Leave out rank 1 on {}: "),
        ({"seconds": [0.05, 0.5], "gathers": True, "strategy": {"mode": "nccl_sync"}}, "keep its pace{}all_"),
        ({"seconds": [0.05, 0.5], "data": "stream"}, "since the data are not dealt"),
        ({"old_card": [True, False]}, "Leave out rank 0 on {}: The mock card cannot be driven."),
        ({"terminated": [10**6, 5]}, "Leave out rank 1 on {}: it was lost"),
        ({"terminated": [10**6, 15], "takes_turns": True}, "Leave out rank 1 on {}: it was lost"),
    ],
    ids=["nothing fits", "no pieces", "slow", "sync", "own streams", "an old card", "SIGTERM", "after a sign"],
)
def test_it_says_why_a_rank_is_left_out(processes, spec, reason):
    probe = Probe(processes, **spec)
    probe.start("--devices", 2)
    answer = probe.answer()
    assert all(part in answer for part in reason.split("{}")) and "launch --devices cpu " in answer, answer


@pytest.mark.long
@pytest.mark.parametrize(
    "spec",
    [
        {"data": "shards", "loader": {"num_workers": 1}},
        {"data": "stream", "loader": {"num_workers": 1, "persistent_workers": True}},
        {"strategy": {"mode": "cpu_async", "micro_batch": [None, 6]}, "trainer": {"accumulate_grad_batches": 2}},
        {"one_cycle": True, "samples": 64, "trainer": {"max_epochs": 4, "min_epochs": 4}},
    ],
    ids=["shards", "own streams", "given pieces", "a fit that ends first"],
)
def test_it_finds_the_pieces_that_fit(processes, spec):
    probe = Probe(processes, fits=[8, 2], **spec)
    probe.start("--json", "--devices", 2)
    report = probe.report()
    assert [rank["micro_batch"] for rank in report["ranks"]] == [None, 2] and "1 oom 4" in probe.notes
    assert "--devices cpu,cpu --micro-batch none,2" in report["command"]


@pytest.mark.long
def test_a_stream_that_runs_dry_ends_the_probe(processes):
    probe = Probe(processes, data="once", batches=[12], trainer={"max_epochs": -1})
    probe.start("--json", "--devices", 1)
    assert probe.report()["ranks"][0]["timed"] and probe.notes.count("0 step") == 12


@pytest.mark.long
def test_streams_of_no_stated_length_are_counted(processes):
    probe = Probe(processes, data="unsized", batches=[12, 4])
    probe.start("--json", "--devices", 2)
    report = probe.report()
    assert report["needs_all_ranks"] and report["advised"]["ranks"] == [0, 1]
    assert report["given"]["shares"] == pytest.approx([0.75, 0.25], abs=0.07)


HYDRA = """
import hydra

@hydra.main(version_base="1.3")
def main(config):
    print("writes to", hydra.core.hydra_config.HydraConfig.get().runtime.output_dir)

main()
"""


def test_an_earlier_run_keeps_its_hydra_folder(processes):
    (config := processes.folder / "earlier" / ".hydra" / "config.yaml").parent.mkdir(parents=True)
    config.write_text("lr: 0.5")
    (processes.folder / "train.py").write_text(HYDRA)
    words = ("--bind", "127.0.0.1", "--port", 0, "--devices", 1, "train.py", "+lr=0.1", "hydra.run.dir=earlier")
    assert "flodl-probe-" in processes.cli("probe", *words).fails("writes to", "must train with", "the probe failed")
    assert config.read_text() == "lr: 0.5" and len(list(config.parents[1].rglob("*"))) == 2
