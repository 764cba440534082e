"""Implements `probe`, which launches the script for some seconds, and says which ranks pay and how to launch them."""

import json
import logging
import os
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from typing_extensions import override

from ..core.cohort.commands import Recover
from ..core.errors import harmless
from ..core.overrides import key_of
from ..core.probe.advice import advise
from ..core.probe.findings import FOLDER, NAME, Findings
from ..core.protocol.messages import View
from ..sidecar import config
from ..sidecar.folders import Folders
from ..sidecar.server import Server
from ..wire import output
from . import launch, probe_command, probe_report

log = logging.getLogger(__name__)


class _Server(Server):
    """Coordinates a probe's run, which writes no recovery file and has a start-up line of its own."""

    @override
    def _recover(self, order: Recover) -> None:
        """Nothing that a probe has trained is worth a file."""
        self._release(None)

    @override
    def _announce(self, mode: str, view: View, folder: Path) -> str:
        """Log the mode and the overrides, but not the run's folder, which is temporary."""
        words = [word for word in self.core.admission.overrides if word != config.PROBE]
        log.info(f"probing in mode {mode}" + "".join(f" --set {word}" for word in words))
        return ""


def _measure(hosts: launch.Hosts, addresses: list[str]) -> Findings | None:
    """Run the script as a probe, and return what it has found, or None if it failed.

    The address that the coordinator listens on is added to `addresses`. The run's folder, with its record and its
    secret, lasts only as long as this call.
    """
    options = hosts.options
    name = config.new_run_name()
    admission = replace(hosts.admission, overrides=(*hosts.admission.overrides, config.PROBE))
    with tempfile.TemporaryDirectory(prefix="flodl-probe-") as temporary:
        folder = Path(temporary)
        folders = Folders(name)
        os.environ[FOLDER] = temporary
        folders.open_own(folder, options.script, fixed=True, resume=False)
        secret = launch.secret_of(options.secret_file, folder, keep=False)
        server = _Server(secret.text, admission, name, folders)

        def greet(public: str) -> None:
            addresses.append(public)
            log.info("the script's first fit runs for some seconds, and saves and logs nothing")

        finished = hosts.serve(server, secret, greet, "stopping. Ctrl-C again does not wait.")
        if found := next(folder.glob(f"checkpoints/{NAME}"), None):
            return Findings.from_dict(json.loads(found.read_bytes()))
    cause = (
        "No training step was timed. The script must call `fit`, and that must have some steps to take."
        if finished
        else server.core.verdict
    )
    log.error("the probe failed: %s", cause)
    return None


def run(options: Namespace) -> int:
    hosts = launch.Hosts(Namespace(**vars(options), start="auto", max_restarts=0))
    answer = output.outlet(os.dup(output.STDOUT))
    os.dup2(output.STDERR, output.STDOUT)  # What the script prints, on any host, is no part of the answer.
    addresses: list[str] = []
    if (findings := _measure(hosts, addresses)) is None:
        return 1
    advice = advise(findings, set(map(key_of, options.set or ())))
    port = int(addresses[0].rpartition(":")[2])
    report = probe_report.of(findings, advice, probe_command.of(hosts, findings, advice.advised, port))
    text = json.dumps(report, indent=2, allow_nan=False) if options.json else harmless(probe_report.as_text(report))
    output.outlet(output.STDERR).drain()
    answer.write(output.encoded(text + "\n"))
    return 0
