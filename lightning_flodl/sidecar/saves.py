"""The run's checkpoints, as far as the coordinator's host can reach them: copies, and the states to resume from."""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ..core.averaging.layout import Layout
from ..core.cohort.commands import Recover
from ..core.protocol.messages import Fetch, Keep, Progress, Wrote
from ..wire import files, recovery
from ..wire.states import States

log = logging.getLogger(__name__)


def _replaceable(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return recovery.is_recovery(file)
    return not os.path.lexists(path)


class Saves:
    """A checkpoint is known by its path on the ranks' hosts. `folder` takes the copies of those written elsewhere."""

    folder: Path
    states: States

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._copies: set[Path] = set()
        self._holders: dict[str, int] = {}

    def keep(self, piece: Keep) -> str | None:
        """Returns where the copy goes, or None if it cannot be written."""
        file = self.folder / Path(piece.path).name if piece.shutdown else self._place(piece.path)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with open(files.partial_path(file), "ab" if piece.offset else "wb") as partial:
                partial.write(piece.data)
                if piece.last:
                    partial.flush()
                    os.fsync(partial.fileno())
            if piece.last:
                os.replace(files.partial_path(file), file)
                self._files[piece.path] = file
                self._copies.add(file)
        except OSError as error:
            log.warning("cannot keep a copy of %s: %s", piece.path, error)
            return None
        return str(file)

    def wrote(self, wrote: Wrote, host: int, *, local: bool) -> None:
        self._holders[wrote.path] = host
        if local and wrote.file:
            if (copy := self._files.get(wrote.path)) in self._copies and copy.resolve() != Path(wrote.file).resolve():
                with suppress(OSError):
                    copy.unlink()
            self._files[wrote.path] = Path(wrote.file)
        place = self._files.get(wrote.path) if wrote.file else wrote.path
        if wrote.fit and place:
            self.states.add(str(place), wrote.fit, wrote.step)

    def drop(self, path: str, *, local: bool) -> None:
        """Rank 0's CheckpointIO has seen to the file on its own host."""
        file = self._files.pop(path, None) or self._place(path)
        if file in self._copies or not local:
            with suppress(OSError):
                file.unlink()

    def offer(self, path: str) -> None:
        """Ranks may fetch this file of the coordinator's host."""
        self._files[path] = Path(path)

    def fetch(self, fetch: Fetch, host: int) -> bytes | None:
        """None if there is no such file, or the asking host has written it itself."""
        if self._holders.get(fetch.path) == host and not fetch.offset:
            return None
        with suppress(OSError), open(self._files.get(fetch.path) or self._place(fetch.path), "rb") as file:
            file.seek(fetch.offset)
            data = file.read(files.PIECE_BYTES)
            if len(data) < files.PIECE_BYTES:
                self._holders[fetch.path] = host
            return data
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

    def _place(self, path: str) -> Path:
        """Under its own name, unless a checkpoint from another folder has that."""
        plain = self.folder / "checkpoints" / Path(path).name
        apart = plain.parent / hashlib.sha256(os.fsencode(path)).hexdigest()[:8] / plain.name
        taken = any(file == plain for other, file in self._files.items() if other != path)
        return apart if taken or self._files.get(path) == apart else plain
