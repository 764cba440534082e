"""A command whose reader has gone, as in `status | head -1`, ends without a traceback."""

import os
import subprocess
import sys

import pytest

from lightning_flodl.cli import demo, doctor, remote
from lightning_flodl.cli.console import CLOSED_PIPE
from lightning_flodl.cli.main import main
from rig.processes import CLI, ROOT, SECRET


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as stream:
        yield stream


@pytest.mark.parametrize(
    "typed",
    [
        "--help",
        "--version",
        "launch --help",
        "status 127.0.0.1",
        "status 127.0.0.1 --watch --json",
        "start 127.0.0.1",
        "stop 127.0.0.1",
        "doctor --bind 127.0.0.1 --port 0",
        "report RECORD --output report.html",
        "demo",
    ],
)
def test_it_ends_quietly(typed, closed_pipe, monkeypatch, tmp_path):
    def fails_to_print(command, **_):
        return subprocess.CompletedProcess(command, 1, stderr="BrokenPipeError")

    words = [str(ROOT / "tests/stored/v1/checkpoint") if word == "RECORD" else word for word in typed.split()]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLODL_SECRET", SECRET)
    monkeypatch.setattr(remote, "_state", lambda *_: {"phase": "training"})
    monkeypatch.setattr(remote, "_ask", lambda *_: "done")
    monkeypatch.setattr(doctor, "_software", lambda _: [])
    monkeypatch.setattr(demo.subprocess, "run", fails_to_print)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr(sys, "argv", ["flodl-lightning", *words])
    with monkeypatch.context() as during, pytest.raises(SystemExit) as ending:
        during.setattr(sys, "stdout", closed_pipe)
        main()
    assert ending.value.code == CLOSED_PIPE
    closed_pipe.flush()  # As Python does at its exit.


def test_python_has_nothing_to_add_at_its_exit(closed_pipe):
    done = subprocess.run([*CLI, "--help"], cwd=ROOT, stdout=closed_pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (CLOSED_PIPE, b"")
