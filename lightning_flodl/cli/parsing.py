"""The values that users type on the command line and in a cluster file."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ..core.errors import UsageError
from ..sidecar.config import DEFAULT_PORT, AgentConfig

MAX_RANKS_PER_HOST = 256


def _gpu_count() -> int:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return len([each for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if each.strip() not in ("", "-1")])
    if shutil.which("nvidia-smi"):
        with suppress(subprocess.SubprocessError):
            listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20, check=True)
            return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return 0


def devices(text: str, source: str = "--devices") -> list[str]:
    """One entry per rank. "auto" leaves the kind of device to the script's Trainer."""
    text = text.strip().lower()
    if text == "auto":
        return ["auto"] * (_gpu_count() or 1)
    if re.fullmatch(r"[0-9]+", text) and int(text) <= MAX_RANKS_PER_HOST:
        return ["auto"] * int(text)
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"cpu|cuda:(0|[1-9][0-9]*)", name) for name in names):
        raise UsageError(
            f"{source} {text!r} is not valid: use a count up to {MAX_RANKS_PER_HOST}, auto, or a list such as "
            "cuda:0,cuda:2,cpu."
        )
    return names


def host_and_port(text: str) -> str:
    """HOST:PORT, with an IPv6 host in brackets. The port may be left out."""
    host, _, port = text.rpartition(":")
    # ssh reports an IPv6 address without brackets.
    written = f"[{host}]:{port}" if ":" in host and "[" not in host else text
    with suppress(ValueError):
        parts = urlsplit(f"//{written}")
        if re.fullmatch(r"[][\w.:%-]*[]\w.-]", written) and parts.hostname and parts.port != 0:
            return with_port(parts.hostname, parts.port or DEFAULT_PORT)
    raise UsageError(f"{text!r} is not an address. Write it as HOST:PORT, such as 192.168.1.5:{DEFAULT_PORT}.")


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def script_command(words: list[str]) -> list[str]:
    if not Path(words[0]).is_file():
        raise UsageError(
            f"The script {words[0]} does not exist in {Path.cwd()}. Give its path after the options; "
            "every host needs its own copy."
        )
    return [sys.executable, *words]


def agent(coordinator: str, secret: str, devices: list[str], command: list[str], restarts: int) -> AgentConfig:
    """An agent that starts all its ranks itself."""
    name, commands = socket.gethostname(), [command] * len(devices)
    return AgentConfig(coordinator, secret, name, devices, list(commands), supervised=True, max_restarts=restarts)
