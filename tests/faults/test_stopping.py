"""What people and schedulers do to a run: signals, pauses, terminals that block, and scripts that fail late."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rig.processes import CLI, wait_until
from tests.faults.runs import Run
from tests.faults.schedules import Schedule, carry_out
from tests.faults.test_going_on import kill

IMPATIENT = {"resilience": {"heartbeat_timeout": 2, "stall_timeout": 3}}


@pytest.mark.parametrize("seed", [0, 3, pytest.param(4, marks=pytest.mark.long)])
def test_a_signal_at_any_moment_leaves_a_checkpoint_that_resumes(processes, seed):
    carry_out(Schedule.drawn(seed), processes)


def shell_job(run, *command, **streams):
    """In a process group of its own, as a shell starts it: the kernel discards Ctrl-Z for an orphaned one."""
    # An unbuffered Python drops the rest of a write that a suspension cuts short.
    env = os.environ | run.processes.env | {"PYTHONUNBUFFERED": ""}
    return subprocess.Popen(
        [*map(str, (*command, *run.script))], cwd=run.folder, env=env, preexec_fn=os.setpgrp, **streams
    )


@pytest.mark.parametrize("launched", [False, True], ids=["python", "launch"])
def test_ctrl_z_and_a_blocked_pipe_cost_no_rank(processes, launched):
    run = Run(processes, samples=480, prints=True, strategy=IMPATIENT, trainer={"devices": 2}, sleep=0.02)
    command = [*CLI, "launch", "--bind", "127.0.0.1", "--port", 0, "--devices", 2] if launched else [sys.executable]
    job = shell_job(run, *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_until(lambda: run.notes("ranks"), "the first step")
    os.killpg(job.pid, signal.SIGTSTP)
    wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED, "the stop")
    time.sleep(5)
    assert not run.notes("end")
    os.killpg(job.pid, signal.SIGCONT)
    time.sleep(5)
    output, _ = job.communicate(timeout=120)
    assert job.returncode == 0 and output.count(b"x") // 40_000 == 120, output[-3000:]
    run.assert_finished(ranks=2, nominal=2)


def test_a_closed_pipe_does_not_cost_the_model(processes):
    run = Run(processes, prints=True, strategy={"run_dir": "run"}, trainer={"devices": 2})
    job = shell_job(run, sys.executable, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    job.stdout.read(2_000_000)
    job.stdout.close()
    assert job.wait(120) != 0
    processes.none_left()
    run.assert_saved("failure")


def test_a_hangup_under_nohup_and_a_killed_worker_end_no_run(processes):
    run = Run(processes, hold=True, workers=1, samples=480, faults=[kill("step", 1, 20, "kill a worker")])
    launcher = processes.start("nohup", *CLI, "launch", "--bind", "127.0.0.1", "--port", 0, "--devices", 2, *run.script)
    run.trains(launcher)
    for process in processes.alive():
        process.send_signal(signal.SIGHUP)
    run.let_go()
    assert re.search("rank 1 on .* is lost", launcher.succeeds())
    run.assert_fired()
    run.assert_finished(ranks=1, nominal=2)


def test_a_script_that_fails_after_fit_fails_on_every_host(processes):
    run = Run(processes, samples=480, faults=[kill("after fit", 1, do="exit")])
    launcher = run.launch(1, "--min-ranks", 2)
    run.join("other", 1).fails()
    launcher.fails("on other did not finish the script: its process exited with code 3")
    run.assert_fired()


def test_too_few_ranks_and_a_busy_folder_are_refused_at_the_start(processes):
    run = Run(processes, hold=True)
    del processes.env["FLODL_SECRET"]
    launcher = run.launch(1)
    secret = (run.folder / "run" / "secret").read_text()
    processes.cli("launch", "--devices", 0, "--run-dir", "run", "train.py").fails("Another run is using the folder")
    few = Run(
        processes, out=str(run.folder / "few"), strategy={"run_dir": "few", "resilience": {"min_ranks": 2}}
    ).plain(1)
    Run(processes, out=str(run.folder / "few")).plain(1).fails("Another run is using the folder")
    few.fails("The run has 1 rank(s), fewer than Resilience(min_ranks=2)")
    assert "ranks" not in (run.folder / "few" / "notes.jsonl").read_text()
    launcher.process.terminate()
    launcher.fails()
    assert (run.folder / "run" / "secret").read_text() == secret


def test_a_resume_takes_the_newest_checkpoint_after_a_kill_of_everything(processes):
    run = Run(processes, samples=480, mode="nccl_cadence", faults=[kill("step", 0, 55, "wait")])
    launcher = run.launch(0, "--resume", "--min-ranks", 2)
    run.join("first", 2)
    launcher.until(lambda: run.notes("fault"), "its moment")
    assert "starting afresh" in launcher.output
    processes.kill()
    launcher = run.launch(0, "--resume", "--resume-timeout", 1, "--min-ranks", 2)
    run.join("second", 2).succeeds()
    assert "resuming at step 50" in launcher.succeeds() and "going on without first" in launcher.output
    run.assert_finished(ranks=2, nominal=2)
