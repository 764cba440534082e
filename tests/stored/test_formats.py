"""What releases stored still opens: never remake it.

`v1` holds the output of 0.1.0 for tests/faults/train.py. `release-0.2.0` holds that of 0.2.0, with 480 samples and
outer="nesterov"; the paths in its death record were shortened. `release-0.3.0` holds two run folders of that
release's `launch`, with 480 samples on two ranks. `loop-v1` is the folder of tests/loop/script.py with 240 samples on
two ranks, stopped by SIGTERM; its paths were shortened.
"""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from lightning_flodl import WindowReport
from lightning_flodl.cli import cluster
from lightning_flodl.cli.cluster import Cluster, RemoteHost
from lightning_flodl.sidecar.records import Records
from lightning_flodl.views.record import read_rows
from tests.faults.runs import Run
from tests.loop.runs import LoopRun

V1 = Path(__file__).parent / "v1"
V020 = Path(__file__).parent / "release-0.2.0"
V030 = Path(__file__).parent / "release-0.3.0"
EACH_RELEASE = pytest.mark.parametrize("release", [V1, V020], ids=["0.1.0", "0.2.0"])


@pytest.mark.parametrize("kind", ["checkpoint", "recovery"])
def test_a_saved_run_resumes(processes, kind):
    shutil.copytree(V1 / kind, processes.folder / "old")
    run = Run(processes, fenced=False, resume="old/shutdown.ckpt", strategy={"averaging": {"outer": "restore"}})
    run.plain(2).succeeds()
    run.assert_finished(ranks=2, nominal=3)
    saved_at = json.loads((V1 / kind / "shutdown.ckpt.meta.json").read_text())["step"]
    assert min(note["step"] for note in run.notes("ranks")) == saved_at


@pytest.mark.parametrize(("kind", "step"), [("checkpoint", 34), ("recovery", 25)])
def test_a_run_folder_resumes(processes, kind, step):
    shutil.copytree(V030 / kind, processes.folder / "run")
    run = Run(processes, samples=480)
    assert f"resuming at step {step} from" in run.launch(1, "--resume", "run").succeeds()
    run.assert_finished(ranks=1, nominal=2)
    assert min(note["step"] for note in run.notes("ranks")) == step


def momentum_of_visits(path):
    """The outer momentum of the model's only float64 tensor. Both samples have the recovery file's layout."""
    content = (V020 / "recovery" / "shutdown.ckpt").read_bytes().removeprefix(b"flodl-recovery\n\0")
    end = 8 + int.from_bytes(content[:8], "little")
    layout = json.loads(content[8:end])["layout"]
    (region,) = [region for region in layout["regions"] if region["dtype"] == "float64"]
    if path.parent == V020 / "recovery":
        momentum = torch.frombuffer(bytearray(content[end + layout["model_bytes"] :]), dtype=torch.uint8)
    else:
        momentum = torch.load(path, weights_only=True)["elche"]["momentum"]
    return momentum[region["momentum"] - layout["model_bytes"] :].view(torch.float64)[: region["count"]]


@pytest.mark.parametrize("kind", ["checkpoint", "recovery"])
def test_a_saved_run_resumes_with_its_momentum(processes, kind):
    shutil.copytree(V020 / kind, processes.folder / "old")
    rule = {"averaging": {"outer": "nesterov"}}
    run = Run(processes, samples=480, fenced=False, resume="old/shutdown.ckpt", strategy=rule)
    run.plain(2).succeeds()
    run.assert_finished(ranks=2, nominal=3)
    saved_at = json.loads((V020 / kind / "shutdown.ckpt.meta.json").read_text())["step"]
    assert min(note["step"] for note in run.notes("ranks")) == saved_at
    # A sample that was visited before the save is not visited again, so its momentum only decays.
    stored = momentum_of_visits(V020 / kind / "shutdown.ckpt")
    later = momentum_of_visits(processes.folder / "checkpoints" / "step=25.ckpt")
    decay = (later / stored)[stored != 0]
    assert 0 < decay[0] < 1 and torch.allclose(decay, decay[0], atol=0)


@EACH_RELEASE
def test_a_run_record_gives_a_report(processes, release):
    shutil.copytree(release / "checkpoint", processes.folder / "old")
    processes.cli("report", "old").succeeds()
    assert "rank 2 on workstation is lost" in (processes.folder / "old" / "report.html").read_text()


@EACH_RELEASE
@pytest.mark.parametrize("changes", [{}, {"divergence": (math.inf, 1e-30, 1e30), "hosts": ('a"b', "\u00e9", "\n")}])
def test_a_window_is_recorded_as_it_was(tmp_path, release, changes):
    row = read_rows(release / "checkpoint" / "windows.jsonl")[0]
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
    report = WindowReport(**{key: fields[key] for key in fields.keys() - {"version", "job"}} | changes)
    records = Records(tmp_path)
    records.window(report)
    records.close()
    (written,) = read_rows(tmp_path / "windows.jsonl")
    assert written.keys() == row.keys() | {"outer_momentum", "backed_off", "batch_sizes"}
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


def test_a_cluster_file_with_every_key_reads():
    place = ("~/project", "~/project/.venv/bin/python", {"OMP_NUM_THREADS": "4"})
    hosts = RemoteHost("spare", "spare"), RemoteHost("ubuntu@rented.example.com", "rented", "cuda:0,cpu", *place, True)
    assert cluster.read(V020 / "cluster.yaml") == Cluster(hosts, "workstation.example.com", str(V020 / "ssh/config"))


def test_a_death_and_a_save_are_described_as_they_were(processes):
    fault = {"at": "step", "rank": 1, "step": 3, "do": "oom"}
    Run(processes, samples=480, faults=[fault], strategy={"resilience": {"min_ranks": 2}}).plain(2).fails()
    for name in ("shutdown.ckpt.meta.json", "shutdown.ckpt.rank*.death.json"):
        old, new = (
            {key: type(value) for key, value in json.loads(next(folder.glob(name)).read_text()).items()}
            for folder in (V020 / "checkpoint", processes.folder / "run")
        )
        assert old.items() <= new.items()


def test_a_loops_run_folder_resumes(processes):
    shutil.copytree(V1.with_name("loop-v1"), processes.folder / "run")
    run = LoopRun(processes, samples=240)
    run.assert_saved("sigterm")
    run.resume(1, nominal=2)
    assert min(note["step"] for note in run.notes("ranks")) == 19
