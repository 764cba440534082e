"""Builds the checkpoints of a loop of the user's own, and reads them back.

Beside the objects' own states, such a file has under our key all that is needed to go on from it.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import fsspec
import torch

from ..core.protocol import messages
from ..core.version import LOOP_FORMAT, check_format
from ..engine.checkpoint import copies, loading, reading, values, writing
from ..engine.checkpoint.reading import Loaded, Recovered
from ..engine.checkpoint.types import FIT, FROZEN, RUN, Checkpoint, StateDict
from ..engine.model.model import CohortModel
from ..engine.model.moments import Moments
from ..engine.progress import KEY, FitState, Progress, decode, encode
from ..rank.cohort import CohortHandle
from ..wire import files, stamps
from .objects import MOST_BYTES, Objects
from .position import Mark, Position

LOOP = "loop"
_RECOVERED = "recovered"
log = logging.getLogger(__name__)


def build(objects: Objects, state: FitState, outer: StateDict, mark: Mark | None, *, is_after_span: bool) -> Checkpoint:
    """A checkpoint of the objects as they are. Training stands at the `mark`, or has not begun.

    If the script saves in its code after a span, `load` goes on with the next span. `--resume` runs that code again,
    from the state that the mark has.
    """
    loop = {"version": LOOP_FORMAT, "rest": objects.rest(), "moments": objects.moments()}
    progress = Progress(**vars(state.basis)) if mark is None else mark.progress
    if mark is not None and is_after_span:
        loop["position"] = asdict(replace(mark.position, is_over=True, is_last=False))
        loop["before"] = {"position": asdict(mark.position), "rest": mark.rest}
    elif mark is not None:
        loop["position"] = asdict(mark.position)
    stamp = stamps.Stamp(state.fit).text(state.run)
    own = progress.to_dict() | outer | {RUN: state.run, FIT: state.fit, stamps.KEY: stamp, LOOP: loop}
    return objects.states() | {"step": progress.step, "epoch": progress.epoch, KEY: own}


def write(checkpoint: Checkpoint, path: str) -> None:
    if (local := files.local_path(path)) is not None:
        writing.write_whole(checkpoint, local)
        return
    with fsspec.open(path, "wb") as file:
        torch.save(checkpoint, file)


def for_recovery(mark: Mark, model: CohortModel) -> messages.Progress:
    """What the coordinator writes into a recovery file, beside the average. A dict that is large is left out."""
    dicts = [each if values.size_of(each) <= MOST_BYTES else None for each in mark.rest["dicts"]]
    loop = {"version": LOOP_FORMAT, "position": asdict(mark.position), "rest": mark.rest | {"dicts": dicts}}
    return replace(mark.progress).to_dict() | {FROZEN: model.frozen.prints, LOOP: encode(loop)}


def read_everywhere(
    cohort: CohortHandle, objects: Objects, path: str, load: Callable[[str | Path], Checkpoint]
) -> Checkpoint:
    """Give every rank what rank 0 has at this path. A rank 0 that lacks the file may find it at the coordinator."""
    local = files.local_path(path)
    cohort.meet("before loading a checkpoint", regroup=True)  # Rank 0 may still be writing it.
    if cohort.leads and local is not None and not local.exists() and not cohort.alone:
        with suppress(OSError):
            copies.fetch(cohort.link, path, local)
    cohort.meet("after looking for a checkpoint")

    def read(name: str | Path) -> Checkpoint:
        found = reading.read(name, load)
        return {_RECOVERED: found} if isinstance(found, Recovered) else found

    return loading.load_everywhere(cohort, objects.modules, path, read)


def load_file(path: str | Path, *, weights_only: bool) -> Checkpoint:
    with reading.opened(path) as file:
        checkpoint: Checkpoint = torch.load(file, "cpu", weights_only=weights_only)
    return checkpoint


@dataclass
class Saved:
    """Holds a state that has been read from the file at `path`. It has no `position` if training had not begun.

    `stored` has our own entries of the file. A file that the coordinator has written is `recovered`, and has neither
    moments nor the state of large objects.
    """

    path: str
    progress: Progress
    position: Position | None
    rest: StateDict
    stored: StateDict
    moments: Sequence[Moments] = ()
    modules: Sequence[StateDict] = ()
    others: Sequence[StateDict] = ()
    recovered: Recovered | None = None
    loaded: Loaded = field(default_factory=Loaded)

    @classmethod
    def read(cls, cohort: CohortHandle, objects: Objects, path: str, *, is_own: bool, weights_only: bool) -> "Saved":
        """The state `is_own` if `--resume` has chosen it. A file from after a span then goes back to its end."""
        checkpoint = read_everywhere(cohort, objects, path, partial(load_file, weights_only=weights_only))
        return cls.of(checkpoint, path, is_own=is_own, weights_only=weights_only)

    @classmethod
    def of(cls, checkpoint: Checkpoint, path: str, *, is_own: bool, weights_only: bool) -> "Saved":
        checkpoint = checkpoint if isinstance(checkpoint, dict) else {}
        if KEY in checkpoint.get(KEY, ()):  # Fabric's file has ours inside it.
            checkpoint = checkpoint[KEY]
        recovered: Recovered | None = checkpoint.get(_RECOVERED)
        stored = recovered.stored if recovered else checkpoint.get(KEY, {})
        if LOOP not in stored:
            raise ValueError(
                f"{path} was not written by a Cohort. To start from its weights, read it with torch.load, and call "
                "the model's load_state_dict before train()."
            )
        loop: StateDict = decode(stored[LOOP], trusted=not weights_only) if recovered else stored[LOOP]
        check_format(loop.get("version"), LOOP_FORMAT, f"The checkpoint {path}")
        point = loop.get("before", loop) if is_own else loop
        position = Position(**point["position"]) if "position" in point else None
        if recovered:
            return cls(path, recovered.progress(), position, point["rest"], stored, recovered=recovered)
        progress = Progress.from_dict(stored)
        modules = checkpoint.get("modules", ())
        return cls(path, progress, position, point["rest"], stored, loop["moments"], modules, checkpoint["others"])

    def note_changes(self, objects: Objects) -> None:
        """Note the tensors that loading will change. The script would not build those again, so they are not frozen."""
        states = {f"{at}.{name}": each for at, state in enumerate(self.modules) for name, each in state.items()}
        changed = Loaded.of({"state_dict": states}, objects.modules, self.path).changed
        self.loaded = Loaded(self.loaded.changed | changed)

    def load_modules(self, objects: Objects) -> None:
        if self.recovered is not None:
            self.stored = self.stored | self.recovered.load_into(objects.modules)
            self.loaded = Loaded.of({KEY: self.stored}, objects.modules, self.path)
            return
        self.note_changes(objects)
        for module, state in zip(objects.modules, self.modules, strict=False):
            module.load_state_dict(state)

    def load_into(self, objects: Objects) -> None:
        counts = self.rest["counts"]
        if other := [kind for kind, count in objects.counts().items() if count != counts[kind]]:
            raise ValueError(
                f"{self.path} has the state of {counts[other[0]]} {other[0]}, and setup was given "
                f"{objects.counts()[other[0]]}. Give it the same objects in the same order, before you load."
            )
        self.load_modules(objects)
        objects.load_others(self.others)
        objects.load_rest(self.rest, self.moments)
        if self.recovered is not None and None in (*self.rest["dicts"], *self.rest["others"]):
            log.warning(
                "flodl: a recovery file has no room for a dict or an object of over 1 MiB, which starts afresh."
            )
