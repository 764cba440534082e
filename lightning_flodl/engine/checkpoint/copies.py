"""Carries checkpoint files between hosts, by way of the coordinator.

The coordinator learns of each checkpoint, has a copy of those out of its reach, and serves them.
"""

import os
import shutil
from pathlib import Path
from typing import BinaryIO

from ...core.protocol.messages import Dropped, Get, Put, Wrote
from ...rank import bulk
from ...rank.link import Link
from ...wire import files
from .types import FilePath


def send(link: Link, path: FilePath, *, shutdown: bool = False) -> str | None:
    """Give the coordinator a copy of a local file. Returns where the copy is."""
    if (local := files.local_path(path)) is None or not os.path.isfile(local):
        return None
    with open(local, "rb") as file:
        handle = link.descriptor_socket.send(file.fileno())
    return link.carry(Put(keys=(os.fspath(path),), file=handle, copy=True, shutdown=shutdown)).text or None


def announce(link: Link, path: FilePath, fit: int = 0, step: int = 0) -> None:
    if isinstance(path, str | os.PathLike):  # An open file has no name.
        link.send(Wrote(path=os.fspath(path), file=str(files.local_path(path) or ""), fit=fit, step=step))


def drop(link: Link, path: FilePath) -> None:
    link.send(Dropped(os.fspath(path)))


def fetch(link: Link, path: str, target: Path, writer: int = 0) -> None:
    """Write the coordinator's copy of `path` to `target`. Raises TransferFailed if it has none."""
    write(bulk.fetch(link, Get(path, copy=True)), target, writer)


def write(content: BinaryIO, target: Path, writer: int) -> None:
    with content, files.atomic(target, writer) as file:
        shutil.copyfileobj(content, file)
