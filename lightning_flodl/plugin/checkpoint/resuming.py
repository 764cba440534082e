"""Reads checkpoints, including recovery files and those that DDP wrote."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...core.pacing.ledger import LedgerState
from ...engine.checkpoint import reading
from ...engine.checkpoint.reading import Recovered
from ...engine.checkpoint.types import Checkpoint
from ...engine.progress import KEY, Progress
from ..lightning.connectors import blank_checkpoint, stock_position
from ..lightning.flavor import Flavor
from ..lightning.types import Trainer
from . import restart
from .schedule import Schedule

REPLAY = "replay"
# In a recovery file: the boundary that its segment leads to.
BOUNDARY = "boundary"


def load(trainer: Trainer, flavor: Flavor, stock: Callable[[str | Path], Checkpoint], path: str | Path) -> Checkpoint:
    found = reading.read(path, stock)
    return _from_recovery(trainer, flavor, found) if isinstance(found, Recovered) else found


def _from_recovery(trainer: Trainer, flavor: Flavor, recovered: Recovered) -> Checkpoint:
    stored = recovered.stored
    state = recovered.load_into(trainer.lightning_module)
    progress = recovered.progress()
    schedule = Schedule.of(stored, progress)
    steps = stored["global_step"] - progress.first_step
    progress.scheduled = progress.tick
    progress.counts = (steps,) if progress.tallies else ()
    state |= progress.to_dict() | {REPLAY: schedule}
    state |= {name: stored[name] for name in (restart.KEY, BOUNDARY) if name in stored}
    facts = {"epoch": progress.epoch, "global_step": stored["global_step"], KEY: state}
    return blank_checkpoint(trainer, flavor) | facts


def position(checkpoint: Checkpoint, blank: Progress) -> tuple[int, Progress | None]:
    """The epoch to go on with, and the place within it, if it has begun. DDP's place is a prefix of the list."""
    epoch, within, batches, total_batches, logged = stock_position(checkpoint)
    if KEY in checkpoint:
        progress = Progress.from_dict(checkpoint[KEY])
        if not progress.finished or (within and epoch == progress.epoch) or checkpoint[KEY].get(REPLAY):
            return progress.epoch, progress
        return progress.epoch + 1, None
    if not within:
        return epoch, None
    counters = {"first_step": checkpoint["global_step"], "first_batch": total_batches - batches, "first_logged": logged}
    return epoch, replace(blank, epoch=epoch, accumulate=0, validated=batches, **counters)


def adopt_ddp_position(progress: Progress, trainer: Trainer) -> None:
    """Complete a place that came from DDP, now that the accumulation is known.

    Until then, `first_step` and `first_logged` hold the checkpoint's latest counts, not those of the epoch's start.
    """
    done = progress.validated
    accumulate = trainer.accumulate_grad_batches
    progress.accumulate = accumulate
    progress.finished = done >= trainer.num_training_batches
    progress.tick = progress.scheduled = -(-done // accumulate) if progress.finished else done // accumulate
    if trainer.lightning_module.automatic_optimization:
        progress.first_step -= progress.tick
    progress.first_logged = max(0, progress.first_logged - progress.tick)
    progress.ledger = LedgerState(progress.tick * progress.nominal, progress.tick * progress.nominal)
