"""`join`: this host's agent, which dials in and runs the script named on its own command line."""

import logging
import os
import signal
import threading
from argparse import Namespace
from dataclasses import replace

from ..core.errors import UsageError
from ..sidecar.agent import AgentShell
from ..wire import linux, secret as secrets
from . import parsing

log = logging.getLogger(__name__)


def run(options: Namespace) -> int:
    address, devices = parsing.host_and_port(options.address), parsing.devices(options.devices)
    if not devices:
        raise UsageError("--devices 0 leaves this host nothing to do. Use 1 or more; only `launch` can go without.")
    command, secret = parsing.script_command(options.script), secrets.find(options.secret_file)
    config = parsing.agent(f"tcp://{address}", secret, devices, command, options)
    agent = AgentShell(replace(config, name=options.name or config.name, order=1, connect_timeout=options.join_timeout))

    def leave(number: int, _: object) -> None:
        if agent.leave_asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        agent.leave_asked = True

    def watch_launcher() -> None:
        while os.read(0, 1024):
            pass
        agent.launcher_gone = True

    for number in linux.stop_signals():
        signal.signal(number, leave)
    if options.listed:
        threading.Thread(target=watch_launcher, daemon=True).start()
    else:
        log.info(f"joining {address} with {len(devices)} rank(s); trying for up to {options.join_timeout:g} s")
    return agent.run()
