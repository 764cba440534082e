"""Writes a checkpoint whole or not at all, on whichever rank is rank 0."""

from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist

from ...core.training.phase import Phase
from ...rank.cohort import Cohort, Record, user_site
from ...wire import files
from ..lightning.connectors import Checkpoint, FilePath
from ..lightning.flavor import Flavor
from ..lightning.types import CheckpointIO


class CheckpointWritten(Record):
    """Marks the ranks' meeting after a save. If the writer is among the living there, the file has been written."""


def is_stock(plugin: CheckpointIO, flavor: Flavor) -> bool:
    return type(plugin) is flavor.get("plugins.io:TorchCheckpointIO")


def writes_files(plugin: CheckpointIO, flavor: Flavor) -> bool:
    """Whether a checkpoint's path is known to name its file. A plugin of the user's own may keep it anywhere."""
    if type(plugin) is flavor.get("plugins.io:AsyncCheckpointIO"):
        plugin = vars(plugin)["_checkpoint_io"]
    return is_stock(plugin, flavor)


def write(plugin: CheckpointIO, flavor: Flavor, checkpoint: Checkpoint, path: FilePath, options: object) -> None:
    if not is_stock(plugin, flavor) or (local := files.local_path(path)) is None or options is not None:
        plugin.save_checkpoint(checkpoint, cast(str, path), storage_options=options)
        return
    # Lightning drafts the file in the temporary folder, and a move from another file system is not atomic.
    with files.atomic(local, dist.get_rank() if dist.is_initialized() else 0) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
                raise error.__context__ from None
            raise


def write_once(cohort: Cohort, write: Callable[[], None], tell: Callable[[], None]) -> None:
    """Rank 0 writes, and the next rank if that one dies over it. The writer then has to `tell` the coordinator."""
    if cohort.phase is Phase.WINDOW:  # No rank waits for another here, so each that asks writes its own model.
        return write()
    writer = None
    while writer not in cohort.view.members:
        writer = cohort.view.members[0]
        if cohort.leads:
            write()
            tell()
        if writer not in cohort.exchange(CheckpointWritten(), site=user_site()):
            cohort.exchange(CheckpointWritten(), regroup=True)
