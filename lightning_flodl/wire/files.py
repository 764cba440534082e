"""Writes files so that they are whole or absent, locks a run's folders, and handles a checkpoint's metadata."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..core.version import METADATA_FORMAT, __version__, check_format
from . import linux

METADATA = ".meta.json"
SPARE_FOLDER = "lightning-flodl-saved-"


def local_path(path: object) -> Path | None:
    """The local path that fsspec, and so Lightning, takes this for. None for a remote URL, or an open file."""
    if not isinstance(path, str | os.PathLike):
        return None
    name = re.sub("^(file|local):(//)?", "", os.fspath(path))
    return None if "://" in name else Path(os.path.expanduser(name)).absolute()


def partial_path(path: Path, writer: int = 0) -> Path:
    """The hidden name that a file has before it is renamed to `path`.

    That is beside the target, because a rename is atomic only within one file system. The name is short and has nothing
    of the target's, or Lightning's resume under SLURM would take the file for a checkpoint.
    """
    return path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.{writer}.partial")


def places(save_path: object, folder: Path, mark: str = "") -> Iterator[str]:
    """The paths at which a run that stops tries to save, each in case the one before has failed.

    The last is in a temporary folder, which is made only when it is reached.
    """
    name = f"shutdown{mark}.ckpt"
    chosen = [mark.join(os.path.splitext(str(local_path(save_path) or save_path)))] if save_path else []
    yield from dict.fromkeys([*chosen, str(folder / name)])
    with suppress(OSError):
        yield os.path.join(tempfile.mkdtemp(prefix=SPARE_FOLDER), name)


def claim(folder: Path) -> BinaryIO | None:
    """Hold a folder until the file is closed or the process ends. Raises BlockingIOError if another one holds it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = open(folder / ".lock", "ab")  # noqa: SIM115
    except OSError:  # Nothing else can be written there either.
        return None
    try:
        linux.lock(lock)
    except BlockingIOError:
        lock.close()
        raise
    except OSError:  # A file system without locks.
        pass
    return lock


def _can_name_later(partial: Path) -> bool:
    """Try with an empty file whether the file system lets one be written first, and get this name afterwards."""
    with suppress(OSError), linux.nameless_file(partial.parent) as trial:
        partial.unlink(missing_ok=True)
        linux.give_name(trial, partial)
        partial.unlink()
        return True
    return False


class Draft:
    """Holds a `file` that is being written, and that takes the place of `target` when it is published.

    Until then the file has no name, so a writer that is killed leaves nothing behind. On a file system that does not
    allow this, it has a hidden name. Drafts of one target that may exist at the same time differ in `writer`.
    """

    def __init__(self, target: Path, writer: int = 0) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self.target = target
        self.writer = writer
        self._partial = partial_path(target, writer)
        self._is_nameless = _can_name_later(self._partial)
        self.file = linux.nameless_file(target.parent) if self._is_nameless else open(self._partial, "wb")  # noqa: SIM115

    def sync(self) -> None:
        """Wait until all that was written is on the disk."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        """Put the file in the target's place. Call `sync` first."""
        if self._is_nameless:
            linux.give_name(self.file, self._partial)  # Only a rename can replace a file.
        self.file.close()
        os.replace(self._partial, self.target)

    def close(self) -> None:
        """Throw the file away, unless it is published."""
        with suppress(OSError):  # A full disk also refuses what was still buffered.
            self.file.close()
        with suppress(OSError):
            self._partial.unlink()


@contextmanager
def atomic(path: str | os.PathLike[str], writer: int = 0) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete.

    Processes that may write one path at the same time each give another number as `writer`.
    """
    with closing(Draft(Path(path), writer)) as draft:
        yield draft.file
        draft.sync()
        draft.publish()


def can_write(path: Path) -> bool:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        return True
    return False


def digest(path: str | os.PathLike[str]) -> str | None:
    """The SHA-256 of a file, or None if it cannot be read."""
    hashed = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:
        while data := file.read(2**20):
            hashed.update(data)
        return hashed.hexdigest()
    return None


def record(**content: object) -> bytes:
    """The JSON for a checkpoint's metadata or a death record, with the format's version and the release."""
    return json.dumps({"version": METADATA_FORMAT, "release": __version__, **content}, indent=2).encode()


def write_record(path: str | os.PathLike[str], **content: object) -> None:
    with atomic(path) as file:
        file.write(record(**content))


def metadata_path(checkpoint: str | os.PathLike[str]) -> Path:
    return Path(os.fspath(checkpoint) + METADATA)


def check_metadata(checkpoint: str | os.PathLike[str]) -> None:
    path = metadata_path(checkpoint)
    if not os.path.isfile(path):
        return
    try:
        version = json.loads(path.read_bytes()).get("version")
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it to resume from the checkpoint alone.") from error
    check_format(version, METADATA_FORMAT, str(path))
