"""The commands of `flodl-lightning` and their options."""

from __future__ import annotations

import argparse
import importlib
import math
import sys
from collections.abc import Callable
from pathlib import Path

from ..core.cohort.membership import START_RULES
from ..core.errors import UsageError
from ..core.version import __version__
from ..sidecar.config import DEFAULT_PORT
from ..wire import linux


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except ValueError:
            pass
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: use a {'whole ' * (kind is int)}number {bounds}")

    return parse


_ARGUMENTS: dict[str, dict] = {
    "address": {"metavar": "HOST:PORT", "help": "the coordinator, as `launch` printed it"},
    "script": {"nargs": argparse.PARSER, "metavar": "SCRIPT", "help": "the training script, and its own arguments"},
    "run_dir": {"type": Path, "help": "the folder that holds windows.jsonl"},
    "--devices": {
        "default": "auto",
        "help": "this host's ranks: a count, or a list such as cuda:0,cuda:2,cpu (default: every GPU, or one CPU rank)",
    },
    "--bind": {"default": "0.0.0.0", "help": "the address to listen on (default: %(default)s)"},
    "--port": {
        "type": _number(int, 0, 65535),
        "default": DEFAULT_PORT,
        "help": "the one port, or 0 for any free one (default: %(default)s)",
    },
    "--min-ranks": {"type": _number(int, 1), "default": 1, "help": "the fewest ranks to start with (default: 1)"},
    "--target-ranks": {
        "type": _number(int, 1),
        "help": "start as soon as this many have joined (default: the minimum, with every listed host)",
    },
    "--join-timeout": {
        "type": _number(float, 0.001),
        "default": 300.0,
        "metavar": "SECONDS",
        "help": "how long to wait for the other side (default: 300)",
    },
    "--start": {
        "choices": START_RULES,
        "default": "auto",
        "help": "start at the target, on `flodl-lightning start`, or on either (default: auto)",
    },
    "--run-dir": {"type": Path, "help": "where the record and the secret go (default: a new folder under ./elche)"},
    "--secret-file": {
        "type": Path,
        "help": "the file with the run's secret (default: FLODL_SECRET; `launch` makes one otherwise)",
    },
    "--cluster": {"type": Path, "metavar": "FILE", "help": "hosts to reach over ssh"},
    "--max-restarts": {
        "type": _number(int, 0),
        "default": 0,
        "metavar": "N",
        "help": "how often a host starts a crashed rank again (default: 0)",
    },
    "--name": {"help": "what to call this host (default: its host name)"},
    "--json": {"action": "store_true", "help": "print the state as JSON"},
    "--watch": {"action": "store_true", "help": "print it every second until the run ends"},
    "--output": {"type": Path, "metavar": "FILE", "help": "the page to write (default: RUN_DIR/report.html)"},
    "--batches": {"type": _number(int, 2), "default": 1000, "help": "how many to train on (default: %(default)s)"},
    # These two are how `launch` and `doctor` call themselves on a listed host.
    "--listed": {"action": "store_true", "help": argparse.SUPPRESS},
    "--reach": {"help": argparse.SUPPRESS},
}

_COMMANDS = {
    "launch": (
        "launch:run",
        "run the coordinator, and a script on this host and on those that join; --devices 0 only coordinates",
        "--devices --bind --port --min-ranks --target-ranks --join-timeout --start --run-dir --secret-file "
        "--cluster --max-restarts script",
    ),
    "join": (
        "join:run",
        "add this host to a run, before or during training",
        "address --secret-file --devices --name --join-timeout --max-restarts --listed script",
    ),
    "status": ("remote:status", "show a run's phase, hosts, ranks, speeds and shares", "address --json --watch"),
    "start": ("remote:control", "start a run that is staging", "address --secret-file"),
    "stop": ("remote:control", "save a checkpoint and end a run", "address --secret-file"),
    "doctor": (
        "doctor:run",
        "check this host, and those of a cluster file",
        "--cluster --devices --bind --port --reach",
    ),
    "report": ("report:run", "write a run's record as one HTML file", "run_dir --output"),
    "demo": ("demo:run", "compare El Che with DDP and with the fast rank alone", "--batches"),
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="flodl-lightning", description="Train with Lightning on hardware that does not match."
    )
    top.add_argument("--version", action="version", version=f"lightning-flodl {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary, arguments) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for argument in arguments.split():
            command.add_argument(argument, **_ARGUMENTS[argument])
    return top


def main() -> None:
    options = parser().parse_args()
    module, function = _COMMANDS[options.command][0].split(":")
    try:
        linux.require()
        sys.exit(getattr(importlib.import_module(f"{__package__}.{module}"), function)(options))
    except UsageError as error:
        print(f"flodl-lightning {options.command}: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
