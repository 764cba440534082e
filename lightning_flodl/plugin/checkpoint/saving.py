"""Writing checkpoints: whole or not at all, by whichever rank is rank 0, with a copy at the coordinator."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

from ...core.protocol import states
from ...core.protocol.messages import Keep
from ...core.training.phase import Phase
from ...rank.cohort import Cohort, Record, user_site
from ...rank.link import Link
from ...wire import files
from ..lightning.connectors import Checkpoint, FilePath
from ..lightning.flavor import Flavor
from ..lightning.types import CheckpointIO

_PIECE_BYTES = 2**22


class CheckpointWritten(Record):
    """Whether the writer is among the living here tells whether the file is there."""


def is_local(path: object) -> bool:
    return isinstance(path, (str, os.PathLike)) and "://" not in os.fspath(path)


def write(plugin: CheckpointIO, flavor: Flavor, checkpoint: Checkpoint, path: FilePath, options: object) -> None:
    plain = type(plugin) is flavor.get("plugins.io:TorchCheckpointIO")
    if not (plain and is_local(path) and options is None):
        plugin.save_checkpoint(checkpoint, cast(str, path), storage_options=options)
        return
    # Lightning drafts the file in the temporary folder, and a move from another file system is not atomic.
    with files.atomic(Path(path).expanduser(), dist.get_rank() if dist.is_initialized() else 0) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
                raise error.__context__ from None
            raise


def write_once(cohort: Cohort, write: Callable[[], None], copied: FilePath | None) -> None:
    """Rank 0 writes, and the next rank if that one dies over it. The file `copied` then goes to the coordinator."""
    if cohort.phase is Phase.WINDOW:  # No rank waits for another here, so each that asks writes its own model.
        return write()
    writer = None
    while writer not in cohort.view.members:
        writer = cohort.view.members[0]
        if cohort.leads:
            write()
        if cohort.leads and copied is not None:
            copy_to_coordinator(cohort.link, copied)
        if writer not in cohort.exchange(CheckpointWritten(), site=user_site()):
            cohort.exchange(CheckpointWritten(), regroup=True)


def copy_to_coordinator(link: Link, path: FilePath, *, shutdown: bool = False) -> str | None:
    """Returns where the copy is. Each piece is answered, which bounds the memory that it takes on the way."""
    if not is_local(path) or not os.path.isfile(path):
        return None
    size, kept = os.path.getsize(path), None
    with open(path, "rb") as file:
        for offset in range(0, size, _PIECE_BYTES):
            data, last = file.read(_PIECE_BYTES), offset + _PIECE_BYTES >= size
            link.send(Keep(name=Path(path).name, offset=offset, data=data, last=last, shutdown=shutdown))
            if (kept := link.wait(states.ASKING).value) is None:
                return None
    return kept.decode() if kept else None


def remove_copy(link: Link, path: FilePath) -> None:
    link.send(Keep(name=Path(path).name, offset=-1, data=b"", last=True))
    link.wait(states.ASKING)
