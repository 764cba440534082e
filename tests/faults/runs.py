"""Starts the scripted training run, and reads what it left."""

import json
import re

import pytest
import torch

from rig.processes import ROOT, SECRET
from tests.support.counting import visits

SCRIPT = ROOT / "tests" / "faults" / "train.py"


class Run:
    file = SCRIPT

    def __init__(self, processes, **spec):
        self.processes, self.folder = processes, processes.folder
        self.spec = {"out": str(processes.folder), **spec}
        processes.env["FLODL_SECRET"] = SECRET

    @property
    def script(self):
        return [self.file, json.dumps(self.spec)]

    def plain(self, devices):
        self.spec["trainer"] = {"devices": devices, **self.spec.get("trainer", {})}
        self.spec["strategy"] = {"run_dir": "run", **self.spec.get("strategy", {})}
        return self.processes.python(*self.script)

    def launch(self, devices, *options):
        address = ("--bind", "127.0.0.1", "--port", 0)
        launcher = self.processes.cli(
            "launch", *address, "--run-dir", "run", "--devices", devices, *options, *self.script
        )
        link = launcher.until(lambda: re.search(r"http://(\S+)/\?view=(\w+)\n", launcher.output), "its address")
        self.link, self.address, self.token = link[0].strip(), link[1], link[2]
        return launcher

    def join(self, name, devices, *options):
        """Each host has a directory of its own."""
        (self.folder / name).mkdir(exist_ok=True)
        options = ("--name", name, "--devices", devices, *options)
        return self.processes.cli("join", self.address, *options, *self.script, cwd=self.folder / name)

    def notes(self, key):
        path = self.folder / "notes.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [note for line in lines if line.endswith("\n") and key in (note := json.loads(line))]

    def trains(self, started, ranks=None, step=2):
        def stepping():
            return [note for note in self.notes("ranks") if note["step"] >= step and ranks in (None, note["ranks"])]

        return started.until(stepping, f"step {step} on {ranks} ranks")

    def let_go(self):
        (self.folder / "go").touch()

    def assert_fired(self):
        assert sorted(note["fault"] for note in self.notes("fault")) == list(range(len(self.spec.get("faults", []))))

    def assert_finished(self, ranks, nominal):
        """Promises 1 to 3, from the ranks' own models."""
        ends, epochs, samples = self.notes("end"), self.spec.get("epochs", 1), self.spec.get("samples", 1200)
        ticks = samples // 4 // nominal
        assert len(ends) == ranks and len({end["model"] for end in ends}) == 1
        assert ends[0]["counts"] == [1] * samples * epochs
        assert {end["end"] for end in ends} == {ticks * epochs}
        assert [end["lr"] for end in ends] == pytest.approx([0.01 * 0.999 ** (ticks * epochs)] * ranks)
        validations = self.notes("validated")
        expected = {epoch * ticks + step for epoch in range(epochs) for step in range(40, ticks + 1, 40)}
        assert {note["step"] for note in validations} == expected
        assert all(note["validated"] == list(range(60)) for note in validations)
        return ends

    def assert_saved(self, reason, path="run/shutdown.ckpt"):
        """The file is a plain Lightning checkpoint, whose model holds just what its ledger says."""
        assert reason in (None, json.loads((self.folder / f"{path}.meta.json").read_text())["reason"])
        checkpoint = torch.load(self.folder / path, weights_only=True)
        counts, state = visits(checkpoint["state_dict"]["visits.rows"]), checkpoint["elche"]
        samples = self.spec.get("samples", 1200)
        assert max(counts) == 1 and sum(counts) == 4 * state["ledger"]["done"] + samples * state["epoch"]
        assert checkpoint["optimizer_states"] and checkpoint["lr_schedulers"]

    def resume(self, devices, nominal, path="run/shutdown.ckpt"):
        self.processes.none_left()
        self.spec |= {"resume": str(self.folder / path), "faults": [], "hold": False, "trainer": {}, "strategy": {}}
        self.spec.pop("deadly", None)
        self.plain(devices).succeeds()
        self.assert_finished(devices, nominal)
