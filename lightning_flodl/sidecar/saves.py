"""Keeps track of the checkpoints that the coordinator's host can reach: copies, and the states to resume from."""

import hashlib
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..core.averaging.layout import Layout
from ..core.cohort.commands import Recover
from ..core.protocol.messages import Progress, Put, Restart, Wrote
from ..wire import earlier_runs, files, recovery, stamps
from ..wire.states import RESTARTS, States

_NOT_KEPT = "cannot keep a copy of %s: %s"
log = logging.getLogger(__name__)


def _replaceable(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return recovery.is_recovery(file)
    return not os.path.lexists(path)


def _keep_as_earlier(file: Path) -> None:
    if file.exists():
        file.rename(file.with_stem(f"{file.stem[:200]}.earlier-{file.stat().st_mtime_ns}"))


def _publish(draft: files.Draft, make_room: Callable[[], None], error: str) -> str:
    """Put a copy in its place, unless its transfer had an `error`. Returns what has gone wrong, or ""."""
    with closing(draft):
        if error:
            return error
        try:
            draft.sync()
            make_room()
            draft.publish()
        except OSError as failure:
            return str(failure)
    return ""


@dataclass(frozen=True)
class _Arrival:
    """A copy whose transfer is over, and which is on its way to the disk. `tell` waits to hear of its place."""

    path: str
    draft: files.Draft
    error: Future[str]
    tell: Callable[[str], None]


class Saves:
    """Stores copies of checkpoints, opens them for ranks that ask, and writes the recovery file.

    A checkpoint is known by its path on the ranks' hosts. `folder` takes the copies of those written elsewhere.
    """

    folder: Path
    states: States

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}
        self._copies: set[Path] = set()
        self._drafts: dict[BinaryIO, files.Draft] = {}
        self._arrivals: deque[_Arrival] = deque()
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
        # Two copies of one checkpoint are on their way if its writer has died, and the next rank has written it again.
        taken = {draft.writer for draft in self._drafts.values()}
        writer = next(number for number in itertools.count() if number not in taken)
        draft = files.Draft(self._target(put), writer)
        self._drafts[draft.file] = draft
        return draft.file

    def keep(self, put: Put, copy: BinaryIO | None, error: str, tell: Callable[[str], None]) -> None:
        """Begin to put a copy in its place, once all of it has come.

        When that is done, `finish_copies` will `tell` the place, or "" if the copy could not be written.
        """
        if copy is None:
            log.warning(_NOT_KEPT, put.keys[0], error)
            return tell("")
        draft = self._drafts[copy]
        published = self.states.writer.submit(partial(_publish, draft, self._room_maker(put, draft.target), error))
        self._arrivals.append(_Arrival(put.keys[0], draft, published, tell))

    def finish_copies(self) -> None:
        """Take note of the copies that the disk is done with, and tell those who wait for them."""
        while self._arrivals and self._arrivals[0].error.done():
            arrival = self._arrivals.popleft()
            del self._drafts[arrival.draft.file]
            if error := arrival.error.result():
                log.warning(_NOT_KEPT, arrival.path, error)
                arrival.tell("")
            else:
                self._files[arrival.path] = arrival.draft.target
                self._copies.add(arrival.draft.target)
                arrival.tell(str(arrival.draft.target))

    def _room_maker(self, put: Put, file: Path) -> Callable[[], None]:
        """A function that renames a file which the copy must not replace: an earlier run's, or a later fit's."""
        if put.shutdown:
            return partial(earlier_runs.make_room, str(file), self.states.run, 0)
        if file not in self._files.values():
            return partial(_keep_as_earlier, file)
        if 0 < self._fit < max(self.states.fits, default=0):
            return partial(stamps.set_aside, str(file), self.states.run, self._fit)
        return lambda: None

    def wrote(self, wrote: Wrote, *, local: bool) -> None:
        if local and wrote.file:
            if (copy := self._files.get(wrote.path)) in self._copies and copy.resolve() != Path(wrote.file).resolve():
                self._delete(copy)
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
            self._delete(file)

    def _delete(self, file: Path) -> None:
        """Remove the name at once. Freeing a large file's space is slow, and happens when the writer closes it."""
        held_open = ExitStack()
        with suppress(OSError):
            held_open.enter_context(file.open("rb"))
        with suppress(OSError):
            file.unlink()
        self.states.writer.submit(held_open.close)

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
    ) -> Future[str | None]:
        """Begin to write a recovery file, at the first place that takes it. The result is its path.

        It never replaces a checkpoint, which is richer.
        """
        run = self.states.run
        facts = {"epoch": progress["epoch"], "step": progress["global_step"], "ranks": progress["ranks"], "fit": fit}
        places = list(filter(None, map(files.local_path, files.places(save_path, self.folder, mark))))

        def write() -> str | None:
            for place in places:
                path = place if _replaceable(place) else place.with_name(f"shutdown{mark}.recovery")
                try:
                    earlier_runs.make_room(str(path), run, progress["global_step"])
                    recovery.write(path, layout, progress, average)
                except OSError as error:
                    log.error("cannot write the recovery file %s: %s", path, error)
                    continue
                with suppress(OSError):
                    files.write_record(files.metadata_path(path), kind="recovery", **asdict(order), **facts, run=run)
                return str(path)
            return None

        return self.states.writer.submit(write)

    def _target(self, put: Put) -> Path:
        return self.folder / Path(put.keys[0]).name if put.shutdown else self._place(put.keys[0])

    def _place(self, path: str) -> Path:
        """Where a checkpoint's copy goes: under its own name, or in a subfolder if another checkpoint has that name."""
        plain = self.folder / "checkpoints" / Path(path).name
        apart = plain.parent / hashlib.sha256(os.fsencode(path)).hexdigest()[:8] / plain.name
        taken = any(file == plain for other, file in self._files.items() if other != path)
        return apart if taken or self._files.get(path) == apart else plain
