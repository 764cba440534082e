"""Implements `launch`, which runs the coordinator and starts an agent here and on each host of the cluster file."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..core.cohort import exit_codes
from ..core.cohort.membership import OWN_HOST, Admission
from ..core.errors import UsageError
from ..core.protocol.messages import Stop
from ..sidecar import config
from ..sidecar.folders import Folders
from ..sidecar.server import Server
from ..wire import linux, secret as secrets
from ..wire.states import RUNS
from . import cluster as clusters, parsing, resume, ssh, sync
from .script import script_command, shell_line

# A listed host is started by us, so it has no reason to wait long for the coordinator.
LISTED_JOIN_TIMEOUT = "--join-timeout=20"
EXIT_SECONDS = 45.0
SEND_SECONDS = 0.2
log = logging.getLogger(__name__)


class Secret(NamedTuple):
    """Holds the run's secret and its file, which is None if the secret came from the environment."""

    text: str
    file: Path | None


def secret_of(given: Path | None, folder: Path, *, keep: bool) -> Secret:
    """Find the run's secret, or make one. A resume must `keep` the folder's, since the other hosts still have it."""
    if given is None and (secret := secrets.from_environment()):
        return Secret(secret, None)
    path = given or folder / "secret"
    try:
        if given is None and not keep:
            path.unlink(missing_ok=True)
        return Secret(secrets.read(path) if path.exists() else secrets.keep(path, secrets.make()), path)
    except OSError as error:
        raise UsageError(f"Cannot write the secret to {path}: {error.strerror}. Pass another --run-dir.") from error


def _resolved(bind: str) -> str:
    try:
        return (
            bind if bind == "*" else str(socket.getaddrinfo(bind.strip("[]"), None, type=socket.SOCK_STREAM)[0][4][0])
        )
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"--bind {bind} is not an address of this host ({error}). Use one, or leave it out."
        ) from error


def _copy_project(cluster: clusters.Cluster, secret: str) -> None:
    if hosts := [host for host in cluster.hosts if host.sync]:
        names = sync.project_files(folder := Path.cwd(), secret)
        log.info("copying %d file(s) of %s to %s", len(names), folder, ", ".join(host.name for host in hosts))
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda host: sync.copy(cluster, host, folder, names), hosts))


