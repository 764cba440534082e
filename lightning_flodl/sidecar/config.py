"""Defines what an agent or a coordinator is told when it starts, and starts its process."""

import json
import os
import secrets
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..wire import linux, secret as secrets_

# How an agent tells the ranks that it starts who they are.
AGENT = "FLODL_AGENT"
AGENT_KEY = "FLODL_AGENT_KEY"
SLOT = "FLODL_SLOT"
DEVICES = "FLODL_DEVICES"
MICRO_BATCH = "FLODL_MICRO_BATCH"
OVERRIDES = "FLODL_SET"
# The devices that a script found it could not use, which the ranks that it starts leave out too.
UNUSABLE = "FLODL_UNUSABLE_DEVICES"
# `probe` sends this word among the overrides. Its ranks get it as a variable, which a script may read too.
PROBE = "FLODL_PROBE"
# The agent looks for these words of an error in the output of a rank that has ended.
TRAINS_ALONE = "each rank would train a model of its own"
DEFAULT_PORT = 1337
JOIN_SECONDS = 300.0
LOG_FORMAT = "flodl: %(message)s"
_BOOT = "import sys; sys.path[0] = sys.argv[1]; from lightning_flodl.sidecar.main import main; main(sys.argv[2])"


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def overrides() -> list[str]:
    """The words of `--set`, in a rank that an agent started."""
    return list(json.loads(os.environ.get(OVERRIDES, "[]")))


def new_address() -> str:
    return linux.private_address(secrets.token_hex(12))


@dataclass(frozen=True)
class AgentConfig:
    """Tells an agent where its coordinator is, and which ranks its host has.

    `commands` has one entry per device; a rank with none is started by someone else and attaches itself. `owner` is the
    process that started the agent. With `vital` it is also the rank in slot 0. `micro_batches` is empty, or has a size
    for each device; 0 leaves batches whole. The `overrides` come from the coordinator. `script` is as the user typed
    it, under `join`.
    """

    coordinator: str
    secret: str = field(repr=False)
    name: str
    devices: list[str]
    commands: list[list[str] | None]
    address: str = field(default_factory=new_address)
    key: str = field(default_factory=secrets_.make, repr=False)
    cwd: str | None = None
    local: bool = False
    order: int = 0
    owner: int | None = None
    vital: bool = False
    supervised: bool = False
    max_restarts: int = 0
    micro_batches: list[int] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    connect_timeout: float = JOIN_SECONDS
    script: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CoordinatorConfig:
    """Configures a coordinator that a script starts, which forms the cohort as soon as it has so many `ranks`."""

    addresses: list[str]
    secret: str = field(repr=False)
    run: str
    ranks: int
    owner: int


def start(config: AgentConfig | CoordinatorConfig) -> subprocess.Popen[bytes]:
    """Start an agent's or a coordinator's process.

    It gets a session of its own, so that Ctrl-C reaches only the script. Its config, with the secret, goes on stdin.
    """
    role = "flodl-agent" if isinstance(config, AgentConfig) else "flodl-coordinator"
    command = [sys.executable, "-c", _BOOT, str(Path(__file__).parents[2]), role]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(json.dumps(asdict(config)).encode())
    return process
