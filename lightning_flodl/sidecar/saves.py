"""Keeps track of the checkpoints that the coordinator's host can reach: copies, and the states to resume from."""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..core.averaging.layout import Layout
from ..core.cohort.commands import Recover
from ..core.protocol.messages import Progress, Put, Restart, Wrote
from ..wire import earlier_runs, files, recovery, stamps
from ..wire.states import RESTARTS, States

log = logging.getLogger(__name__)


def _replaceable(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return recovery.is_recovery(file)
    return not os.path.lexists(path)


class Saves:
    """Stores copies of checkpoints, opens them for ranks that ask, and writes the recovery file.

    A checkpoint is known by its path on the ranks' hosts. `folder` takes the copies of those written elsewhere.
    """

    folder: Path
    states: States

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._copies: set[Path] = set()
        self._restart: Restart | None = None
        self._fit = 0

    def use(self, folder: Path, states: States, fit: int = 0) -> None:
        """Turn to this folder and fit. After a resume, the files of the run's earlier starts are served too."""
        self.folder = folder
        self.states = states
        self._fit = fit
        self._restart = None
        for path, file in states.files.items():
            self._files.setdefault(path, Path(file))
            self._copies |= {Path(file)} if file != path else set()
        for record in states.folder.glob(f"{RESTARTS}/*"):
            self.offer(str(record))

    def restart(self, restart: Restart, fit: int) -> None:
        if restart.complete:
            self.states.keep_restart(fit, restart.step, restart.record)
        self._restart = None if restart.complete else restart

    def open_copy(self, put: Put) -> BinaryIO:
        (file := self._target(put)).parent.mkdir(parents=True, exist_ok=True)
        return open(files.partial_path(file), "wb")

    def keep(self, put: Put, copy: BinaryIO | None, error: str) -> str:
        """Put a copy in its place, once all of it has come. Returns that place, or "" if it could not be written."""
        file = self._target(put)
        try:
            if error or copy is None:
                raise OSError(error)
            with copy:
                os.fsync(copy.fileno())
            self._make_room(put, file)
            os.replace(files.partial_path(file), file)
        except OSError as failure:
            log.warning("cannot keep a copy of %s: %s", put.keys[0], failure)
            with suppress(OSError):
                files.partial_path(file).unlink()
            return ""
        self._files[put.keys[0]] = file
        self._copies.add(file)
        return str(file)

    def _make_room(self, put: Put, file: Path) -> None:
        """Rename a file that the copy must not replace: an earlier run's, or a later fit's."""
        if put.shutdown:
            earlier_runs.make_room(str(file), self.states.run, 0)
        elif file.exists() and file not in self._files.values():
            file.rename(file.with_stem(f"{file.stem[:200]}.earlier-{file.stat().st_mtime_ns}"))
        elif 0 < self._fit < max(self.states.fits, default=0):
            stamps.set_aside(str(file), self.states.run, self._fit)

    def wrote(self, wrote: Wrote, *, local: bool) -> None:
        if local and wrote.file:
            if (copy := self._files.get(wrote.path)) in self._copies and copy.resolve() != Path(wrote.file).resolve():
                with suppress(OSError):
                    copy.unlink()
            self._files[wrote.path] = Path(wrote.file)
        place = self._files.get(wrote.path) if wrote.file else wrote.path
        if wrote.file and place:
            self.states.files[wrote.path] = str(place)
        if not (wrote.fit and place):
            return self.states.write()
        if self._restart is not None and self._restart.step == wrote.step:
            self.states.keep_restart(wrote.fit, wrote.step, self._restart.record)
        self.states.add(str(place), wrote.fit, wrote.step)

    def drop(self, path: str, *, local: bool) -> None:
        """Forget a checkpoint and delete our copy. Rank 0's CheckpointIO has seen to the file on its own host."""
        self.states.files.pop(path, None)
        file = self._files.pop(path, None) or self._place(path)
        if file in self._copies or not local:
            with suppress(OSError):
                file.unlink()

    def offer(self, path: str) -> None:
        """Ranks may fetch this file of the coordinator's host."""
        self._files[path] = Path(path)

    def open(self, path: str) -> BinaryIO | None:
        with suppress(OSError):
            return open(self._files.get(path) or self._place(path), "rb")
        return None

    def recover(
        self,
        save_path: object,
        layout: Layout,
        progress: Progress,
        average: np.ndarray,
        order: Recover,
        fit: int,
        mark: str = "",
    ) -> str | None:
        """Write a recovery file, at the first place that takes it. It never replaces a checkpoint, which is richer."""
        facts = {"epoch": progress["epoch"], "step": progress["global_step"], "ranks": progress["ranks"], "fit": fit}
        for place in filter(None, map(files.local_path, files.places(save_path, self.folder, mark))):
            path = place if _replaceable(place) else place.with_name(f"shutdown{mark}.recovery")
            try:
                earlier_runs.make_room(str(path), self.states.run, progress["global_step"])
                recovery.write(path, layout, progress, average)
            except OSError as error:
                log.error("cannot write the recovery file %s: %s", path, error)
                continue
            with suppress(OSError):
                files.write_record(
                    files.metadata_path(path), kind="recovery", **asdict(order), **facts, run=self.states.run
                )
            self.states.add(str(path), fit, progress["global_step"], whole=False)
            return str(path)
        return None

    def _target(self, put: Put) -> Path:
        return self.folder / Path(put.keys[0]).name if put.shutdown else self._place(put.keys[0])

    def _place(self, path: str) -> Path:
        """Where a checkpoint's copy goes: under its own name, or in a subfolder if another checkpoint has that name."""
        plain = self.folder / "checkpoints" / Path(path).name
        apart = plain.parent / hashlib.sha256(os.fsencode(path)).hexdigest()[:8] / plain.name
        taken = any(file == plain for other, file in self._files.items() if other != path)
        return apart if taken or self._files.get(path) == apart else plain
