"""Starts the scripted loop, and reads what it left."""

import json

import pytest
import torch

from rig.processes import ROOT
from tests.faults.runs import Run
from tests.support.counting import visits


class LoopRun(Run):
    file = ROOT / "tests" / "loop" / "script.py"

    def plain(self, devices):
        self.spec["devices"] = devices
        return self.processes.python(*self.script)

    def assert_finished(self, ranks, nominal):
        """All ranks have one model, with each sample in it once. The script's own values are an unbroken run's."""
        ends = self.notes("end")
        epochs = self.spec.get("epochs", 1)
        samples = self.spec.get("samples", 1200)
        assert len(ends) == ranks and len({end["model"] for end in ends}) == 1
        assert ends[0]["counts"] == [1] * samples * epochs
        assert all(note["validated"] == list(range(60)) for note in self.notes("validated"))
        if self.spec.get("shards"):
            return ends
        ticks = samples // 4 // nominal
        stops = sorted({*range(40, ticks * epochs + 1, 40), *range(ticks, ticks * epochs + 1, ticks)})
        for end in ends:
            assert end["end"] == ticks * epochs
            assert end["lr"] == pytest.approx(0.01 * 0.999 ** (ticks * epochs))
            assert end["kept"] == {"begun": len(stops), "ended": stops}
        return ends

    def assert_saved(self, reason, path="run/shutdown.ckpt"):
        """Plain torch reads the file, whose model holds just what its ledger says."""
        assert json.loads((self.folder / f"{path}.meta.json").read_text())["reason"] == reason
        checkpoint = torch.load(self.folder / path)
        counts = visits(checkpoint["modules"][0]["visits.rows"])
        done = 4 * checkpoint["elche"]["ledger"]["done"] + self.spec.get("samples", 1200) * checkpoint["epoch"]
        assert max(counts) == 1 and sum(counts) == done

    def resume(self, devices, nominal):
        self.processes.none_left()
        self.spec |= {"faults": [], "hold": False}
        assert "nothing to resume" not in self.launch(devices, "--resume", "run").succeeds()
        return self.assert_finished(devices, nominal)
