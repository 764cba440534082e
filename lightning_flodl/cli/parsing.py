"""Parses and checks the values that users type on the command line and in a cluster file."""

import ipaddress
import re
import socket
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from ..core.errors import UsageError, quoted
from ..core.options import MICRO_BATCH, MOST_RANKS_PER_HOST
from ..core.overrides import check
from ..core.values import items
from ..sidecar.config import DEFAULT_PORT, AgentConfig

MOST_NAME = 253
MOST_DEVICE_INDEX = 127  # torch keeps it in a signed byte.
_DEVICES = {"cpu", *(f"cuda:{index}" for index in range(MOST_DEVICE_INDEX + 1))}
_SIZES = replace(MICRO_BATCH, most=MOST_RANKS_PER_HOST, meaning="one size, or one for each rank, such as none,4")
# Every address of both families, every one of IPv4, and every one of IPv6, which on Linux takes IPv4 too.
EVERYWHERE = ("*", "0.0.0.0", "::")
PROBE_SECONDS = 120
# In a process of its own: the command line never imports torch.
_GPU_PROBE = (sys.executable, "-c", "import torch; print(torch.cuda.device_count())")


def gpu_count() -> int:
    """The number of this host's GPUs as the ranks' torch will count them, on CUDA and on ROCm."""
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
    if re.fullmatch(r"[0-9]{1,9}", text) and int(text) <= MOST_RANKS_PER_HOST:
        return ["auto"] * int(text)
    if len(names := items(text)) > MOST_RANKS_PER_HOST:
        raise UsageError(f"{source} lists {len(names):,} devices, and a host can have {MOST_RANKS_PER_HOST} ranks.")
    if names != [text]:
        names = [f"cuda:{name}" if name.isdecimal() else name for name in names]
    if not names or not all(name in _DEVICES for name in names):
        raise UsageError(
            f"{source} {quoted(text)} is not valid: use a count up to {MOST_RANKS_PER_HOST}, auto, or a list such as "
            f"cuda:0,cuda:2,cpu, with indices up to {MOST_DEVICE_INDEX}."
        )
    return names


def micro_batches(text: str | None, ranks: int | None, source: str = "--micro-batch") -> list[int]:
    """A size for each of a host's ranks, with 0 for whole batches. `ranks` is None if their number is not known yet."""
    if text is None:
        return []
    try:
        sizes = [size or 0 for size in _SIZES.read(text)]
    except ValueError:
        raise UsageError(f"{source} {quoted(text)} is not valid: use {_SIZES}.") from None
    if ranks is not None and len(sizes) not in (1, ranks):
        raise UsageError(
            f"{source} {quoted(text)} has {len(sizes)} sizes, and the host has {ranks} rank(s). Give one each."
        )
    return sizes * ((ranks or 1) if len(sizes) == 1 else 1)


def host_and_port(text: str) -> str:
    """HOST:PORT, with an IPv6 host in brackets. The port may be left out, and the live page's URL will do."""
    bare = re.sub(r"(?i)^(http|tcp)://|(?<![:/])[/?#](?!/).*", "", text.strip())
    written = re.sub(r"^\[([0-9.]+)\]", r"\1", bare)  # A listed host puts its launcher's address in brackets unseen.
    with suppress(ValueError):
        written = f"[{ipaddress.IPv6Address(bare)}]"
    host, _, port = bare.rpartition(":")
    if ":" in host and re.fullmatch(r"[\w.:%-]{0,60}\w", host) and re.fullmatch(r"[0-9]{1,5}", port):
        raise UsageError(f"{quoted(text)} may or may not end in a port. Write it as [{host}]:{port} or as [{bare}].")
    with suppress(ValueError):
        parts = urlsplit(f"//{written}")
        if re.fullmatch(r"[][\w.:%-]*[]\w.-]", written) and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            return with_port(parts.hostname, parts.port or DEFAULT_PORT)
    cause = ": the coordinator speaks plain http" if bare.lower().startswith("https:") else ""
    raise UsageError(
        f"{quoted(text)} is not an address{cause}. Write it as HOST:PORT, such as 192.168.1.5:{DEFAULT_PORT}."
    )


def host_alone(text: str, source: str) -> str:
    """A name or an address with no port, and without brackets."""
    bare = text.strip().removeprefix("[").removesuffix("]")
    with suppress(ValueError):
        return str(ipaddress.ip_address(bare))
    if not re.fullmatch(r"[\w.-]{1,253}", bare):
        raise UsageError(
            f"{source} {quoted(text)} is not valid: use a host's name or address alone. The port is --port's."
        )
    return bare


def host_name(text: str, source: str) -> str:
    if not (text.strip() and text.isprintable() and len(text) <= MOST_NAME):
        raise UsageError(f"{source} {quoted(text)} is not valid: use from 1 to {MOST_NAME} printable characters.")
    return text.strip()


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def overrides(words: list[str] | None) -> tuple[str, ...]:
    try:
        check(words or ())
    except ValueError as error:
        raise UsageError(f"--set: {error}") from error
    return tuple(words or ())


def agent(coordinator: str, secret: str, devices: list[str], command: list[str], options: Namespace) -> AgentConfig:
    """The config of an agent that starts all its ranks itself."""
    config = AgentConfig(coordinator, secret, socket.gethostname(), devices, [command] * len(devices), supervised=True)
    sizes = micro_batches(options.micro_batch, len(devices))
    return replace(config, max_restarts=options.max_restarts, micro_batches=sizes)
