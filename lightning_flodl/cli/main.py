"""The commands of `flodl-lightning` and their options."""

import argparse
import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..core.cohort.membership import START_RULES
from ..core.errors import UsageError, harmless, quoted, shortened
from ..core.options import MOST_COUNT, MOST_RANKS, MOST_RANKS_PER_HOST, MOST_SECONDS, suggest
from ..core.values import Number, Whole
from ..core.version import __version__
from ..sidecar.config import DEFAULT_PORT, LOG_FORMAT, PROBE
from ..wire import files, linux, output, states
from . import parsing, resume, script
from .console import say

# No error of ours comes near it but by the paths and the words that it repeats.
MOST_ERROR_CHARACTERS = 1500


def _number(kind: Number | Whole) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            return kind.read(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{quoted(text)} is not valid: use {kind}") from None

    return parse


def _path(text: str) -> Path:
    """A shell leaves the `~` in `--secret-file=~/secret`."""
    if not text or any(len(os.fsencode(part)) > 255 for part in text.split("/")) or len(os.fsencode(text)) > 4000:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not valid: it is empty, or too long for a path")
    return Path(os.path.expanduser(text))


def _folder(text: str) -> Path:
    if (path := files.local_path(text)) is None:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not valid: use the path of a local folder")
    return _path(str(path))


def _resumed(text: str) -> str:
    """Empty where `--resume` names no folder."""
    if text:
        _path(text)
    return text


def _checked(read: Callable[[str, str], str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        try:
            return read(text, "")
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error).strip()) from None

    return parse


def _bind(text: str, source: str) -> str:
    return text if text == "*" else parsing.host_alone(text, source)


def _option(text: str, kind: Number | Whole | None = None, **settings: object) -> dict[str, Any]:
    """The help text goes on with the range and the default."""
    text, _, default = text.removesuffix(")").partition(" (default: ")
    default = default or "%(default)s" * ("default" in settings)
    typed = {"type": _number(kind)} if kind else {}
    return {"help": text + f": {kind}" * bool(kind) + f" (default: {default})" * bool(default), **typed, **settings}


_RANKS = Whole(1, MOST_RANKS)
ARGUMENTS = {
    "address": _option(
        "the address that `launch` printed, or the URL of its live page; write an IPv6 address as [::1]:1337",
        metavar="HOST:PORT",
    ),
    "script": _option(
        "the training script, an installed Python command or -m MODULE, and its own arguments; -- may come before it",
        nargs="*",
        metavar="SCRIPT",
    ),
    "run_dir": _option("the run's folder, which holds windows.jsonl", type=_path),
    "--devices": _option(
        f"the devices that train on this host, up to {MOST_RANKS_PER_HOST}: a count, or a list such as 0,2 or "
        "cuda:0,cpu "
        "(default: every GPU, or one CPU rank)",
        default="auto",
    ),
    "--micro-batch": _option(
        "the most samples that this host's ranks step at once, or a list with a size for each rank, such as none,4 "
        "(default: the script's)",
        metavar="N",
    ),
    "--set": _option(
        "an option of the strategy, such as mode=cpu_async or pacing.window=20, which wins over the script on every "
        "host; repeat it for more",
        action="append",
        metavar="KEY=VALUE",
    ),
    "--bind": _option(
        "the address to listen on (default: all, of IPv4 and IPv6)",
        type=_checked(_bind),
        default="*",
        metavar="ADDRESS",
    ),
    "--port": _option("the port to listen on, or 0 for any free one", Whole(0, 65535), default=DEFAULT_PORT),
    "--min-ranks": _option("the fewest ranks to start with", _RANKS, default=1, metavar="N"),
    "--target-ranks": _option(
        "start as soon as this many have joined (default: the minimum, with every listed host)", _RANKS, metavar="N"
    ),
    "--join-timeout": _option(
        "how long `launch` waits for ranks to join, and `join` for `launch` to answer",
        Number(0.001, MOST_SECONDS),
        default=300,
        metavar="SECONDS",
    ),
    "--start": _option(
        "when to begin: auto begins once --target-ranks have joined, or after --join-timeout if --min-ranks have; "
        "manual waits for the command `start`, however long; hybrid takes whichever comes first",
        choices=START_RULES,
        default="auto",
    ),
    "--run-dir": _option(
        "where the record, the secret and copies of other hosts' checkpoints go, for one run at a time "
        "(default: a new folder under ./elche)",
        type=_folder,
        metavar="DIR",
    ),
    "--resume": _option(
        "go on from the newest good state of that run, or afresh if it has none (default: --run-dir, or this script's "
        "last run under ./elche)",
        nargs="?",
        const="",
        type=_resumed,
        metavar="RUN_DIR",
    ),
    "--resume-timeout": _option(
        "how long `--resume` waits for the hosts that the run had, since one of them may hold a newer state",
        Number(0, MOST_SECONDS),
        default=120,
        metavar="SECONDS",
    ),
    "--secret-file": _option(
        "the run's secret, as UTF-8 text; `launch` creates the file if it is missing "
        "(default: FLODL_SECRET, or else `launch` makes one)",
        type=_path,
        metavar="FILE",
    ),
    "--cluster": _option("a cluster file, which lists hosts to start over ssh", type=_path, metavar="FILE"),
    "--max-restarts": _option(
        "how often this host, and each host of the cluster file, restarts a crashed rank",
        Whole(0, MOST_COUNT),
        default=0,
        metavar="N",
    ),
    "--persist": _option(
        "when the run ends or the link is lost, try again until stopped; the secret file is read for each try, so "
        "give `launch` a --secret-file too",
        action="store_true",
    ),
    "--name": _option("what to call this host (default: its host name)", type=_checked(parsing.host_name)),
    "--json": _option("print JSON", action="store_true"),
    "--watch": _option("print the status every second until the run ends", action="store_true"),
    "--output": _option("the page to write (default: RUN_DIR/report.html)", type=_path, metavar="FILE"),
    "--batches": _option("how many batches the fast rank alone trains on", Whole(2, 10**6), default=6500),
    # These two are how `launch` and `doctor` call themselves on a listed host.
    "--listed": _option(argparse.SUPPRESS, action="store_true"),
    "--reach": _option(argparse.SUPPRESS),
}

COMMANDS = {
    "launch": (
        "launch:run",
        "start a run that other hosts can join, and train on this host too unless --devices is 0",
        "--devices --micro-batch --bind --port --min-ranks --target-ranks --join-timeout --start --run-dir --resume "
        "--resume-timeout --secret-file --cluster --max-restarts --set script",
    ),
    "probe": (
        "probe:run",
        "run a script for some seconds on every device, and say which machines pay and how to launch it",
        "--devices --micro-batch --bind --port --min-ranks --target-ranks --join-timeout --secret-file --cluster --set "
        "--json script",
    ),
    "join": (
        "join:run",
        "add this host to a run, before or during training",
        "address --secret-file --devices --micro-batch --name --join-timeout --max-restarts --persist --listed script",
    ),
    "status": (
        "remote:status",
        "show a run's hosts, ranks, speeds and shares; without the secret, show only its phase",
        "address --secret-file --json --watch",
    ),
    "start": ("remote:control", "begin a run that is waiting for this command", "address --secret-file"),
    "stop": ("remote:control", "save a checkpoint and end a run", "address --secret-file"),
    "doctor": (
        "doctor:run",
        "check that this host, and those of a cluster file, can train",
        "--cluster --devices --bind --port --reach",
    ),
    "report": ("report:run", "write a run's record as one HTML file", "run_dir --output"),
    "demo": ("demo:run", "compare El Che with DDP and with the fast rank alone", "--batches"),
}


def _brief(error: object) -> str:
    return harmless(shortened(str(error), MOST_ERROR_CHARACTERS))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_brief(message)}\nSee `{self.prog} --help`.\n")

    def _print_message(self, message: str, file: Any = None) -> None:
        say(message.removesuffix("\n"), file)


