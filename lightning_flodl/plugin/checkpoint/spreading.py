"""Puts a fit's best and last checkpoints on every host when `fit` returns, since the script may load them next."""

import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...engine.checkpoint import copies
from ...rank.cohort import CohortHandle
from ...rank.link import Link
from ...wire import files
from ..lightning.callbacks import Callbacks

# The hashes of the best and the last checkpoints on rank 0's host, by their paths.
KeptFiles = dict[str, str]
# Maps rank 0's paths to this host's, for the checkpoints that had to be put elsewhere here.
Moved = dict[str, str]
log = logging.getLogger(__name__)


@dataclass
class OwnFiles:
    """Lists the checkpoints that this rank has `written` or `fetched`, by the paths that they have on rank 0.

    `moved` gives the path on this host for those that are kept elsewhere here.
    """

    written: set[str] = field(default_factory=set)
    fetched: set[str] = field(default_factory=set)
    moved: dict[str, str] = field(default_factory=dict)


class Spreading:
    """Brings rank 0's best and last checkpoints to this host, and tells ModelCheckpoint where they are.

    A file goes to a folder under `spare` if its path cannot be written here, or holds a file that is not ours.
    """

    def __init__(self, cohort: CohortHandle, callbacks: Callbacks, own: OwnFiles, spare: Path) -> None:
        self._cohort = cohort
        self._callbacks = callbacks
        self._own = own
        self._spare = spare

    def undo_moves(self) -> None:
        """Give ModelCheckpoint rank 0's paths again. In a `fit`, they decide how many collective calls it makes."""
        self._callbacks.find_checkpoints_at({here: path for path, here in self._own.moved.items()})

    def redo_moves(self) -> None:
        """Give ModelCheckpoint this host's paths again. A call that loads a checkpoint has given it rank 0's."""
        self._callbacks.find_checkpoints_at(self._own.moved)

    def offer(self, *, remote: bool) -> KeptFiles:
        """Make the best and the last checkpoints available to other hosts, and return their hashes. Rank 0 calls this.

        It tells the coordinator of those that this process has not written, such as a run's from before the resume.
        """
        links = self._callbacks.kept_checkpoints()
        digests = {}
        for path in self._callbacks.best_and_last():
            if (local := files.local_path(path)) and (digest := files.digest(local)):
                digests[path] = digest
                source = links.get(path) or path
                if source not in self._own.written:
                    if remote:
                        copies.send(self._cohort.link, source)
                    copies.announce(self._cohort.link, source)
        return digests

    def spread(self, kept: KeptFiles) -> None:
        """Have the first rank of each other host fetch the `kept` files, and tell its host's ranks where they are."""
        cohort = self._cohort
        nodes = dict(zip(cohort.view.members, cohort.view.nodes, strict=True))
        own = nodes[cohort.member]
        self._own.moved = {path: here for path, here in self._own.moved.items() if path not in kept}
        moved = self.bring_here(kept if own and cohort.is_first_on_host else {})
        for member, each in cohort.exchange("the checkpoints' places", moved).items():
            self.take(each if nodes[member] == own else {})

    def take(self, moved: Moved) -> None:
        self._own.moved |= moved
        self._callbacks.find_checkpoints_at(moved)

    def bring_here(self, digests: Mapping[str, str]) -> Moved:
        here: dict[str, Path] = {}
        moved: Moved = {}
        links = self._callbacks.kept_checkpoints()
        for path, digest in digests.items():
            target = local = Path(files.local_path(path) or path)
            if files.digest(local) != digest:
                is_ours = path in self._own.written | self._own.fetched or not os.path.lexists(local)
                if not (is_ours and files.can_write(local)):
                    target = self._spare / hashlib.sha256(os.fsencode(path)).hexdigest()[:8] / local.name
                try:
                    self._fetch(links.get(path) or path, here.get(digest), target, digest)
                except OSError as error:
                    log.warning("flodl: this host cannot have the checkpoint %s: %s", path, error)
                    continue
                self._own.fetched |= {path} if target is local else set()
            here[digest] = target
            moved.update({} if target is local else {path: str(target)})
        return moved

    def _fetch(self, path: str, twin: Path | None, target: Path, digest: str) -> None:
        if twin is None:
            copies.fetch(self._cohort.link, path, target, self._cohort.member)
        else:
            copies.write(open(twin, "rb"), target, self._cohort.member)  # noqa: SIM115
        if files.digest(target) != digest:
            target.unlink()
            raise OSError("it has been written anew since")


def inherit(link: Link, callbacks: Callbacks, written: set[str], *, took_over: bool) -> None:
    """Give rank 0 the files that its ModelCheckpoints name, which an earlier rank 0 may have written elsewhere."""
    for path, linked in callbacks.kept_checkpoints().items():
        if (local := files.local_path(path)) is None or path in written or (local.exists() and not took_over):
            continue
        try:
            if not linked:
                copies.fetch(link, path, local)
                written.add(path)
            elif not os.path.lexists(local):
                local.symlink_to(os.path.relpath(linked, local.parent))
        except OSError as error:  # Lightning will say that the file is missing, if it is asked for.
            log.debug("flodl: %s", error)
