"""The commands of `flodl-lightning` and their options."""

import argparse
import importlib
import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..core.cohort.membership import START_RULES
from ..core.errors import UsageError
from ..core.version import __version__
from ..sidecar.config import DEFAULT_PORT, LOG_FORMAT
from ..wire import files, linux, output
from . import resume


def _number(kind: type[float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except ValueError:
            pass
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: use a {'whole ' * (kind is int)}number {bounds}")

    return parse


def _folder(text: str) -> Path:
    if (path := files.local_path(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: use the path of a local folder")
    return path


def _option(text: str, **settings: Any) -> dict[str, Any]:
    shows_default = "default" in settings and "(default" not in text
    return {"help": text + " (default: %(default)s)" * shows_default, **settings}


_SECONDS = _number(float, 0.001)
_ARGUMENTS = {
    "address": _option("the coordinator, as `launch` printed it", metavar="HOST:PORT"),
    "script": _option(
        "the training script or -m MODULE, and its own arguments; -- may come before it", nargs="*", metavar="SCRIPT"
    ),
    "run_dir": _option("the folder that holds windows.jsonl", type=Path),
    "--devices": _option(
        "this host's ranks: a count, or a list such as 0,2 or cuda:0,cpu (default: every GPU, or one CPU rank)",
        default="auto",
    ),
    "--micro-batch": _option(
        "the most samples that this host's ranks step at once, or a list with that for each, such as none,4",
        metavar="N",
    ),
    "--set": _option(
        "an option of the strategy, such as mode=cpu_async or pacing.window=20, which wins over the script on every "
        "host; repeat it for more",
        action="append",
        metavar="KEY=VALUE",
    ),
    "--bind": _option("the address to listen on (default: all, of IPv4 and IPv6)", default="*"),
    "--port": _option("the one port, or 0 for any free one", type=_number(int, 0, 65535), default=DEFAULT_PORT),
    "--min-ranks": _option("the fewest ranks to start with", type=_number(int, 1), default=1),
    "--target-ranks": _option(
        "start as soon as this many have joined (default: the minimum, with every listed host)", type=_number(int, 1)
    ),
    "--join-timeout": _option("how long to wait for the other side", type=_SECONDS, default=300, metavar="SECONDS"),
    "--start": _option("at the target, on `flodl-lightning start`, or on either", choices=START_RULES, default="auto"),
    "--run-dir": _option("where the record and the secret go (default: a new folder under ./elche)", type=_folder),
    "--resume": _option(
        "go on from the newest good state of that run, or afresh if it has none (default: --run-dir, or this script's "
        "last run under ./elche)",
        nargs="?",
        const="",
        metavar="RUN_DIR",
    ),
    "--secret-file": _option("holds the run's secret (default: FLODL_SECRET; `launch` makes one otherwise)", type=Path),
    "--cluster": _option("hosts to reach over ssh", type=Path, metavar="FILE"),
    "--max-restarts": _option("how often a host restarts a crashed rank", type=_number(int, 0), default=0, metavar="N"),
    "--persist": _option("stay: wait for the next run, and come back after a lost link", action="store_true"),
    "--name": _option("what to call this host (default: its host name)"),
    "--json": _option("print JSON", action="store_true"),
    "--watch": _option("print it every second until the run ends", action="store_true"),
    "--output": _option("the page to write (default: RUN_DIR/report.html)", type=Path, metavar="FILE"),
    "--batches": _option("how many the fast rank alone trains on", type=_number(int, 2), default=6500),
    # These two are how `launch` and `doctor` call themselves on a listed host.
    "--listed": _option(argparse.SUPPRESS, action="store_true"),
    "--reach": _option(argparse.SUPPRESS),
}

_COMMANDS = {
    "launch": (
        "launch:run",
        "run the coordinator, and a script on this host and on those that join; --devices 0 only coordinates",
        "--devices --micro-batch --bind --port --min-ranks --target-ranks --join-timeout --start --run-dir --resume "
        "--secret-file --cluster --max-restarts --set script",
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
        "show a run's hosts, ranks, speeds and shares, or without its secret the phase",
        "address --secret-file --json --watch",
    ),
    "start": ("remote:control", "start a run that is staging", "address --secret-file"),
    "stop": ("remote:control", "save a checkpoint and end a run", "address --secret-file"),
    "doctor": ("doctor:run", "check this host, and a cluster file's", "--cluster --devices --bind --port --reach"),
    "report": ("report:run", "write a run's record as one HTML file", "run_dir --output"),
    "demo": ("demo:run", "compare El Che with DDP and with the fast rank alone", "--batches"),
}


def parser() -> argparse.ArgumentParser:
    purpose = "Train with Lightning on hardware that does not match."
    top = argparse.ArgumentParser(prog="flodl-lightning", description=purpose)
    top.add_argument("--version", action="version", version=f"lightning-flodl {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary, arguments) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for argument in arguments.split():
            command.add_argument(argument, **_ARGUMENTS[argument])
    return top


def _script_at(words: Sequence[str]) -> int:
    """Where the script begins. In `--resume train.py` the file is the script, and no run's folder."""
    at, positionals = 1, int(words[0] == "join")
    while at < len(words) and not words[at].startswith("-m"):
        word, following = words[at], "".join(words[at + 1 : at + 2])
        if word == "--":
            return at + 1
        if word == resume.OPTION:
            at += not (following.startswith("-") or os.path.isfile(following))
        elif word.startswith("-"):
            at += word in _ARGUMENTS and _ARGUMENTS[word].get("action") != "store_true"
        elif (positionals := positionals - 1) < 0:
            break
        at += 1
    return at


def parse(words: Sequence[str]) -> argparse.Namespace:
    """As with python, all that follows the script or `-m` is the script's own."""
    if not words or words[0] not in _COMMANDS or not _COMMANDS[words[0]][2].endswith("script"):
        return parser().parse_args(words)
    at = _script_at(words)
    options = parser().parse_args([word for word in words[:at] if word != "--"])
    if not words[at:]:
        parser().error(f"{words[0]} needs a SCRIPT or -m MODULE after its options")
    options.script = list(words[at:])
    return options


def main() -> None:
    logging.basicConfig(format=LOG_FORMAT, level=logging.INFO, handlers=[output.LogHandler()])
    options = parse(sys.argv[1:])
    module, function = _COMMANDS[options.command][0].split(":")
    try:
        linux.require()
        sys.exit(getattr(importlib.import_module(f"{__package__}.{module}"), function)(options))
    except UsageError as error:
        output.outlet(output.STDERR).write(output.encoded(f"flodl-lightning {options.command}: {error}\n"))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
