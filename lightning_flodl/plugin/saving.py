"""Writing checkpoints: whole or not at all, by whichever rank is rank 0, with a copy at the coordinator."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from ..core.protocol.messages import Answer, Keep
from ..rank.link import Link
from ..wire import files
from .internals.flavor import Flavor

_PIECE_BYTES = 2**22


def is_local(path: Any) -> bool:
    return isinstance(path, (str, os.PathLike)) and "://" not in os.fspath(path)


def write(strategy: Any, flavor: Flavor, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
    plain = type(strategy.checkpoint_io) is flavor.get("plugins.io:TorchCheckpointIO")
    if not (plain and is_local(path) and storage_options is None):
        strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        return
    # Lightning drafts the file in the temporary folder, and a move from another file system is not atomic.
    with files.atomic(Path(path).expanduser()) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
                raise error.__context__ from None
            raise


def copy_to_coordinator(link: Link, path: Any, *, shutdown: bool = False) -> str | None:
    """Returns where the copy is. Each piece is answered, which bounds the memory that it takes on the way."""
    if not is_local(path) or not os.path.isfile(path):
        return None
    size, kept = os.path.getsize(path), None
    with open(path, "rb") as file:
        for offset in range(0, size, _PIECE_BYTES):
            link.send(Keep(Path(path).name, offset, file.read(_PIECE_BYTES), offset + _PIECE_BYTES >= size, shutdown))
            if (kept := link.wait(Answer).value) is None:
                return None
    return kept.decode() if kept else None


def remove_copy(link: Link, path: Any) -> None:
    link.send(Keep(Path(path).name, -1, b"", True))
    link.wait(Answer)
