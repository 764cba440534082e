"""Saves the checkpoint of a run that stops, and tries other places if the first one fails."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress

import fsspec

from ...engine.progress import FitState
from ...wire import earlier_runs, files
from ..lightning import connectors
from ..lightning.flavor import Flavor
from ..lightning.types import Trainer
from . import saving


def check_writable(trainer: Trainer, flavor: Flavor, save_path: str) -> None:
    """Raise if `save_path` cannot be written.

    A URL is not checked under a CheckpointIO of the user's own, to which it may mean anything.
    """
    try:
        if (path := files.local_path(save_path)) is not None:
            if save_path.endswith(os.sep) or path.is_dir():
                raise IsADirectoryError("it is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        elif saving.is_stock(trainer.strategy.checkpoint_io, flavor):
            system, probe = fsspec.url_to_fs(f"{save_path}.{os.getpid()}.probe")
            system.pipe_file(probe, b"")
            system.rm_file(probe)
    except Exception as error:  # Each file system has errors of its own.
        raise ValueError(
            f"Resilience(save_path={save_path!r}) cannot be written: {error}. Give the path of a file, in a place "
            "where this user may write."
        ) from error


def save(
    trainer: Trainer, places: Iterator[str], facts: Mapping[str, object], state: FitState, failures: list[str]
) -> str | None:
    """Returns the first of the places that holds the checkpoint, and adds to `failures` for the others."""
    for path in places:
        try:
            earlier_runs.make_room(path, state.run, trainer.global_step, [state.resumed_run])
            connectors.save(trainer, connectors.SaveRequest(path, weights_only=False))
            connectors.finish_writing(trainer.strategy.checkpoint_io)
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
