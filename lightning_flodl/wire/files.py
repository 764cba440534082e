"""Files that are whole or absent."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..core.version import METADATA_FORMAT, __version__, check_format


def partial_path(path: Path, writer: int = 0) -> Path:
    """Beside the target, because a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.{writer}.partial")


@contextmanager
def atomic(path: str | os.PathLike[str], writer: int = 0) -> Iterator[BinaryIO]:
    """Those that may write one file at once each give another number."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(target, writer)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def write_record(path: str | os.PathLike[str], **content: object) -> None:
    """Write a checkpoint's metadata or a death record."""
    with atomic(path) as file:
        file.write(json.dumps({"version": METADATA_FORMAT, "release": __version__, **content}, indent=2).encode())


def metadata_path(checkpoint: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(checkpoint)}.meta.json")


def check_metadata(checkpoint: str | os.PathLike[str]) -> None:
    path = metadata_path(checkpoint)
    if not path.is_file():
        return
    try:
        version = json.loads(path.read_bytes()).get("version")
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it to resume from the checkpoint alone.") from error
    check_format(version, METADATA_FORMAT, str(path))
