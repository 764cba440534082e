"""Finds a rank's agent, and starts the sidecars (agent and coordinator) where no launcher of ours has."""

import hashlib
import hmac
import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from ...core.errors import UsageError
from ...sidecar import config
from ...wire import linux, secret

_EXIT_SECONDS = 5.0


class Cluster(Protocol):
    """Says where this process stands among those that torchrun, SLURM or the script itself has started."""

    @property
    def main_address(self) -> str: ...

    @property
    def main_port(self) -> int: ...

    def global_rank(self) -> int: ...

    def node_rank(self) -> int: ...


@dataclass(frozen=True)
class Access:
    """Tells a rank how to reach its host's agent: the `address`, the `key`, and its `slot` among the host's ranks.

    `devices` counts the host's ranks, or is 0 if the agent has started this one.
    """

    address: str
    key: str
    slot: int
    devices: int
    started_by_agent: bool = False


def from_agent() -> Access | None:
    """What our agent told a rank that it started. The key is taken, so that the rank's own children lack it."""
    if config.AGENT_KEY not in os.environ:
        return None
    key = os.environ.pop(config.AGENT_KEY)
    slot = int(os.environ[config.SLOT])
    return Access(os.environ[config.AGENT], key, slot, 0, started_by_agent=True)


class Sidecars:
    """Starts and stops the process of this host's agent, and on the first host that of the coordinator.

    They end by themselves when the ranks have.
    """

    def __init__(self, environment: Cluster, devices: list[str], nodes: int, *, external: bool) -> None:
        """`external` ranks were started by torchrun or SLURM, and each works out the same address on its own."""
        self._devices = devices
        self._nodes = nodes
        self._is_external = external
        # Under MPI reading the address is a broadcast, so every rank does. It is rank 0's, whose node need not be 0.
        self._main_address = environment.main_address if nodes > 1 else ""
        self._order = environment.global_rank() if external else environment.node_rank()
        self._processes: list[subprocess.Popen[bytes]] = []
        given = secret.from_environment()
        if nodes > 1 and given is None:
            raise UsageError(
                f"Training on {nodes} hosts needs a shared secret. Set {secret.VARIABLE} to the same value on all of "
                "them, for example one from `openssl rand -hex 32`."
            )
        self._secret = given or (secret.of_user() if external else secret.make())
        if external:
            names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID", "SLURM_STEP_ID")
            job = (os.getuid(), environment.main_port, environment.node_rank(), *map(os.environ.get, names))
            self.address = linux.private_address(hashlib.sha256(repr(job).encode()).hexdigest()[:24])
            self.key = hmac.new(self._secret.encode(), self.address.encode(), "sha256").hexdigest()
        else:
            self.address = config.new_address()
            self.key = secret.make()

    def access(self, slot: int) -> Access:
        return Access(self.address, self.key, slot, len(self._devices))

    def open(self, slot: int, ranks: int, command_for: Callable[[int], tuple[list[str], str | None]]) -> Access:
        """Start the sidecars if this is the host's first rank, and return this rank's access to them.

        Unless they are external, the agent starts the host's other ranks, each with its command and directory.
        """
        if self._is_external:
            if slot == 0:
                self.start([None] * len(self._devices), None, ranks, vital=False)
            return replace(self.access(slot), devices=0)
        others = [command_for(each) for each in range(1, len(self._devices))]
        folder = others[0][1] if others else None
        self.start([None, *(command for command, _ in others)], folder, ranks, vital=True)
        return self.access(slot)

    def start(self, commands: list[list[str] | None], cwd: str | None, ranks: int, *, vital: bool) -> None:
        first = self._order == 0
        port = os.environ.get("FLODL_PORT", config.DEFAULT_PORT)
        main = f"[{self._main_address.strip('[]')}]" if ":" in self._main_address else self._main_address
        coordinator = config.new_address() if first else f"tcp://{main}:{port}"
        if first:
            addresses = [coordinator, *([f"tcp://*:{port}"] if self._nodes > 1 else [])]
            settings = (addresses, self._secret, config.new_run_name(), ranks, os.getpid())
            self._processes.append(config.start(config.CoordinatorConfig(*settings)))
        name = socket.gethostname()
        owner = os.getpid()
        agent = config.AgentConfig(coordinator, self._secret, name, self._devices, commands, self.address, self.key)
        agent = replace(agent, cwd=cwd, local=first, order=self._order, owner=owner, vital=vital)
        self._processes.append(config.start(agent))

    def check(self) -> None:
        for process in self._processes:
            if process.poll():
                raise RuntimeError(
                    f"A sidecar ended with code {process.returncode} before the cohort formed; its message is above. "
                    "Across hosts, FLODL_PORT sets the port and FLODL_SECRET must be the same on all."
                )

    def stop(self, patience: float) -> None:
        """Wait for the other ranks to finish their scripts, for `patience` seconds at most."""
        deadline = time.monotonic() + patience
        for process in reversed(self._processes):
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.0, deadline - time.monotonic()))
            finally:
                process.kill()
                process.wait()
            deadline = max(deadline, time.monotonic() + min(patience, _EXIT_SECONDS))
