"""Saves the checkpoint of a run that stops, and tries other places if the first one fails."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import cast

import fsspec

from ...wire import earlier_runs, files
from ..progress import FitState


def check_writable(save_path: str, *, checks_urls: bool = True) -> None:
    """Raise if `save_path` cannot be written."""
    try:
        if (path := files.local_path(save_path)) is not None:
            if save_path.endswith(os.sep) or path.is_dir():
                raise IsADirectoryError("it is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        elif checks_urls:
            system, probe = fsspec.url_to_fs(f"{save_path}.{os.getpid()}.probe")
            system.pipe_file(probe, b"")
            system.rm_file(probe)
    except Exception as error:  # Each file system has errors of its own.
        raise ValueError(
            f"Resilience(save_path={save_path!r}) cannot be written: {error}. Give the path of a file, in a place "
            "where this user may write."
        ) from error


def save(
    write: Callable[[str], None],
    places: Iterator[str],
    facts: Mapping[str, object],
    state: FitState,
    failures: list[str],
) -> str | None:
    """Returns the first of the places that holds the checkpoint, and adds to `failures` for the others."""
    for path in places:
        try:
            earlier_runs.make_room(path, state.run, cast(int, facts["step"]), [state.resumed_run])
            write(path)
        except Exception as error:
            failures.append(f"flodl: this rank could not save {path}: {error!r}")
            if (local := files.local_path(path)) and local.parent.name.startswith(files.SPARE_FOLDER):
                with suppress(OSError):
                    local.parent.rmdir()
            continue
        with suppress(Exception):  # The checkpoint is good without it.
            _describe(path, files.record(kind="checkpoint", **facts))
        return path
    return None


def _describe(path: str, record: bytes) -> None:
    name = path + files.METADATA
    with files.atomic(name) if files.local_path(name) else fsspec.open(name, "wb") as file:
        file.write(record)
