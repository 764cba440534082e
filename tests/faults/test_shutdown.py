"""Faults that end the run, and what they leave to resume from."""

import json
import os
import signal

import psutil
import pytest

from tests.faults.runs import Run
from tests.faults.test_going_on import kill


@pytest.mark.parametrize(
    ("reason", "spec", "text"),
    [
        ("exception", {"faults": [kill("step", 1, 50, "bug")]}, "ZeroDivisionError: on purpose"),
        (
            "min_ranks",
            {"faults": [kill("step", 1, 50)], "strategy": {"resilience": {"min_ranks": 2}}, "mode": "nccl_cadence"},
            "min_ranks=2",
        ),
        (
            "max_failures",
            {"faults": [kill("step", 1, 50)], "strategy": {"resilience": {"max_failures": 0}}, "mode": "cpu_async"},
            "max_failures=0",
        ),
        (
            "stall",
            {"faults": [kill("step", 1, 50, "hang")], "strategy": {"resilience": {"stall_timeout": 3}}},
            "for rank 1 on",
        ),
        (
            "stall",
            {"faults": [kill("step", 0, 50, "hang")], "strategy": {"resilience": {"stall_timeout": 3}}},
            "made no progress",
        ),
        ("sigint", {"faults": [kill("step", 0, 50, "SIGINT")], "mode": "cpu_sync"}, "stopped by SIGINT"),
        ("script", {"faults": [kill("step", 0, 50)]}, ""),
        ("collective", {"faults": [kill("collective", 1)], "gather": True}, "all_gather at"),
    ],
)
def test_plain_python_saves(processes, reason, spec, text):
    run = Run(processes, **spec)
    run.plain(2).fails(text)
    processes.none_left()
    run.assert_fired()
    run.assert_saved(reason)


def test_a_batch_that_kills_a_second_rank(processes):
    run = Run(processes, deadly=500)
    run.launch(3).fails("killed a second rank")
    assert len(run.notes("fault")) == 2
    run.assert_saved("deadly_batch")


def test_sigterm_to_the_launcher_and_a_resume_on_more_ranks(processes):
    run = Run(processes, hold=True, mode="cpu_async")
    launcher = run.launch(2)
    run.trains(launcher, step=5)
    launcher.process.send_signal(signal.SIGTERM)
    assert launcher.wait() == 143 and "stopped by SIGTERM" in launcher.output
    assert "Traceback" not in launcher.output and "failed" not in launcher.output
    run.assert_saved("sigterm")
    run.resume(devices=3, nominal=2)


def test_stop_and_a_resume_without_a_shared_file(processes):
    run = Run(processes, hold=True, backbone=0.5)
    launcher = run.launch(0, "--min-ranks", 2)
    worker = run.join("worker", 2)
    run.trains(launcher, step=5)
    processes.cli("stop", run.address).succeeds()
    for started in (launcher, worker):
        assert started.wait() == 3 and "asked the run to end" in started.output
        assert "Traceback" not in started.output and "failed" not in started.output
    run.assert_saved("stop")
    run.spec |= {"resume": "run/shutdown.ckpt", "hold": False}  # Relative, so that only the launcher's host has it.
    launcher = run.launch(1, "--min-ranks", 2)
    run.join("worker", 1).succeeds()
    launcher.succeeds()
    run.assert_finished(ranks=2, nominal=2)


@pytest.mark.parametrize(("role", "reason"), [("flodl-coordinator", "coordinator"), ("flodl-agent", "agent")])
def test_a_killed_sidecar_and_a_resume_on_fewer_ranks(processes, role, reason):
    run = Run(processes, hold=True)
    script = run.plain(2)
    run.trains(script, step=5)
    assert not [each for process in processes.alive() for each in process.net_connections("tcp")], "a TCP port is open"
    script.sidecar(role).kill()
    script.fails("RunAborted", "is lost")
    run.assert_saved(reason)
    run.resume(devices=1, nominal=2)


def test_a_frozen_coordinator(processes):
    run = Run(processes, hold=True, strategy={"resilience": {"heartbeat_timeout": 3}})
    script = run.plain(2)
    run.trains(script)
    script.sidecar("flodl-coordinator").suspend()
    script.fails("it sent no heartbeat for 3 s")
    run.assert_saved("coordinator")


@pytest.mark.parametrize("where", ["on the launcher's host", "on another host"])
def test_losing_every_rank_leaves_a_recovery_file(processes, where):
    run = Run(processes, hold=True, strategy={"averaging": {"outer": "nesterov"}}, backbone=0.5)
    local = where == "on the launcher's host"
    launcher = run.launch(2 if local else 0, "--min-ranks", 2)
    agent = None if local else psutil.Process(run.join("worker", 2).process.pid)
    run.trains(launcher, step=5)
    (agent or launcher.sidecar("flodl-agent")).kill()
    assert launcher.wait() == 75 and "the last average is in" in launcher.output
    metadata = json.loads((run.folder / "run" / "shutdown.ckpt.meta.json").read_text())
    assert (metadata["kind"], metadata["reason"]) == ("recovery", "all_lost") and metadata["step"] > 0
    assert (run.folder / "run" / "shutdown.ckpt").stat().st_size < 2**20, "it holds the frozen backbone"
    if local:
        other = Run(processes, backbone=0.25, resume="run/shutdown.ckpt", strategy={"run_dir": "other"})
        other.plain(1).fails("leaves out the frozen tensors, and 1 of them, such as backbone")
    run.resume(devices=2, nominal=2)
    assert run.notes("teacher")[-1]["teacher"] > 1


def test_a_group_that_will_not_form(processes):
    run = Run(processes, mode="nccl_cadence")
    processes.env["GLOO_SOCKET_IFNAME"] = "no-such-device"
    run.plain(2).fails("The process group failed 3 times", 'use mode="cpu_cadence"')


def test_torchrun_saves_when_a_worker_dies(processes):
    run = Run(processes, faults=[kill("step", 1, 50)], strategy={"run_dir": "run"}, sleep=0.02)
    del processes.env["FLODL_SECRET"]
    processes.python(
        "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", 2, *run.script
    ).fails()
    run.assert_fired()
    run.assert_saved("sigterm")


@pytest.mark.parametrize(
    "name", ["SIGHUP", pytest.param("SIGUSR1", marks=pytest.mark.long), pytest.param("SIGTERM", marks=pytest.mark.long)]
)
def test_slurm_requeues_and_resumes(processes, name):
    """SLURM is emulated: its variables, its signal, and an `scontrol` that notes its arguments."""
    run = Run(processes, hold=True, strategy={"run_dir": "run"}, trainer={"devices": 2}, requeue_signal=name)
    scontrol = run.folder / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" > {run.folder}/requeued\n')
    scontrol.chmod(0o755)
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0", "SLURM_JOB_ID": str(os.getpid())}
    job |= {"SLURM_JOB_NAME": "train", "PATH": f"{run.folder}:{os.environ['PATH']}"}

    def srun():
        return [processes.python(*run.script, env=job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]

    tasks = srun()
    run.trains(tasks[0], step=5)
    for task in tasks:
        task.process.send_signal(signal.Signals[name])
    for task in tasks:
        task.fails("SLURM asked the run to requeue")
    run.assert_saved("requeue")
    assert (run.folder / "requeued").read_text().split() == ["requeue", job["SLURM_JOB_ID"]]
    processes.none_left()
    run.let_go()
    assert all("hpc_ckpt_1.ckpt" in output for output in [task.succeeds() for task in srun()][:1])
    run.assert_finished(ranks=2, nominal=2)
