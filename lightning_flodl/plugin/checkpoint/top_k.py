"""Squares what a ModelCheckpoint remembers with the files that there are, when a fit is resumed.

The run may have gone on after the state was taken. It may then have deleted files that the state names, and written
others that the resumed fit will write again.
"""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import fsspec

from ...engine.checkpoint.types import StateDict
from ...wire import files, stamps
from ..lightning.callbacks import Callbacks

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
log = logging.getLogger(__name__)


def _exists(path: str) -> bool:
    system, name = fsspec.url_to_fs(path)
    return bool(system.exists(name))


def _place(path: str) -> str:
    """One spelling for all of a file's names. A link is a file of its own."""
    local = files.local_path(path)
    return path if local is None else str(local.parent.resolve() / local.name)


@dataclass
class Leftovers:
    """Recognizes the checkpoint files that an earlier process wrote beyond the state that is being resumed.

    They are those that this `fit` of the `run` wrote from `first_step` on, in a process that is gone.
    """

    callbacks: Callbacks
    run: str
    fit: int
    first_step: int

    def step_of(self, path: str) -> int | None:
        """The step at which a leftover file was written, or None if the file is no leftover."""
        if _place(path) in map(_place, {*self.callbacks.saved, *self.callbacks.kept_checkpoints()}):
            return None
        stamp = stamps.read(path, self.run)
        if stamp is None or stamp.fit != self.fit or stamp.step is None or stamp.step < self.first_step:
            return None
        return stamp.step

    def __contains__(self, path: str) -> bool:
        return self.step_of(path) is not None

    def remove_replaced(self) -> None:
        """Delete the leftovers of a boundary that has just been run again.

        The boundary's new files have not overwritten them if their scores, and so their names, differ this time.
        """
        strategy = self.callbacks.trainer.strategy
        for folder in filter(None, {files.local_path(os.path.dirname(path)) for path in self.callbacks.saved}):
            for path in folder.iterdir():
                if path.is_file() and not path.is_symlink() and self.step_of(str(path)) == self.first_step:
                    strategy.remove_checkpoint(str(path))


def _named(state: StateDict) -> list[str]:
    paths = [*state.get("best_k_models", ()), state.get("best_model_path"), state.get("last_model_path")]
    return list(dict.fromkeys(filter(None, paths)))


def _holds_any(paths: Iterable[str], run: str) -> bool:
    return any(stamps.read(path, run) for path in paths)


def moved(path: str, old: str, new: str) -> str:
    return new + path.removeprefix(old) if path and path.startswith(old) else path


def in_folder(state: StateDict, folder: str, run: str) -> StateDict:
    """A ModelCheckpoint's state, with its paths moved to the `folder` that the script now gives it.

    The state keeps its old folder if only that one has the run's files.
    """
    old = state.get("dirpath")
    if not old or old == folder:
        return state
    is_in_new = _holds_any((moved(path, old, folder) for path in _named(state)), run)
    if not is_in_new and any(map(_exists, _named(state))):
        return state
    paths = {name: moved(state[name], old, folder) for name in _PATHS if name in state}
    best = {moved(path, old, folder): score for path, score in state.get("best_k_models", {}).items()}
    return state | paths | {"dirpath": folder, "best_k_models": best}


def put_back(state: StateDict, fit: int) -> None:
    for path in _named(state):
        stamps.put_back(path, fit)


def without_missing(state: StateDict, mode: str, fetch: Callable[[str], bool]) -> StateDict:
    """A ModelCheckpoint's state, less the best files that are gone and cannot be fetched.

    A file that is gone made way for a better one, which the resumed fit will write again. So the fit ends with the same
    files, and "best" names one that exists also if its scores turn out otherwise.
    """
    missing = [path for path in _named(state) if not _exists(path) and not fetch(path)]
    if not set(missing) - {state.get("last_model_path")}:
        return state
    log.info("flodl: these checkpoints are gone, and no longer count among the best: %s", ", ".join(missing))
    scores = {path: score for path, score in state.get("best_k_models", {}).items() if path not in missing}
    best = (min if mode == "min" else max)(scores, key=scores.__getitem__, default="")
    return state | {
        "best_k_models": scores,
        "best_model_path": best,
        "best_model_score": scores.get(best),
        "kth_best_model_path": "",
    }
