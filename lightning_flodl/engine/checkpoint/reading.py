"""Reads the file that a fit resumes from: a checkpoint, or a recovery file that the coordinator has written."""

import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, cast

import fsspec
import torch

from ...core.averaging.layout import Layout
from ...core.values import JsonObject
from ...rank.frozen import fingerprint
from ...rank.tensors import Tensors, views_of, walk
from ...wire import files, recovery
from ..progress import ANCHORS, KEY, Progress, decode, recovered_list
from . import held
from .types import FROZEN, MOMENTUM, RESTORED, RUN, Checkpoint, StateDict


@dataclass(frozen=True)
class Recovered:
    """Holds the recovery file at `path`: the last `average` in its `layout`, and what was `stored` beside that."""

    path: str
    layout: Layout
    stored: JsonObject
    average: torch.Tensor

    def progress(self) -> Progress:
        stored = dict(self.stored)
        stored.pop("consumed", None)  # Release 0.2.0 did not keep it up to date here.
        if stored.get(ANCHORS):
            stored[ANCHORS] = decode(stored[ANCHORS])
        progress = Progress.from_dict(stored)
        progress.drawn = recovered_list(stored)
        return progress

    def load_into(self, module: torch.nn.Module) -> StateDict:
        """Set the module to the average. Returns the entries that a checkpoint has about its model under our key."""
        restored = {spec.name for spec in self.layout.tensors}
        saved = module.state_dict().keys()
        frozen = {name: each for name, each in self.stored.get(FROZEN, {}).items() if name in saved - restored}
        if missing := {name for name, *_ in walk(module)} & saved - restored - frozen.keys():
            raise ValueError(f"The recovery file {self.path} is of another model: it has no {sorted(missing)[0]}.")
        Tensors(module, self.layout, torch.device("cpu")).copy(views_of(self.average, self.layout), out=False)
        return {MOMENTUM: self.average[self.layout.model_bytes :].clone(), RESTORED: restored, FROZEN: frozen}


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
                "them from one of the run's checkpoints before it trains."
            )


def _is_recovery(path: str | Path) -> bool:
    """What cannot be opened is for the CheckpointIO to read, or to complain of."""
    with suppress(Exception), opened(path) as file:
        return recovery.is_recovery(file)
    return False


def opened(path: str | Path) -> AbstractContextManager[BinaryIO]:
    if local := files.local_path(path):
        return open(local, "rb")
    return cast(AbstractContextManager[BinaryIO], fsspec.open(os.fspath(path), "rb"))


def read(path: str | Path, load: Callable[[str | Path], Checkpoint]) -> Checkpoint | Recovered:
    """Read a recovery file, or else `load` a checkpoint. A file that is cut short or too new is refused."""
    if is_file := files.local_path(path) is not None and os.path.isfile(path):
        files.check_metadata(path)
    if _is_recovery(path):
        with opened(path) as file:
            layout, stored, average = recovery.read(file, str(path))
        return Recovered(str(path), layout, stored, torch.from_numpy(average))
    try:
        checkpoint = load(path)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        if not is_file or zipfile.is_zipfile(path):
            raise
        raise ValueError(
            f"The checkpoint {path} is truncated, or is no checkpoint: its {os.path.getsize(path)} bytes do not end "
            "as one does. Copy it again, or resume from an earlier one."
        ) from error
    if isinstance(checkpoint, dict) and KEY in checkpoint and KEY not in checkpoint[KEY]:
        Progress.from_dict(checkpoint[KEY])  # Refuse a newer format before anything is restored.
    return checkpoint


def check_run(stored: Mapping[str, object], run: str, path: str | Path) -> None:
    if (writer := stored.get(RUN)) and writer != run:
        raise ValueError(
            f"{path} was a checkpoint of the run {run}, and the run {writer} has written over it. Give each run a "
            "place of its own, and move that file away to resume from an earlier state."
        )
