"""`join`: this host's agent, which dials in and runs the script named on its own command line."""

from __future__ import annotations

import os
import signal
import socket
import threading
from argparse import Namespace

from ..core.errors import UsageError
from ..sidecar.agent import Agent
from ..sidecar.config import AgentConfig
from ..sidecar.server import say
from ..wire import secret as secrets
from . import parsing


def run(options: Namespace) -> int:
    address, devices = parsing.host_and_port(options.address), parsing.devices(options.devices)
    if not devices:
        raise UsageError("--devices 0 leaves this host nothing to do. Use 1 or more; only `launch` can go without.")
    command = parsing.script_command(options.script)
    agent = Agent(
        AgentConfig(
            f"tcp://{address}",
            secrets.find(options.secret_file),
            options.name or socket.gethostname(),
            devices,
            [command] * len(devices),
            order=1,
            supervised=True,
            max_restarts=options.max_restarts,
            connect_timeout=options.join_timeout,
        )
    )

    def leave(number: int, _: object) -> None:
        if agent.leave_asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        agent.leave_asked = True

    def watch_launcher() -> None:
        while os.read(0, 1024):
            pass
        agent.launcher_gone = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    if options.listed:
        threading.Thread(target=watch_launcher, daemon=True).start()
    else:
        say(f"joining {address} with {len(devices)} rank(s); trying for up to {options.join_timeout:g} s")
    return agent.run()
