"""Kills, joins, signals and resumes, with a loop of one's own in real processes."""

import json
import signal

import pytest
import torch

from rig.processes import free_port
from tests.loop.runs import LoopRun

long = pytest.mark.long


def fault(do, at, rank, step=0):
    return {"at": at, "rank": rank, "step": step, "do": do}


@pytest.mark.parametrize(
    "spec",
    [
        {"mode": "cpu_cadence"},
        {"mode": "nccl_sync", "strategy": {"pacing": {"deal": "samples"}}},
        pytest.param({"mode": "cpu_async", "shards": True}, marks=long),
        pytest.param({"mode": "nccl_cadence", "strategy": {"pacing": {"deal": "equal"}}}, marks=long),
        pytest.param({"mode": "cpu_sync"}, marks=long),
        pytest.param({"fabric": True}, marks=long),
    ],
    ids=str,
)
def test_the_last_rank_finishes_after_a_kill_and_a_lack_of_memory(processes, spec):
    run = LoopRun(processes, faults=[fault("SIGKILL", "step", 0, 12), fault("oom", "step", 2, 55)], **spec)
    run.launch(3).succeeds()
    run.assert_fired()
    run.assert_finished(ranks=1, nominal=3)


def test_a_save_that_rank_0_dies_over_is_made_by_the_next_rank(processes):
    run = LoopRun(processes, samples=320, fuse=True, faults=[fault("SIGKILL", "checkpoint", 0, 40)])
    run.launch(2).succeeds()
    run.assert_fired()
    run.assert_finished(ranks=1, nominal=2)
    assert torch.load(run.folder / "last.pt", weights_only=False)["step"] == 40


@pytest.mark.parametrize(
    "spec",
    [{"by_epoch": True}, pytest.param({"shards": True}, marks=long), pytest.param({"fabric": True}, marks=long)],
    ids=str,
)
def test_a_host_joins_and_finishes_alone(processes, spec):
    run = LoopRun(processes, samples=240, epochs=4, hold=True, **spec)
    launcher = run.launch(1)
    run.let_go()
    run.trains(launcher, step=70)
    (run.folder / "go").unlink()
    joiner = run.join("other", 1)
    (first, *_) = run.trains(joiner, ranks=2)
    next(rank for rank in launcher.sidecar("flodl-agent").children()).send_signal(signal.SIGTERM)
    launcher.says("handed in its work and left")
    run.let_go()
    joiner.succeeds()
    launcher.succeeds()
    (end,) = run.assert_finished(ranks=1, nominal=1)
    assert first["step"] > 60 and 0 < end["steps"] < 180


@pytest.mark.parametrize("spec", [{}, {"flat": True}, pytest.param({"fabric": True}, marks=long)], ids=str)
def test_sigterm_in_a_span_saves_and_a_resume_on_fewer_ranks_finishes(processes, spec):
    run = LoopRun(processes, samples=480, epochs=2, by_epoch=True, faults=[fault("SIGTERM", "step", 0, 70)], **spec)
    started = run.plain(2)
    assert started.wait() == 143 and "launch --resume" in started.output, started.output
    run.assert_fired()
    run.assert_saved("sigterm")
    run.resume(1, nominal=2)


@pytest.mark.parametrize("fabric", [False, True])
def test_a_bug_after_a_span_saves_the_state_from_before_that_code(processes, fabric):
    run = LoopRun(processes, samples=480, fabric=fabric, faults=[fault("bug", "validation", 0, 40)])
    run.launch(1).fails("ZeroDivisionError")
    run.assert_fired()
    run.assert_saved("exception")
    assert torch.load(run.folder / "run/shutdown.ckpt")["dicts"] == [{"begun": 1, "ended": []}]
    run.resume(1, nominal=1)


@pytest.mark.parametrize("at", ["step", pytest.param("after save", marks=long)])
def test_a_resume_after_all_ranks_are_killed(processes, at):
    """In a span, the coordinator's recovery file is the newest state. After the script's own save, that file is."""
    run = LoopRun(processes, samples=480, faults=[fault("SIGKILL", at, 0, 70)])
    assert run.launch(1).wait() == 75
    run.assert_fired()
    run.resume(1, nominal=1)


def test_under_torchrun(processes):
    run = LoopRun(processes, samples=320)
    port = f"--master-port={free_port()}"
    processes.python("-m", "torch.distributed.run", "--nproc-per-node=2", port, *run.script).succeeds()
    run.assert_finished(ranks=2, nominal=2)


def test_under_slurm_on_two_nodes(processes):
    run = LoopRun(processes, samples=320, strategy={"averaging": {"wire_dtype": "bfloat16"}})
    job = {"SLURM_NTASKS": "2", "SLURM_LOCALID": "0", "SLURM_NODELIST": "127.0.0.[1-2]", "SLURM_JOB_ID": "7"}
    job |= {"SLURM_TASKS_PER_NODE": "1(x2)", "FLODL_PORT": str(free_port())}
    tasks = [processes.python(*run.script, env=job | {"SLURM_PROCID": each, "SLURM_NODEID": each}) for each in "01"]
    for task in tasks:
        task.succeeds()
    run.assert_finished(ranks=2, nominal=2)
    assert "on 2 hosts" in tasks[0].output


def test_a_probe_times_the_loop_and_writes_nothing(processes):
    run = LoopRun(processes, samples=800)
    output = processes.cli(
        "probe", "--bind", "127.0.0.1", "--port", 0, "--devices", 2, "--json", *run.script
    ).succeeds()
    findings = json.loads(output[output.index("\n{") :])
    assert not run.notes("validated") and not run.notes("end") and not (run.folder / "last.pt").exists()
    assert len(findings["ranks"]) == 2


ALONE = """
import sys, torch
parameter = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([parameter], 0.1)
for step in range(1, 200):
    optimizer.step()
    print("step", step)
"""


def test_under_launch_a_loop_with_no_cohort_is_stopped(processes):
    (processes.folder / "alone.py").write_text(ALONE)
    launcher = processes.cli("launch", "--bind", "127.0.0.1", "--port", 0, "--devices", 1, "alone.py")
    output = launcher.fails("Trainer or Fabric", "Cohort", "step 99")
    assert "step 100" not in output
