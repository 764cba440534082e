"""Implements `doctor`, which checks that this host and each host of a cluster file can take part in a run."""

import json
import os
import socket
import subprocess
import sys
import threading
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from ..core.errors import UsageError
from ..core.version import PROTOCOL, SUPPORTED_LIGHTNING, SUPPORTED_TORCH, __version__, is_within
from ..views.record import as_text
from ..wire import linux
from ..wire.shared import Memory, SharedMemoryShortage
from . import cluster as clusters, parsing, ssh
from .console import say
from .parsing import PROBE_SECONDS

Check = tuple[str, bool, str]
_MARK = "flodl-doctor "
# In a process of its own: the command line never imports torch. Its argument is the folder that holds this package.
_TORCH_CODE = f"""
import json, sys, torch, lightning
sys.path.append(sys.argv[1])
from lightning_flodl.rank.kernel_check import problem_with
cards = []
for index in range(torch.cuda.device_count()):
    problem = problem_with(torch.device("cuda", index))
    cards.append(["" if problem else torch.cuda.get_device_name(index), problem])
print({_MARK!r} + json.dumps([torch.__version__, lightning.__version__, cards]))
"""
_TORCH_PROBE = (sys.executable, "-c", _TORCH_CODE, str(Path(__file__).parents[2]))


def _software(devices: str) -> list[Check]:
    try:
        done = subprocess.run(_TORCH_PROBE, capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return [("versions", False, f"torch took more than {PROBE_SECONDS} s to start: check the driver")]
    answers = [line for line in done.stdout.splitlines() if line.startswith(_MARK)]
    if not answers:
        cause = done.stderr.strip().rpartition("\n")[2] or f"Python ended with code {done.returncode}"
        return [("versions", False, f"{cause}: install torch and lightning, and check the driver")]
    torch, lightning, cards = json.loads(answers[-1].removeprefix(_MARK))
    return [_versions(torch, lightning), *_devices(devices, cards)]


def _versions(torch: str, lightning: str) -> Check:
    found = f"lightning-flodl {__version__}, torch {torch}, Lightning {lightning}, Python {sys.version.split()[0]}"
    if is_within(torch, SUPPORTED_TORCH) and is_within(lightning, SUPPORTED_LIGHTNING):
        return "versions", True, found
    return "versions", False, f'{found}: pip install "torch{SUPPORTED_TORCH}" "lightning{SUPPORTED_LIGHTNING}"'


def _devices(devices: str, cards: Sequence[tuple[str, str]]) -> list[Check]:
    """Each card has a name, and a problem or an empty text. One that gets no rank does not fail the check."""
    named = parsing.devices(devices, gpus=lambda: len(cards))
    wanted = [f"cuda:{slot}" if name == "auto" and cards else name for slot, name in enumerate(named)]
    present = [f"cuda:{index}" for index in range(len(cards))]
    missing = [name for name in wanted if name.startswith("cuda") and name not in present]
    text = f"{len(cards) or 'no'} GPU{'s' * (len(cards) > 1)}, {os.cpu_count()} CPU cores"
    if missing:
        text += f"; {', '.join(missing)} is missing: change `devices`"
    checks = [("devices", not missing, text)]
    for device, (name, problem) in zip(present, cards, strict=True):
        if not problem:
            checks.append((device, True, f"{name} runs a kernel"))
        elif device in wanted:
            checks.append((device, False, problem))
        else:
            checks.append((device, True, f"It gets no rank, and could not take one. {problem}"))
    return checks


def _shared_memory() -> Check:
    try:
        Memory.create(2**20)
    except (SharedMemoryShortage, OSError) as error:
        return "shared memory", False, str(error)
    return "shared memory", True, f"{linux.available_memory() / 2**30:.1f} GiB free"


def _reach(address: str) -> Check:
    parts = urlsplit(f"//{(address := parsing.host_and_port(address))}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), timeout=5).close()
    except OSError as error:
        fix = "open the port, set `coordinator`, or use `tunnel: true`"
        return "port", False, f"cannot reach {address} ({error}): {fix}"
    return "port", True, f"reaches {address}"


def _answer(listener: socket.socket) -> None:
    """Close each connection at once, since ssh does not end while one through its tunnel is open."""
    with suppress(OSError):
        while True:
            listener.accept()[0].close()


def _collect(host: clusters.RemoteHost, process: subprocess.Popen[bytes]) -> list[Check]:
    try:
        out, err = process.communicate(timeout=PROBE_SECONDS + 30)
    except subprocess.TimeoutExpired:
        return [("ssh", False, f"{host.address} did not answer in {PROBE_SECONDS + 30} s")]
    answers = [line for line in out.decode(errors="replace").splitlines() if line.startswith(_MARK)]
    if not answers:
        last = err.decode(errors="replace").strip().rpartition("\n")[2].strip()
        return [("ssh", False, f"{last} {ssh.explain(host, process.returncode)}")]
    protocol, checks = json.loads(answers[-1].removeprefix(_MARK))
    fix = "" if protocol == PROTOCOL else f", not {PROTOCOL}: install {__version__}"
    return [("ssh", True, host.address), ("protocol", not fix, f"{protocol}{fix}"), *checks]


def run(options: Namespace) -> int:
    if options.reach:
        say(_MARK + json.dumps([PROTOCOL, [*_software(options.devices), _shared_memory(), _reach(options.reach)]]))
        return 0
    cluster = clusters.read(options.cluster) if options.cluster else clusters.Cluster()
    with ExitStack() as stack:
        try:
            both = options.bind == "*" and socket.has_dualstack_ipv6()
            bind = options.bind.strip("[]*")
            family = socket.AF_INET6 if both or ":" in bind else socket.AF_INET
            listener = socket.create_server((bind, options.port), family=family, dualstack_ipv6=both)
            threading.Thread(target=_answer, args=[stack.enter_context(listener)], daemon=True).start()
            port = ("port", True, f"{options.port} is free")
        except OSError as error:
            port = ("port", False, f"cannot listen on {options.port} ({error.strerror}): pass another --port")
        probes = []
        for host in cluster.hosts:
            words = ["doctor", "--devices", host.devices, "--reach", ssh.COORDINATOR]
            there = replace(host, directory="~") if host.sync else host  # `launch` will make its directory.
            process = ssh.start(ssh.command(cluster, there, words, bind or "*", options.port), host.env, capture=True)
            stack.callback(process.wait)
            stack.callback(process.kill)
            probes.append((host, process))
        results = {"this host": [*_software(options.devices), _shared_memory(), port]}
        results |= {host.name: _collect(host, process) for host, process in probes}
    rows = [(host, what, "ok" if ok else "FAILED", text) for host in results for what, ok, text in results[host]]
    say(as_text(rows))
    if failures := sum(row[2] != "ok" for row in rows):
        raise UsageError(f"{failures} check(s) failed.")
    return 0