class _Agents:
    """Watches the launcher's signals, and the processes that it starts: its own agent, and one ssh per listed host."""

    def __init__(self, server: Server, on_signal: str) -> None:
        self.processes: dict[subprocess.Popen[bytes], clusters.RemoteHost | None] = {}
        self._server = server
        self._on_signal = on_signal
        self._signals: list[int] = []
        self._suspending = False

    def on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)

    def on_suspend(self, *_: object) -> None:
        self._suspending = True

    def _suspend(self) -> None:
        """Stop this process for Ctrl-Z. The hosts are told first, or they would take the silence for our death."""
        self._suspending = False
        self._server.announce_pause()
        time.sleep(SEND_SECONDS)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self.on_suspend)

    def watch(self) -> Stop | None:
        if self._suspending:
            self._suspend()
        if self._signals and not self._server.core.stopping:
            name = signal.Signals(self._signals[0]).name
            log.info(f"{name}: {self._on_signal}")
            return Stop(name.lower(), f"The run was stopped by {name}.")
        for process, host in self.processes.items() if self._server.core.gathering else ():
            if (code := process.poll()) is not None:
                return Stop("start", ssh.explain(host, code) if host else "This host's agent could not start.")
        return None

    def stop(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        for process in self.processes:
            if process.stdin is not None:
                with suppress(OSError):
                    process.stdin.close()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.wait()


class Hosts:
    """Checks and starts the hosts that the options name: this one, and those of the cluster file.

    The constructor does the checks, before anything is written or started.
    """

    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.devices = parsing.devices(options.devices)
        self.cluster = clusters.read(options.cluster) if options.cluster else clusters.Cluster()
        self._command = script_command(options.script) if self.devices else []
        parsing.micro_batches(options.micro_batch, len(self.devices))
        expected = (*([OWN_HOST] if self.devices else []), *(host.name for host in self.cluster.hosts))
        window = (options.min_ranks, options.target_ranks, options.join_timeout, options.start)
        self.admission = Admission(*window, expected, parsing.overrides(options.set))
        self._bind = _resolved(options.bind)
        self.named = self.cluster.coordinator or (
            socket.gethostname() if self._bind in parsing.EVERYWHERE else self._bind
        )

    def serve(self, server: Server, secret: Secret, greet: Callable[[str], None], on_signal: str) -> bool:
        """Start the agents, serve the run, and say whether it finished. `greet` gets the public address."""
        options = self.options
        agents = _Agents(server, on_signal)
        patience = 0.0
        try:
            _copy_project(self.cluster, secret.text)
            port = urlsplit(server.listen(f"tcp://{parsing.with_port(self._bind, options.port)}")).port or 0
            private = server.listen(config.new_address())
            public = parsing.with_port(self.named, port)
            greet(public)
            needed = "a copy of the secret file" if secret.file else secrets.VARIABLE
            how = ["--secret-file", str(secret.file)] if secret.file else []
            log.info("to add a host, give it %s and run there:", needed)
            log.info("  " + shell_line(["join", public, *how, *options.script]))
            for number in linux.command_stop_signals():
                signal.signal(number, agents.on_signal)
            if signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL:
                signal.signal(signal.SIGTSTP, agents.on_suspend)
            if self.devices:
                own = parsing.agent(private, secret.text, self.devices, self._command, options)
                agents.processes[config.start(replace(own, local=True, owner=os.getpid()))] = None
            for host in self.cluster.hosts:
                words = ["join", ssh.COORDINATOR, "--listed", f"--name={host.name}", "--devices", host.devices]
                words += [f"--micro-batch={host.micro_batch}"] if host.micro_batch else []
                words += [f"--max-restarts={options.max_restarts}", LISTED_JOIN_TIMEOUT, *options.script]
                remote = ssh.command(self.cluster, host, words, self._bind, port)
                agents.processes[ssh.start(remote, {**host.env, secrets.VARIABLE: secret.text})] = host
            finished = server.serve(agents.watch)
            # Before the start, no rank has anything to save.
            patience = EXIT_SECONDS if server.core.roster.first_size else 1.0
            return finished
        finally:
            server.close()
            agents.stop(patience)


def run(options: Namespace) -> int:
    hosts = Hosts(options)
    name = config.new_run_name()
    resumes = options.resume is not None
    folder = resume.folder_of(options.resume, options.run_dir, options.script) if resumes else options.run_dir
    folder = (folder or RUNS / name).absolute()
    folders = Folders(name)
    folders.open_own(folder, options.script, fixed=options.run_dir is not None, resume=resumes)
    secret = secret_of(options.secret_file, folder, keep=resumes)
    name = folders.states.run
    server = Server(secret.text, hosts.admission, name, folders, options.resume_timeout)

    def greet(public: str) -> None:
        log.info("run %s, recorded in %s, live at http://%s%s", name, folder, public, server.status.link)

    hosts.serve(server, secret, greet, "saving and stopping. Ctrl-C again gives up on the save.")
    code = server.core.exit_code
    log.info(_outcome(code, server.core.verdict))
    if code == exit_codes.FINISHED and folders.resume:
        log.warning("%s was not used: the script did not come to the fit that saved it", folders.resume.path)
    # After a fault with nothing new saved, the same command would only be refused again.
    is_refusal = code == exit_codes.FAULT and not server.has_saved
    if code != exit_codes.FINISHED and not is_refusal and folders.states.newest():
        when = "once that is mended, resume with" if code == exit_codes.FAULT else "to resume, run"
        log.info("%s:\n  %s", when, resume.line(sys.argv[1:], options.script, folder))
    return code


def _outcome(code: int, verdict: str) -> str:
    if code == exit_codes.FINISHED:
        return "the run is done"
    if code == exit_codes.FAULT:
        return f"the run failed: {verdict}"
    return f"the run was cut short: {verdict}" if code == exit_codes.CUT_SHORT else verdict
