"""Implements `join`, which runs this host's agent: it dials the coordinator, and runs the script that it is given."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from dataclasses import replace

from ..core.cohort import exit_codes
from ..core.errors import UsageError
from ..sidecar.agent import AgentShell
from ..sidecar.config import AgentConfig, new_address
from ..sidecar.uplink import Refused, Unanswered
from ..wire import linux, secret as secrets
from . import parsing
from .script import script_command, shell_line

# With --persist: the pause before the next try, which doubles while tries keep failing.
LEAST_PAUSE = 1.0
MOST_PAUSE = 60.0
log = logging.getLogger(__name__)


class _Host:
    """Runs this host's agent for one run, or with `--persist` for one after another, until it is asked to leave."""

    def __init__(self, config: AgentConfig, options: Namespace) -> None:
        self._config = config
        self._options = options
        self._code_of_signal = exit_codes.TERMINATED
        self.agent = AgentShell(config)

    def leave(self, number: int, _: object) -> None:
        if self.agent.leave_asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            self._code_of_signal = exit_codes.INTERRUPTED
        self.agent.leave_asked = True

    def take_part(self) -> int:
        """Take part in one run, and return the exit code."""
        try:
            code = self.agent.run()
        except Unanswered:
            if not self.agent.leave_asked:
                raise
            return self._code_of_signal
        if self.agent.was_cut_off:
            log.info(self._what_now())
        return self._code_of_signal if self.agent.leave_asked and code else code

    def _what_now(self) -> str:
        options = self._options
        lines = ["This host cannot tell whether the run goes on without it."]
        if options.persist:
            lines.append("If it does, or once the launcher is started again with --resume, this host joins by itself.")
        elif options.listed:
            lines.append("If the launcher was lost, start it again with --resume.")
        else:
            lines.append("If it does, or once the launcher is started again with --resume, join with:")
            lines.append(f"  {shell_line(sys.argv[1:])}")
        if self.agent.held.newest():
            lines.append("If the launcher's machine is gone for good, make this host the launcher with:")
            lines.append(f"  {shell_line(self._launch_words())}")
        return "\n".join(lines)

    def _launch_words(self) -> list[str]:
        options = self._options
        words = ["launch", "--resume", str(self.agent.held.folder), "--devices", options.devices]
        if options.micro_batch:
            words += ["--micro-batch", options.micro_batch]
        if options.secret_file:
            words += ["--secret-file", str(options.secret_file)]
        for override in self.agent.overrides:
            words += ["--set", override]
        return [*words, *options.script]

    def watch_launcher(self) -> None:
        while os.read(0, 1024):
            pass
        self.agent.launcher_gone = True

    def persist(self) -> int:
        """Join again and again until asked to leave. A new run may have a new secret, so it is read for each try."""
        pause = LEAST_PAUSE
        tried = False
        while True:
            started = time.monotonic()
            try:
                log.info("this host is out of the run" if self.take_part() else "the run is done")
            except Unanswered:
                pass
            except Refused as error:
                if not tried:
                    raise
                log.warning(error)
            tried = True
            pause = LEAST_PAUSE if time.monotonic() - started > MOST_PAUSE else pause
            resume_at = time.monotonic() + pause
            pause = min(MOST_PAUSE, 2 * pause)
            while time.monotonic() < resume_at and not self.agent.leave_asked:
                time.sleep(0.1)
            config = replace(self._config, secret=secrets.find(self._options.secret_file), address=new_address())
            if self.agent.leave_asked:
                return self._code_of_signal
            self.agent = AgentShell(config)
            gc.collect()  # The last run's averages.


def run(options: Namespace) -> int:
    address = parsing.host_and_port(options.address)
    devices = parsing.devices(options.devices)
    if not devices:
        raise UsageError("--devices 0 leaves this host nothing to do. Use 1 or more; only `launch` can go without.")
    command = script_command(options.script)
    secret = secrets.find(options.secret_file)
    config = parsing.agent(f"tcp://{address}", secret, devices, command, options)
    config = replace(config, name=options.name or config.name, order=1, connect_timeout=options.join_timeout)
    host = _Host(replace(config, script=options.script), options)
    for number in linux.command_stop_signals():
        signal.signal(number, host.leave)
    if options.listed:
        threading.Thread(target=host.watch_launcher, daemon=True).start()
    else:
        until = "until it is stopped" if options.persist else f"for up to {options.join_timeout:g} s"
        log.info(f"joining {address} with {len(devices)} rank(s); trying {until}")
    try:
        if options.persist:
            return host.persist()
        code = host.take_part()
    except Unanswered as error:  # The launcher may be up at the next try.
        log.error(error)
        return exit_codes.CUT_SHORT
    if code and host.agent.leave_asked:
        log.info("this host is out of the run, as it was asked")
    return code
