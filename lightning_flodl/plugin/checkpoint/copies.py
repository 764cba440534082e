"""Checkpoints between hosts. The coordinator learns of each, has a copy of those out of its reach, and serves them."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from ...core.protocol import states
from ...core.protocol.messages import Dropped, Get, Put, Wrote
from ...rank import bulk
from ...rank.cohort import Cohort, Record
from ...rank.link import Link
from ...wire import files
from ..lightning.callbacks import Callbacks
from ..lightning.connectors import FilePath

log = logging.getLogger(__name__)


class KeptFiles(Record):
    """The hash of each on rank 0's host."""

    digests: dict[str, str | None]


class Moved(Record):
    """Where this rank's host has those that it cannot keep at rank 0's paths."""

    paths: dict[str, str]


def send(link: Link, path: FilePath, *, shutdown: bool = False) -> str | None:
    """Returns where the copy is."""
    if (local := files.local_path(path)) is None or not os.path.isfile(local):
        return None
    with open(local, "rb") as file:
        link.send(Put(keys=(os.fspath(path),), file=link.courier.send(file.fileno()), copy=True, shutdown=shutdown))
    return link.wait(states.CARRYING).text or None


def announce(link: Link, path: FilePath, fit: int = 0, step: int = 0) -> None:
    if isinstance(path, str | os.PathLike):  # An open file has no name.
        link.send(Wrote(path=os.fspath(path), file=str(files.local_path(path) or ""), fit=fit, step=step))


def drop(link: Link, path: FilePath) -> None:
    link.send(Dropped(os.fspath(path)))


def fetch(link: Link, path: str, target: Path) -> None:
    """Raises TransferFailed if the coordinator does not have it."""
    _write(bulk.fetch(link, Get(path, copy=True)), target, 0)


def inherit(link: Link, callbacks: Callbacks, written: set[str]) -> None:
    """Give a new rank 0 the files that its ModelCheckpoints name, but for those that it has `written` itself."""
    for path, linked in callbacks.kept_checkpoints().items():
        if (local := files.local_path(path)) is None or path in written:
            continue
        written.add(path)
        try:
            if not linked:
                fetch(link, path, local)
            elif not os.path.lexists(local):
                local.symlink_to(os.path.relpath(linked, local.parent))
        except OSError as error:  # Lightning will say that the file is missing, if it is asked for.
            log.debug("flodl: %s", error)


def _kept_files(callbacks: Callbacks) -> KeptFiles:
    paths = {path: files.local_path(path) for path in callbacks.best_and_last()}
    return KeptFiles({path: files.digest(local) for path, local in paths.items() if local})


def bring_here(link: Link, callbacks: Callbacks, digests: Mapping[str, str | None], spare: Path, writer: int) -> Moved:
    """The best and the last checkpoints, unless this host has them. They go to `spare` if their path is closed here."""
    here: dict[str, Path] = {}
    moved: dict[str, str] = {}
    links = callbacks.kept_checkpoints()
    for path, digest in digests.items():
        if not digest or (local := files.local_path(path)) is None:
            continue
        target = local if files.can_write(local) else spare / local.name
        try:
            if files.digest(target) != digest:
                twin, request = here.get(digest), Get(links.get(path) or path, copy=True)
                _write(open(twin, "rb") if twin else bulk.fetch(link, request), target, writer)  # noqa: SIM115
        except OSError as error:
            log.warning("flodl: this host cannot have the checkpoint %s: %s", path, error)
            continue
        here[digest] = target
        moved |= {} if target is local else {path: str(target)}
    return Moved(moved)


def _write(content: BinaryIO, target: Path, writer: int) -> None:
    with content, files.atomic(target, writer) as file:
        shutil.copyfileobj(content, file)


def spread(cohort: Cohort, callbacks: Callbacks, spare: Path) -> None:
    """When a `fit` ends, the first rank of each other host fetches what the script may load next."""
    nodes = dict(zip(cohort.view.members, cohort.view.nodes, strict=True))
    if len(set(nodes.values())) == 1:
        return
    kept, own = cohort.share(KeptFiles, lambda: _kept_files(callbacks)), nodes[cohort.member]
    fetches = own and cohort.view.nodes.index(own) == cohort.rank
    moved = bring_here(cohort.link, callbacks, kept.digests if fetches else {}, spare, cohort.rank)
    for member, each in cohort.exchange(moved).items():
        callbacks.find_checkpoints_at(each.paths if nodes[member] == own else {})
