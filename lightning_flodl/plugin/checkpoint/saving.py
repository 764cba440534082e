"""Writes a checkpoint through the Trainer's CheckpointIO, or whole or not at all if that is Lightning's own."""

from typing import cast

from ...engine.checkpoint import writing
from ...engine.checkpoint.types import Checkpoint, FilePath
from ...wire import files
from ..lightning.flavor import Flavor
from ..lightning.types import CheckpointIO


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
    writing.write_whole(checkpoint, local)  # Lightning drafts the file elsewhere, and its move may not be atomic.
