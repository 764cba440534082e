"""`join`: this host's agent, which dials in and runs the script named on its own command line."""

import gc
import logging
import os
import signal
import threading
import time
from argparse import Namespace
from dataclasses import replace

from ..core.errors import UsageError
from ..sidecar.agent import LEFT, AgentShell
from ..sidecar.config import AgentConfig, new_address
from ..sidecar.uplink import Refused, Unanswered
from ..wire import linux, secret as secrets
from . import parsing

# With --persist: the pause before the next try, which doubles while tries keep failing.
LEAST_PAUSE, MOST_PAUSE = 1.0, 60.0
log = logging.getLogger(__name__)


class _Host:
    def __init__(self, config: AgentConfig) -> None:
        self._config, self.agent = config, AgentShell(config)

    def leave(self, number: int, _: object) -> None:
        if self.agent.leave_asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.agent.leave_asked = True

    def watch_launcher(self) -> None:
        while os.read(0, 1024):
            pass
        self.agent.launcher_gone = True

    def persist(self, options: Namespace) -> int:
        """A new run may have a new secret, so its file is read for each try."""
        pause, tried = LEAST_PAUSE, False
        while True:
            started = time.monotonic()
            try:
                log.info("this host is out of the run" if self.agent.run() else "the run is done")
            except Unanswered:
                pass
            except Refused as error:
                if not tried:
                    raise
                log.warning(error)
            tried, pause = True, LEAST_PAUSE if time.monotonic() - started > MOST_PAUSE else pause
            resume_at, pause = time.monotonic() + pause, min(MOST_PAUSE, 2 * pause)
            while time.monotonic() < resume_at and not self.agent.leave_asked:
                time.sleep(0.1)
            config = replace(self._config, secret=secrets.find(options.secret_file), address=new_address())
            if self.agent.leave_asked:
                return LEFT
            self.agent = AgentShell(config)
            gc.collect()  # The last run's averages.


def run(options: Namespace) -> int:
    address, devices = parsing.host_and_port(options.address), parsing.devices(options.devices)
    if not devices:
        raise UsageError("--devices 0 leaves this host nothing to do. Use 1 or more; only `launch` can go without.")
    command, secret = parsing.script_command(options.script), secrets.find(options.secret_file)
    config = parsing.agent(f"tcp://{address}", secret, devices, command, options)
    host = _Host(replace(config, name=options.name or config.name, order=1, connect_timeout=options.join_timeout))
    for number in linux.stop_signals():
        signal.signal(number, host.leave)
    if options.listed:
        threading.Thread(target=host.watch_launcher, daemon=True).start()
    else:
        until = "until it is stopped" if options.persist else f"for up to {options.join_timeout:g} s"
        log.info(f"joining {address} with {len(devices)} rank(s); trying {until}")
    return host.persist(options) if options.persist else host.agent.run()
