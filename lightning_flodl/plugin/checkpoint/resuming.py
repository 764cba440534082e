"""Reads checkpoints, including recovery files and those that DDP wrote."""

import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, cast

import fsspec
import torch

from ...core.pacing.ledger import LedgerState
from ...engine.checkpoint import held
from ...engine.checkpoint.types import Checkpoint
from ...engine.model.model import MOMENTUM
from ...engine.progress import ANCHORS, KEY, Progress, decode, recovered_list
from ...rank.frozen import fingerprint
from ...rank.tensors import Tensors, views_of, walk
from ...wire import files, recovery
from ..lightning.connectors import blank_checkpoint, stock_position
from ..lightning.flavor import Flavor
from ..lightning.types import Trainer
from . import restart
from .schedule import Schedule

REPLAY = "replay"
RUN = "run"
FROZEN = "frozen"
RESTORED = "restored"
# In a recovery file: the boundary that its segment leads to.
BOUNDARY = "boundary"


@dataclass(frozen=True)
class Loaded:
    """Records what a loaded checkpoint means for the module's tensors.

    `changed` names the tensors that the checkpoint has changed. `frozen` has the fingerprints of those that a recovery
    file left out.
    """

    changed: frozenset[str] = frozenset()
    frozen: Mapping[str, str] = field(default_factory=dict)
    path: str = ""

    @classmethod
    def of(cls, checkpoint: Checkpoint, module: torch.nn.Module, path: str | Path) -> "Loaded":
        """Compare a checkpoint with the module. Call this before the module gets the checkpoint's state."""
        if RESTORED in (stored := checkpoint.get(KEY, {})):
            return cls(frozenset(stored[RESTORED]), stored[FROZEN], str(path))
        prints = held.prints_of(checkpoint)
        return cls(frozenset(prints.keys() - held.matching(module, prints)))

    def check_frozen(self, module: torch.nn.Module) -> None:
        """Raise if the frozen tensors are not those that the run had. Call this once the module has its precision."""
        tensors = {name: tensor for name, tensor, *_ in walk(module) if name in self.frozen}
        if other := [name for name, tensor in tensors.items() if fingerprint(tensor) != self.frozen[name]]:
            raise ValueError(
                f"The recovery file {self.path} leaves out the frozen tensors, and {len(other)} of them, such as "
                f"{other[0]}, are not what the run had. Have the script build or load them as it did then, or load "
                "them from one of the run's checkpoints before `fit`."
            )


def _is_recovery(path: str | Path) -> bool:
    """What cannot be opened is for the CheckpointIO to read, or to complain of."""
    with suppress(Exception), _opened(path) as file:
        return recovery.is_recovery(file)
    return False


def _opened(path: str | Path) -> AbstractContextManager[BinaryIO]:
    if local := files.local_path(path):
        return open(local, "rb")
    return cast(AbstractContextManager[BinaryIO], fsspec.open(os.fspath(path), "rb"))


def load(trainer: Trainer, flavor: Flavor, stock: Callable[[str | Path], Checkpoint], path: str | Path) -> Checkpoint:
    if is_file := files.local_path(path) is not None and os.path.isfile(path):
        files.check_metadata(path)
    if _is_recovery(path):
        return _from_recovery(trainer, flavor, path)
    try:
        checkpoint = stock(path)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        if not is_file or zipfile.is_zipfile(path):
            raise
        raise ValueError(
            f"The checkpoint {path} is truncated, or is no checkpoint: its {os.path.getsize(path)} bytes do not end "
            "as one does. Copy it again, or resume from an earlier one."
        ) from error
    if KEY in checkpoint:
        Progress.from_dict(checkpoint[KEY])  # Refuse a newer format before anything is restored.
    return checkpoint


def check_run(stored: Mapping[str, object], run: str, path: str | Path) -> None:
    if (writer := stored.get(RUN)) and writer != run:
        raise ValueError(
            f"{path} was a checkpoint of the run {run}, and the run {writer} has written over it. Give each run a "
            "place of its own, and move that file away to resume from an earlier state."
        )


def _from_recovery(trainer: Trainer, flavor: Flavor, path: str | Path) -> Checkpoint:
    with _opened(path) as file:
        layout, stored, average = recovery.read(file, str(path))
    module = trainer.lightning_module
    flat = torch.from_numpy(average)
    restored = {spec.name for spec in layout.tensors}
    saved = module.state_dict().keys()
    frozen = {name: each for name, each in stored.get(FROZEN, {}).items() if name in saved - restored}
    if missing := {name for name, *_ in walk(module)} & saved - restored - frozen.keys():
        raise ValueError(f"The recovery file {path} is of another model: it has no {sorted(missing)[0]}.")
    Tensors(module, layout, torch.device("cpu")).copy(views_of(flat, layout), out=False)
    stored.pop("consumed", None)  # Release 0.2.0 did not keep it up to date here.
    progress = Progress.from_dict(stored | ({ANCHORS: decode(stored[ANCHORS])} if stored.get(ANCHORS) else {}))
    schedule = Schedule.of(stored, progress)
    steps = stored["global_step"] - progress.first_step
    progress = replace(progress, scheduled=progress.tick, counts=(steps,) if progress.tallies else ())
    progress.drawn = recovered_list(stored)
    state = progress.to_dict() | {MOMENTUM: flat[layout.model_bytes :].clone(), REPLAY: schedule}
    state |= {RESTORED: restored, FROZEN: frozen}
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
