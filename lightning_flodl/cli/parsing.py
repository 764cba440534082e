"""The values that users type on the command line and in a cluster file."""

import ipaddress
import re
import socket
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from ..core.errors import UsageError
from ..core.overrides import check
from ..sidecar.config import DEFAULT_PORT, AgentConfig

MAX_RANKS_PER_HOST = 256
# Every address of both families, every one of IPv4, and every one of IPv6, which on Linux takes IPv4 too.
EVERYWHERE = ("*", "0.0.0.0", "::")
PROBE_SECONDS = 120
# In a process of its own: the command line never imports torch.
_GPU_PROBE = (sys.executable, "-c", "import torch; print(torch.cuda.device_count())")


def gpu_count() -> int:
    """As the ranks' torch will count them, on CUDA and on ROCm."""
    try:
        done = subprocess.run(_GPU_PROBE, capture_output=True, text=True, timeout=PROBE_SECONDS)
        return int(done.stdout.split()[-1])
    except subprocess.TimeoutExpired:
        cause = f"it took more than {PROBE_SECONDS} s"
    except (ValueError, IndexError):
        cause = done.stderr.strip().rpartition("\n")[2]
    raise UsageError(f"torch could not count this host's GPUs ({cause}). Run `doctor`, or pass --devices.")


def devices(text: str, source: str = "--devices", gpus: Callable[[], int] = gpu_count) -> list[str]:
    """One entry per rank. "auto" leaves the kind of device to the script's Trainer. Indices are as in Lightning."""
    text = text.strip().lower()
    if text in ("auto", "-1"):
        return ["auto"] * (gpus() or 1)
    if re.fullmatch(r"[0-9]+", text) and int(text) <= MAX_RANKS_PER_HOST:
        return ["auto"] * int(text)
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    names = [name.strip() for name in listed.removesuffix(",").split(",")]
    if listed != text or "," in text:
        names = [f"cuda:{name}" if name.isdecimal() else name for name in names]
    if not all(re.fullmatch(r"cpu|cuda:(0|[1-9][0-9]*)", name) for name in names):
        raise UsageError(
            f"{source} {text!r} is not valid: use a count up to {MAX_RANKS_PER_HOST}, auto, or a list such as "
            "cuda:0,cuda:2,cpu."
        )
    return names


def micro_batches(text: str | None, ranks: int | None, source: str = "--micro-batch") -> list[int]:
    """A size for each of a host's ranks, with 0 for whole batches. Their number is None where it is not known yet."""
    if text is None:
        return []
    words = [word.strip().lower() for word in text.strip().strip("[]").removesuffix(",").split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}|none|null|~", word) for word in words):
        raise UsageError(
            f"{source} {text!r} is not valid: use a whole number of at least 1, or a list with one for each of the "
            "host's ranks, such as none,4."
        )
    if ranks is not None and len(words) not in (1, ranks):
        raise UsageError(f"{source} {text!r} has {len(words)} sizes, and the host has {ranks} rank(s). Give one each.")
    return [int(word) if word.isdecimal() else 0 for word in words] * ((ranks or 1) if len(words) == 1 else 1)


def host_and_port(text: str) -> str:
    """HOST:PORT, with an IPv6 host in brackets. The port may be left out."""
    written = re.sub(r"^\[([0-9.]+)\]", r"\1", text)  # A listed host puts its launcher's address in brackets unseen.
    with suppress(ValueError):
        written = f"[{ipaddress.IPv6Address(text)}]"
    host, _, port = text.rpartition(":")
    if ":" in host and re.fullmatch(r"[\w.:%-]*\w", host) and port.isdecimal():
        raise UsageError(f"{text!r} may or may not end in a port. Write it as [{host}]:{port} or as [{text}].")
    with suppress(ValueError):
        parts = urlsplit(f"//{written}")
        if re.fullmatch(r"[][\w.:%-]*[]\w.-]", written) and parts.hostname and parts.port != 0:
            return with_port(parts.hostname, parts.port or DEFAULT_PORT)
    raise UsageError(f"{text!r} is not an address. Write it as HOST:PORT, such as 192.168.1.5:{DEFAULT_PORT}.")


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def overrides(words: list[str] | None) -> tuple[str, ...]:
    try:
        check(words or ())
    except ValueError as error:
        raise UsageError(f"--set: {error}") from error
    return tuple(words or ())


def script_command(words: list[str]) -> list[str]:
    """`words` are a script or `-m MODULE`, and its arguments."""
    if words[0].startswith("-m"):
        top = (words[0][2:] or "".join(words[1:2])).partition(".")[0]
        if not top or not (PathFinder.find_spec(top, [str(Path.cwd())]) or find_spec(top)):
            raise UsageError(
                f"-m names no module that Python finds from {Path.cwd()}: {top!r}. Every host needs its own copy."
            )
    elif not Path(words[0]).is_file():
        raise UsageError(
            f"The script {words[0]} does not exist in {Path.cwd()}. Give its path after the options; "
            "every host needs its own copy."
        )
    return [sys.executable, *words]


def agent(coordinator: str, secret: str, devices: list[str], command: list[str], options: Namespace) -> AgentConfig:
    """An agent that starts all its ranks itself."""
    config = AgentConfig(coordinator, secret, socket.gethostname(), devices, [command] * len(devices), supervised=True)
    sizes = micro_batches(options.micro_batch, len(devices))
    return replace(config, max_restarts=options.max_restarts, micro_batches=sizes)
