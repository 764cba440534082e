"""Tells which fit wrote a checkpoint, from a stamp in it that can be read without unpickling the file.

A resumed script may run its earlier fits again, and those may write to the same paths as the fit that is to go on. That
fit's files are set aside until it is reached.
"""

import re
import zipfile
from contextlib import suppress
from typing import NamedTuple

KEY = "stamp"


class Stamp(NamedTuple):
    """Says which of the script's fits wrote a checkpoint. Only a ModelCheckpoint's file has the `step`."""

    fit: int
    step: int | None = None

    def text(self, run: str) -> str:
        return f"<elche {run} fit {self.fit}" + ("" if self.step is None else f" step {self.step}") + ">"


def read(path: str, run: str) -> Stamp | None:
    """The stamp of the checkpoint at `path`, or None unless that run has written the file."""
    import fsspec  # Not above, where it would slow the start of every sidecar.

    with suppress(OSError, ValueError, zipfile.BadZipFile, StopIteration), fsspec.open(path, "rb") as file:
        archive = zipfile.ZipFile(file)
        pickle = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        if found := re.search(rf"<elche {re.escape(run)} fit (\d+)(?: step (\d+))?>".encode(), pickle):
            return Stamp(int(found[1]), int(found[2]) if found[2] else None)
    return None


def is_set_aside(path: str, fit: int) -> bool:
    return _exists(f"{path}.fit{fit}")


def set_aside(path: str, run: str, writer: int) -> None:
    """Before the fit numbered `writer` saves to this path, move away a checkpoint that a later fit has left there."""
    stamp = read(path, run)
    if stamp is not None and stamp.fit > writer:
        set_aside_for(path, stamp.fit)


def set_aside_for(path: str, fit: int) -> None:
    if _exists(path):
        _move(path, f"{path}.fit{fit}")


def put_back(path: str, fit: int) -> None:
    if is_set_aside(path, fit):
        _move(f"{path}.fit{fit}", path)


def _exists(path: str) -> bool:
    import fsspec

    with suppress(Exception):  # Each file system has its own errors, and a CheckpointIO may have URLs of its own.
        system, name = fsspec.url_to_fs(path)
        return bool(system.exists(name))
    return False


def _move(source: str, target: str) -> None:
    import fsspec

    system, name = fsspec.url_to_fs(source)
    system.mv(name, fsspec.url_to_fs(target)[1])
