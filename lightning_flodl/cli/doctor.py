"""`doctor`: checks this host, and each host of a cluster file."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

import psutil

from ..core.errors import UsageError
from ..core.version import PROTOCOL, __version__
from ..views.record import as_text
from ..wire.shared import Memory, SharedMemoryShortage
from . import cluster as clusters
from . import parsing, ssh

Check = tuple[str, bool, str]
PROBE_SECONDS = 120
_MARK = "flodl-doctor "
# In a process of its own: the command line never imports torch.
_TORCH_PROBE = """
import json, torch, lightning
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, lightning.__version__, names]))
"""


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def _software(devices: str) -> list[Check]:
    try:
        done = subprocess.run(
            [sys.executable, "-c", _TORCH_PROBE], capture_output=True, text=True, timeout=PROBE_SECONDS
        )
        torch, lightning, gpus = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return [("versions", False, f"importing torch took more than {PROBE_SECONDS} s: check the driver")]
    except (ValueError, IndexError):
        return [("versions", False, f"{done.stderr.strip().rpartition(chr(10))[2]}: install torch and lightning")]
    fit = _release(torch) >= (2, 11) and _release(lightning) == (2, 6)
    found = f"lightning-flodl {__version__}, torch {torch}, Lightning {lightning}, Python {sys.version.split()[0]}"
    wanted = parsing.devices(devices)
    needed = [
        slot if name == "auto" else int(name[5:])
        for slot, name in enumerate(wanted)
        if name.startswith("cuda") or (name == "auto" and gpus)
    ]
    missing = [f"cuda:{index}" for index in needed if index >= len(gpus)]
    listed = (
        ", ".join(f"cuda:{index} {name}" for index, name in enumerate(gpus)) or f"no GPU, {os.cpu_count()} CPU cores"
    )
    return [
        ("versions", fit, found + ("" if fit else ": install torch>=2.11 and lightning 2.6")),
        ("devices", not missing, listed + (f"; {', '.join(missing)} is missing: change `devices`" if missing else "")),
    ]


def _shared_memory() -> Check:
    try:
        memory = Memory.create(2**20)
        Memory.open(memory.handle)
    except (SharedMemoryShortage, OSError) as error:
        return "shared memory", False, f"{error} It also needs /proc."
    return "shared memory", True, f"{psutil.virtual_memory().available / 2**30:.1f} GiB free"


def _reach(address: str) -> Check:
    host, _, port = parsing.host_and_port(address).rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        return (
            "port",
            False,
            f"cannot reach {address} ({error}): open the port, set `coordinator`, or use `tunnel: true`",
        )
    return "port", True, f"reaches {address}"


def _collect(host: clusters.RemoteHost, process: subprocess.Popen) -> list[Check]:
    try:
        out, err = process.communicate(timeout=PROBE_SECONDS + 30)
    except subprocess.TimeoutExpired:
        return [("ssh", False, f"{host.address} did not answer in {PROBE_SECONDS + 30} s")]
    answers = [line for line in out.decode(errors="replace").splitlines() if line.startswith(_MARK)]
    if not answers:
        last = err.decode(errors="replace").strip().rpartition("\n")[2].strip()
        return [("ssh", False, f"{last} {ssh.explain(host, process.returncode)}")]
    protocol, checks = json.loads(answers[-1].removeprefix(_MARK))
    same = protocol == PROTOCOL
    return [
        ("ssh", True, host.address),
        ("protocol", same, f"{protocol}" + ("" if same else f", not {PROTOCOL}: install {__version__}")),
        *checks,
    ]


def run(options: Namespace) -> int:
    if options.reach:
        print(_MARK + json.dumps([PROTOCOL, [*_software(options.devices), _shared_memory(), _reach(options.reach)]]))
        return 0
    cluster = clusters.read(options.cluster) if options.cluster else clusters.Cluster()
    results: dict[str, list[Any]] = {}
    with ExitStack() as stack:
        try:
            family = socket.AF_INET6 if ":" in options.bind else socket.AF_INET
            stack.enter_context(socket.create_server((options.bind, options.port), family=family))
            port = ("port", True, f"{options.port} is free")
        except OSError as error:
            port = ("port", False, f"cannot listen on {options.port} ({error.strerror}): pass another --port")
        probes = []
        for host in cluster.hosts:
            words = ["doctor", "--devices", host.devices, "--reach", ssh.COORDINATOR]
            process = ssh.start(
                ssh.command(cluster, host, words, options.bind, options.port, os.getcwd()), host.env, capture=True
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            probes.append((host, process))
        results["this host"] = [*_software(options.devices), _shared_memory(), port]
        results |= {host.name: _collect(host, process) for host, process in probes}
    rows = [
        (name, check, "ok" if ok else "FAILED", text) for name, checks in results.items() for check, ok, text in checks
    ]
    print(as_text(rows))  # type: ignore[arg-type]
    if failures := sum(row[2] != "ok" for row in rows):
        raise UsageError(f"{failures} check(s) failed.")
    return 0