def parser() -> argparse.ArgumentParser:
    purpose = "Train with Lightning on hardware that does not match."
    top = _Parser(prog="flodl-lightning", description=purpose)
    top.add_argument("--version", action="version", version=f"lightning-flodl {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary, arguments) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for argument in arguments.split():
            command.add_argument(argument, **ARGUMENTS[argument])
    return top


def _is_script(word: str) -> bool:
    """Whether the word after `--resume` is the script, as in `--resume train.py`, and not a run's folder."""
    if os.path.isfile(word):
        return True
    return not os.path.exists(os.path.join(word, states.NAME)) and script.is_python_command(word)


def _script_at(words: Sequence[str]) -> int:
    """Where the script begins."""
    at = 1
    positionals = int(words[0] == "join")
    while at < len(words) and not words[at].startswith("-m"):
        word = words[at]
        following = "".join(words[at + 1 : at + 2])
        if word == "--":
            return at + 1
        if word == resume.OPTION:
            at += not (following.startswith("-") or _is_script(following))
        elif word.startswith("-"):
            at += word in ARGUMENTS and ARGUMENTS[word].get("action") != "store_true"
        elif (positionals := positionals - 1) < 0:
            break
        at += 1
    return at


def _options(words: Sequence[str]) -> argparse.Namespace:
    options, unknown = parser().parse_known_args(words)
    if unknown:
        command = options.command
        word = unknown[0].partition("=")[0]
        known = [name for name in COMMANDS[command][2].split() if ARGUMENTS[name]["help"] != argparse.SUPPRESS]
        fix = suggest(word, [name for name in known if name.startswith("-")])
        if (command, word) == ("join", "--set"):
            fix = "Give it to `launch`, which passes it to every host."
        _Parser(prog=f"flodl-lightning {command}").error(f"{quoted(word)} is not one of its options. {fix}")
    return options


def parse(words: Sequence[str]) -> argparse.Namespace:
    """As with python, all that follows the script or `-m` is the script's own."""
    if not words or words[0] not in COMMANDS or not COMMANDS[words[0]][2].endswith("script"):
        return _options(words)
    at = _script_at(words)
    options = _options([word for word in words[:at] if word != "--"])
    if not words[at:]:
        _Parser(prog=f"flodl-lightning {words[0]}").error("a SCRIPT or -m MODULE must follow the options")
    # Python, and `join` on another host, would take a file such as `-x.py` for an option.
    options.script = [f"./{words[at]}" if words[at][:1] == "-" and os.path.isfile(words[at]) else words[at]]
    options.script += words[at + 1 :]
    return options


def main() -> None:
    try:
        linux.require()
    except UsageError as error:
        _Parser().exit(2, f"flodl-lightning: {error}\n")
    logging.basicConfig(format=LOG_FORMAT, level=logging.INFO, handlers=[output.LogHandler()])
    os.environ.pop(PROBE, None)  # Ranks inherit our variables, and only their agent may tell them this.
    options = parse(sys.argv[1:])
    module, function = COMMANDS[options.command][0].split(":")
    try:
        command = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        gc.freeze()  # No collection need look at the imports again, neither during a run nor at the exit.
        sys.exit(command(options))
    except UsageError as error:
        output.outlet(output.STDERR).write(f"flodl-lightning {options.command}: {_brief(error)}\n".encode())
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
