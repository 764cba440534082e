"""What release 0.1.0 stored still opens. `v1` holds its output for tests/faults/train.py: never remake it."""

import json
import math
import shutil
from pathlib import Path

import pytest

from lightning_flodl import WindowReport
from lightning_flodl.cli import cluster
from lightning_flodl.cli.cluster import RemoteHost
from lightning_flodl.sidecar.records import Records
from lightning_flodl.views.record import read_rows
from tests.faults.runs import Run

V1 = Path(__file__).parent / "v1"


@pytest.mark.parametrize("kind", ["checkpoint", "recovery"])
def test_a_saved_run_resumes(processes, kind):
    shutil.copytree(V1 / kind, processes.folder / "old")
    run = Run(processes)
    run.resume(devices=2, nominal=3, path="old/shutdown.ckpt")
    saved_at = json.loads((V1 / kind / "shutdown.ckpt.meta.json").read_text())["step"]
    assert min(note["step"] for note in run.notes("ranks")) == saved_at


def test_a_run_record_gives_a_report(processes):
    shutil.copytree(V1 / "checkpoint", processes.folder / "old")
    processes.cli("report", "old").succeeds()
    assert "rank 2 on workstation is lost" in (processes.folder / "old" / "report.html").read_text()


@pytest.mark.parametrize("changes", [{}, {"divergence": (math.inf, 1e-30, 1e30), "hosts": ('a"b', "\u00e9", "\n")}])
def test_a_window_is_recorded_as_it_was(tmp_path, changes):
    row = read_rows(V1 / "checkpoint" / "windows.jsonl")[0]
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
    report = WindowReport(**{key: fields[key] for key in fields.keys() - {"version", "job"}} | changes)
    records = Records(tmp_path)
    records.window(report)
    records.close()
    (written,) = read_rows(tmp_path / "windows.jsonl")
    assert written.keys() == row.keys()
    assert written["hosts"] == list(report.hosts)
    for key in fields.keys() - {"version", "job", "hosts"}:
        assert written[key] == pytest.approx(getattr(report, key), rel=1e-6, abs=0), key


def test_a_cluster_file_reads():
    assert cluster.read(V1 / "cluster.yaml").hosts == (
        RemoteHost(
            "oldbox", "oldbox", "cuda:0,cpu", "~/project", "~/project/.venv/bin/python", {"OMP_NUM_THREADS": "4"}
        ),
        RemoteHost("ubuntu@rented.example.com", "rented", "2", tunnel=True),
    )
