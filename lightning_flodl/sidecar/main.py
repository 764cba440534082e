"""The entry point of a sidecar process."""

from __future__ import annotations

import gc
import json
import signal
import sys

from ..core.cohort.commands import Event, StopAsked
from ..core.cohort.membership import Admission
from ..core.errors import UsageError
from ..wire import linux
from .agent import Agent
from .config import AgentConfig, CoordinatorConfig
from .server import Server, say


def _coordinate(config: CoordinatorConfig) -> int:
    server = Server(config.secret, Admission(config.ranks, timeout=config.timeout), config.run, supervised=False)

    def watch() -> Event | None:
        if server.core.gathering and linux.process_state(config.owner) == "gone":
            return StopAsked("script", "The script ended.")
        return None

    try:
        for address in config.addresses:
            server.listen(address)
        return 0 if server.serve(watch) else 1
    finally:
        server.close()


def main(role: str) -> None:
    options = json.load(sys.stdin)
    # A scheduler signals every process of a job. The ranks then ask for a save, and need their sidecars for it.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    gc.freeze()  # A window makes many short-lived objects, and no collection need look at the imports again.
    gc.set_threshold(20_000)
    try:
        if role == "flodl-agent":
            sys.exit(Agent(AgentConfig(**options)).run())
        sys.exit(_coordinate(CoordinatorConfig(**options)))
    except UsageError as error:
        say(str(error))
        sys.exit(2)
