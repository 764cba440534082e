"""Finds the run that `launch --resume` means, and writes the command line that resumes a run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..core.errors import UsageError
from ..wire import files
from ..wire.states import NAME, RUNS, States
from .script import shell_line

OPTION = "--resume"


def folder_of(given: str, run_dir: Path | None, script: Sequence[str]) -> Path | None:
    if not given:
        return run_dir or _newest_run_of(script)
    if (folder := files.local_path(given)) is None:
        raise UsageError(f"--resume {given} is not a local folder. Give the run's folder, as its last line printed it.")
    if run_dir is not None and run_dir.resolve() != folder.resolve():
        raise UsageError(f"--resume {given} and --run-dir {run_dir} are different folders. Give only one of them.")
    return folder


def _newest_run_of(script: Sequence[str]) -> Path | None:
    for record in sorted(RUNS.glob(f"*/{NAME}"), key=os.path.getmtime, reverse=True):
        with suppress(UsageError):
            if States.read(record.parent).script == list(script):
                return record.parent
    return None


def line(words: Sequence[str], script: Sequence[str], folder: Path) -> str:
    """The command line that resumes a run, from the `words` of the one that started it, which end with its `script`."""
    options = iter(words[: len(words) - len(script)])
    kept = []
    for word in options:
        if word == OPTION:  # With the folder that follows it, if one does.
            kept += [after for after in [next(options, "")] if after.startswith("-")]
        elif not word.startswith(f"{OPTION}="):
            kept.append(word)
    return shell_line([kept[0], OPTION, str(folder), *kept[1:], *script])
