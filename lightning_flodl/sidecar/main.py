"""Runs an agent or a coordinator, in the process that `config.start` has started for it."""

import gc
import json
import logging
import signal
import sys
from contextlib import closing

from ..core.cohort.membership import Admission
from ..core.errors import UsageError
from ..core.protocol.messages import Stop
from ..wire import linux, output
from .agent import AgentShell
from .config import JOIN_SECONDS, LOG_FORMAT, AgentConfig, CoordinatorConfig
from .server import Server

# The signals that cannot be caught, that tell of a crash, or that belong to job control and pipes.
_UNTOUCHED = "KILL STOP SEGV BUS FPE ILL ABRT TRAP SYS CHLD CONT TSTP TTIN TTOU PIPE XFSZ WINCH".split()  # noqa: SIM905


def _coordinate(config: CoordinatorConfig) -> int:
    server = Server(config.secret, Admission(config.ranks, timeout=JOIN_SECONDS), config.run)

    def watch() -> Stop | None:
        abandoned = server.core.gathering and linux.process_state(config.owner) == "gone"
        return Stop("script", "The script ended.") if abandoned else None

    with closing(server):
        for address in config.addresses:
            server.listen(address)
        return 0 if server.serve(watch) else 1


def main(role: str) -> None:
    logging.basicConfig(format=LOG_FORMAT, handlers=[output.LogHandler()])
    options = json.load(sys.stdin)
    # A scheduler signals every process of a job, with whichever signal the user chose. The ranks then ask for a save,
    # and need their sidecars for it.
    for number in signal.valid_signals() - {getattr(signal, f"SIG{name}") for name in _UNTOUCHED}:
        if signal.getsignal(number) is not signal.SIG_IGN:  # The ranks inherit that, as under `nohup`.
            signal.signal(number, lambda *_: None)
    gc.freeze()  # A window makes many short-lived objects, and no collection need look at the imports again.
    gc.set_threshold(20_000)
    try:
        if role == "flodl-agent":
            sys.exit(AgentShell(AgentConfig(**options)).run())
        sys.exit(_coordinate(CoordinatorConfig(**options)))
    except UsageError as error:
        logging.getLogger(__name__).error(error)
        sys.exit(2)
