"""Checkpoints between hosts: the coordinator learns of each, and keeps a copy of those that it cannot reach."""

import os
from contextlib import suppress
from pathlib import Path

from ...core.protocol import states
from ...core.protocol.messages import Dropped, Fetch, Keep, Wrote
from ...rank.link import Link
from ...wire import files
from ..lightning.callbacks import Callbacks
from ..lightning.connectors import FilePath


def send(link: Link, path: FilePath, *, shutdown: bool = False) -> str | None:
    """Returns where the copy is. Each piece is answered, which bounds the memory that it takes on the way."""
    if (local := files.local_path(path)) is None or not os.path.isfile(local):
        return None
    size, kept = os.path.getsize(local), None
    with open(local, "rb") as file:
        for offset in range(0, size, files.PIECE_BYTES):
            data, last = file.read(files.PIECE_BYTES), offset + files.PIECE_BYTES >= size
            link.send(Keep(path=os.fspath(path), offset=offset, data=data, last=last, shutdown=shutdown))
            if (kept := link.wait(states.ASKING).value) is None:
                return None
    return os.fsdecode(kept) if kept else None


def announce(link: Link, path: FilePath, fit: int = 0, step: int = 0) -> None:
    if isinstance(path, str | os.PathLike):  # An open file has no name.
        link.send(Wrote(path=os.fspath(path), file=str(files.local_path(path) or ""), fit=fit, step=step))


def drop(link: Link, path: FilePath) -> None:
    link.send(Dropped(os.fspath(path)))


def fetch(link: Link, path: str, target: Path) -> bool:
    """Returns whether the coordinator had a newer file than this host."""

    def piece(offset: int) -> bytes | None:
        link.send(Fetch(path, offset))
        return link.wait(states.ASKING).value

    if (data := piece(0)) is None:
        return False
    with files.atomic(target) as file:
        while file.write(data) == files.PIECE_BYTES:
            if (data := piece(file.tell())) is None:
                raise OSError(f"The coordinator has lost {path} while it was sending it.")
    return True


def inherit(link: Link, callbacks: Callbacks, *, took_over: bool) -> None:
    """Give rank 0 the files that its ModelCheckpoints name, which an earlier rank 0 may have written elsewhere."""
    for path, linked in callbacks.kept_checkpoints().items():
        if (local := files.local_path(path)) is None or (os.path.exists(local) and not took_over):
            continue
        with suppress(OSError):  # Lightning will say that the file is missing, if it is asked for.
            if not linked:
                fetch(link, path, local)
            elif not os.path.lexists(local):
                local.symlink_to(os.path.relpath(linked, local.parent))
