"""Has one living rank write a checkpoint, and writes the file whole or not at all."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from ...core.training.phase import Phase
from ...rank.cohort import CohortHandle, user_site
from ...wire import files
from .types import Checkpoint


def write_once(cohort: CohortHandle, write: Callable[[], None], tell: Callable[[], None]) -> None:
    """Rank 0 writes, and the next rank if that one dies over it. The writer then has to `tell` the coordinator."""
    if cohort.phase is Phase.WINDOW:  # No rank waits for another here, so each that asks writes its own model.
        return write()
    writer = None
    while writer not in cohort.view.members:
        writer = cohort.view.members[0]
        if cohort.leads:
            write()
            tell()
        if writer not in cohort.meet("after a save", site=user_site()):
            cohort.meet("after a save", regroup=True)


def write_whole(checkpoint: Checkpoint, path: Path) -> None:
    with files.atomic(path, dist.get_rank() if dist.is_initialized() else 0) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own.
                raise error.__context__ from None
            raise
