"""Adapts a `Cohort` to a Fabric script, which saves a state of its own choice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.wrappers import _FabricDataLoader
from torch.optim import Optimizer
from typing_extensions import override

from ..engine.checkpoint.types import Checkpoint
from ..engine.progress import KEY
from ..loop import checkpoints
from ..loop.calls import Feed
from ..loop.checkpoints import Saved
from ..loop.cohort import Cohort


class FabricCohort(Cohort):
    """A `Cohort` whose devices Fabric chooses, and whose files are Fabric's."""

    @property
    def is_open(self) -> bool:
        return self._is_open

    def use_devices(self, devices: list[torch.device]) -> None:
        self._options = replace(self._options, devices=devices)

    def watch_ranks(self, on_new_view: Callable[[], None]) -> None:
        """`on_new_view` is called now, and whenever ranks have come or gone."""
        self._block.session.cohort.watchers.append(on_new_view)
        on_new_view()

    def close(self, error: BaseException | None) -> None:
        self._close(error)

    @override
    def _feed(self, loader: object) -> Feed:
        """A loader from `fabric.setup_dataloaders` wraps the real one, and moves its batches to the device."""
        if not isinstance(loader, _FabricDataLoader):
            return Feed(loader)
        feed = Feed(loader._dataloader, is_scripts_own=False)
        if loader.device is None:
            return feed
        return replace(feed, convert=partial(move_data_to_device, device=loader.device))

    def save_with(self, path: str, write: Callable[[Checkpoint], None], optimizers: list[Optimizer]) -> None:
        """Have rank 0 `write` the script's own state, together with the entries that this passes to it.

        If that state has all of the `optimizers`, those entries let training go on from the file. Their tensors share
        the state's storage, and so take no further room.
        """
        block = self._block
        known = block.calls.objects.optimizers
        is_whole = bool(known) and all(any(each is given for given in optimizers) for each in known)
        block.files.save(path, lambda: write({KEY: block.files.checkpoint()} if is_whole else {}), is_whole=is_whole)

    def read_with(self, path: str, load: Callable[[str | Path], Checkpoint], *, continues: bool) -> Checkpoint:
        """Give every rank what rank 0 can `load` from this path. If it `continues`, training goes on from it."""
        block = self._block
        block.files.may_load()
        checkpoint = checkpoints.read_everywhere(block.session.cohort, block.calls.objects, path, load)
        own = checkpoint.pop(KEY, None) if isinstance(checkpoint, dict) else None
        if own is not None and KEY not in own:
            raise ValueError(f"{path} was not written by fabric.save. Load it with fabric.strategy.cohort.load.")
        if own is not None and continues and not block.calls.is_catching_up:
            saved = Saved.of(own, path, is_own=False, weights_only=True)
            saved.note_changes(block.calls.objects)
            block.files.continue_from(saved)
        return checkpoint
