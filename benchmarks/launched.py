"""A run of `steady.py` under `launch`, for as long as a benchmark watches it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_flodl.views.record import read_rows
from rig.processes import CLI, ROOT, SECRET, Processes


class Launched:
    def __init__(self, processes: Processes, spec: dict[str, Any]) -> None:
        self.processes = processes
        self.folder = processes.folder
        self.script = [ROOT / "benchmarks" / "steady.py", json.dumps({**spec, "folder": str(self.folder)})]
        processes.env["FLODL_SECRET"] = SECRET

    def launch(self, *options: Any, prefix: Any = ()) -> None:
        self.launcher = self.processes.start(*prefix, *CLI, "launch", "--run-dir", "run", *options, *self.script)

    def join(self, *options: Any, prefix: Any = ()) -> None:
        self.processes.start(*prefix, *CLI, "join", *options, *self.script)

    def windows(self, at_least: int = 0) -> list[dict[str, Any]]:
        path = self.folder / "run" / "windows.jsonl"
        self.launcher.until(lambda: path.exists() and path.read_bytes().count(b"\n") >= at_least, f"{at_least} windows")
        return read_rows(path)

    def steps(self) -> dict[int, list[float]]:
        """The times of each process's steps, by its id."""
        return {
            int(path.suffix[1:]): list(map(float, path.read_text().split())) for path in self.folder.glob("steps.*")
        }


@contextmanager
def launched(**spec: Any) -> Iterator[Launched]:
    with tempfile.TemporaryDirectory() as folder:
        run = Launched(Processes(Path(folder)), spec)
        try:
            yield run
            (run.folder / "finish").touch()
            run.launcher.succeeds()
        finally:
            run.processes.close()
