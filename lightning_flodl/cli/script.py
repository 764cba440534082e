"""Finds what a rank runs: a file, a module, or a command that a package has installed, such as `chemprop`."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from ..core.errors import UsageError, quoted, shortened

# Lightning reads the Trainer's strategy from this variable, which serves a program that has no option for it.
STRATEGY_VARIABLE = "PL_TRAINER_STRATEGY"
_HEAD_BYTES = 8192
# pip and uv start a program through sh if the path of its Python is long or has a space in it.
_THROUGH_SH = re.compile(r"""#!/bin/sh\n'''exec' (.+) "\$0" "\$@"\n""")
_THROUGH_PYTHON = re.compile(r"#! *(?:\S*/env +(?:-S +)?)?(\S*python[\w.]*)\s")
_SHELL_OR_BINARY = re.compile(r"\x7fELF|#! *\S*(/|/env +)(ba|da|z)?sh\s")


def script_command(words: Sequence[str]) -> list[str]:
    """The command line of a rank. `words` are a script, a command or `-m MODULE`, and its arguments."""
    name, *arguments = words
    if name.startswith("-m"):
        _check_module(name[2:] or "".join(arguments[:1]))
    elif os.path.isfile(name):
        is_foreign = _SHELL_OR_BINARY.match(_head(name)) and not _interpreter_of(name)
        if is_foreign and not name.endswith(".py"):
            raise _not_python(name)
    else:
        name = _find_command(name)
    return [sys.executable, name, *arguments]


def is_python_command(name: str) -> bool:
    return any(_interpreter_of(path) for path in _commands_called(name))


def strategy_variable() -> dict[str, str]:
    """The variable that names the strategy, if it is set. Every host of the run needs it."""
    value = os.environ.get(STRATEGY_VARIABLE)
    return {STRATEGY_VARIABLE: value} if value else {}


def shell_line(words: Sequence[str]) -> str:
    """One of our commands as a user would type it, after the variable that names the strategy."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in strategy_variable().items()]
    return " ".join([*assignments, shlex.join(["flodl-lightning", *words])])


def _check_module(name: str) -> None:
    if name.endswith(".py") and os.path.isfile(name):
        raise UsageError(f"-m takes a module, and {quoted(name)} is a file. Leave out -m.")
    top = name.partition(".")[0]
    if top in ("", "__main__") or not (PathFinder.find_spec(top, [str(Path.cwd())]) or find_spec(top)):
        raise UsageError(
            f"-m names no module that Python finds from {Path.cwd()}: {quoted(top)}. Every host needs its own copy."
        )


def _find_command(name: str) -> str:
    if re.fullmatch(r"python[0-9.]*", name):
        raise _missing(name, f"Leave out `{name}`: the script runs under this command's own Python.")
    if name == "torchrun":
        raise UsageError("Leave out `torchrun` and its options: flodl-lightning starts the ranks itself.")
    found = _commands_called(name)
    if not found and "=" in name:
        raise _missing(
            name, "Each KEY=VALUE of the strategy needs a --set of its own, and the script's arguments come after it."
        )
    if not found:
        raise _missing(
            name,
            f"Nor is it a command of {sys.prefix} or on PATH. Give its path after the options, or install it; "
            "every host needs its own copy.",
        )
    programs = [path for path in found if _interpreter_of(path)]
    if not programs:
        raise _not_python(found[0])
    for path in programs:
        if _is_of_this_environment(path):
            return path
    raise UsageError(
        f"The command {programs[0]} belongs to another environment, that of {_interpreter_of(programs[0])}, and ranks "
        f"run under {sys.executable}. Install it here, or install lightning-flodl there and use that one."
    )


def _commands_called(name: str) -> list[str]:
    """The installed commands of this name, with this environment's own first.

    This environment's folder of commands is often not on PATH, as under ssh.
    """
    if os.sep in name:
        return []
    user_scripts = sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(), user_scripts]
    found = (shutil.which(name, path=folder) for folder in folders)
    return [os.path.abspath(path) for path in found if path]


def _head(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(_HEAD_BYTES))
    except OSError:  # A binary may be allowed to run and not to be read.
        return ""


def _interpreter_of(path: str) -> str:
    """The Python that a program's first lines name. It is empty if they name none."""
    head = _head(path)
    found = _THROUGH_SH.match(head) or _THROUGH_PYTHON.match(head)
    return found[1].strip("'\"") if found else ""


def _is_of_this_environment(path: str) -> bool:
    interpreter = Path(_interpreter_of(path))
    own = Path(sys.executable)
    if os.sep not in str(interpreter) or Path(path).resolve().parent == Path(sysconfig.get_path("scripts")).resolve():
        return True
    # The Pythons of two virtual environments may be links to one file, so their folders must be the same too.
    if interpreter.resolve() == own.resolve() and interpreter.parent.resolve() == own.parent.resolve():
        return True
    # A virtual environment may also see the packages of the Python that it was made from.
    return bool(entry_points(group="console_scripts", name=Path(path).name))


def _missing(name: str, fix: str) -> UsageError:
    return UsageError(f"The script {shortened(name)} does not exist in {Path.cwd()}. {fix}")


def _not_python(path: str) -> UsageError:
    return UsageError(
        f"{shortened(path)} is not a Python program, so it cannot be a rank. Name the Python script, the command or "
        "the -m MODULE that trains."
    )
