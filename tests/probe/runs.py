"""Probes `script.py` in folders that hold an earlier run's files."""

import json
import re

from rig.processes import CLI, ROOT, SECRET

EARLIER = ("checkpoints/old.ckpt", "checkpoints/last.ckpt", "logs/old/metrics.csv", "by_hand.ckpt", "epoch.pt")


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


class Probe:
    def __init__(self, processes, **spec):
        self.processes, self.folder, self._before = processes, processes.folder, {}
        self.script = [ROOT / "tests/probe/script.py", json.dumps({"notes": str(self.folder / "notes"), **spec})]
        (self.folder / "notes").touch()
        (self.folder / "tmp").mkdir()
        processes.env |= {"FLODL_SECRET": SECRET, "TMPDIR": str(self.folder / "tmp")}

    def start(self, *options):
        """Its standard output goes to a file of its own."""
        command = [*CLI, "probe", "--bind", "127.0.0.1", "--port", 0, *options, *self.script]
        apart = ("sh", "-c", 'exec "$@" > ../answer', "sh")
        self.started = self.processes.start(*apart, *command, cwd=self._home("own"))
        return self.started

    def port(self):
        return int(self.started.until(lambda: re.search(r"join \S+:(\d+)", self.started.output), "its address")[1])

    def join(self, port, *options):
        return self.processes.cli(
            "join", f"127.0.0.1:{port}", "--name", "far", *options, *self.script, cwd=self._home("far")
        )

    @property
    def notes(self):
        return (self.folder / "notes").read_text().splitlines()

    def answer(self):
        self.started.succeeds()
        self.assert_traceless()
        return (self.folder / "answer").read_text()

    def report(self):
        return json.loads(self.answer())

    def assert_traceless(self):
        self.processes.none_left()
        after = {home: files_in(home) for home in self._before}
        assert after == self._before, after
        assert not [note for note in self.notes if "went on" in note]
        assert not list((self.folder / "tmp").glob("flodl*"))

    def _home(self, name):
        for file in (self.folder / name / each for each in EARLIER):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("earlier")
        self._before[self.folder / name] = files_in(self.folder / name)
        return self.folder / name
