"""Where a stop saves, what a recovery file keeps, and checkpoints after rank 0 has changed hosts."""

import json
import re

import pytest

from rig.processes import ROOT, SECRET

SCRIPT = ROOT / "tests" / "faults" / "saving.py"
LAUNCH = ("launch", "--bind", "127.0.0.1", "--port", 0, "--run-dir", "run")


def test_save_targets(processes):
    output = processes.python(SCRIPT, "targets").succeeds()
    assert "could not save" in output and "No space left on device" in output


@pytest.mark.parametrize("kind", ["automatic", "manual"])
def test_a_recovery_file_keeps_the_schedule(processes, kind):
    processes.cli(*LAUNCH, "--devices", 2, SCRIPT, "rates", kind, "no").fails("the last average is in", "--resume")
    processes.cli(*LAUNCH, "--devices", 2, "--resume", SCRIPT, "rates", kind, "yes").succeeds()
    rates = dict(map(json.loads, (processes.folder / f"{kind}-yes.jsonl").read_text().splitlines()))
    assert 40 < min(rates) <= 50 and max(rates) == 79
    assert rates == pytest.approx({step: 0.01 * 0.99**step * 0.5 ** (step // 20 - 1) for step in rates})


def test_best_and_last_resolve_after_their_host_is_lost(processes):
    processes.env["FLODL_SECRET"] = SECRET
    script = (SCRIPT, "best")
    launcher = processes.cli(*LAUNCH, "--devices", 0, "--min-ranks", 2, *script)
    address = launcher.until(lambda: re.search(r"http://(\S+)/\?view", launcher.output), "its address")[1]
    hosts = []
    for name in "ab":
        (folder := processes.folder / name).mkdir()
        hosts.append(processes.cli("join", address, "--devices", 1, "--name", name, *script, cwd=folder))
    assert "is lost" in launcher.succeeds()
    assert sorted((host.wait(), "both resolve" in host.output) for host in hosts) == [(0, True), (75, False)]
    copies = {path.name for path in (processes.folder / "run" / "checkpoints").iterdir()}
    assert copies == {"epoch=1.ckpt", "epoch=3.ckpt", "third.ckpt", "last.ckpt"}
