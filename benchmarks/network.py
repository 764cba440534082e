"""Traffic, reduce time, the root's memory and async waiting across hosts. Needs root: hosts are network namespaces."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import median

import psutil

from rig.network import Network

from .launched import Launched, launched

MIB = 24
_SINK = "import socket; c = socket.create_server(('', 9000)).accept()[0]\nwhile c.recv(2**20): pass"
_SOURCE = """
import socket, sys, time
for _ in range(100):
    try: c = socket.create_connection((sys.argv[1], 9000)); break
    except OSError: time.sleep(0.05)
t = time.perf_counter(); c.sendall(bytes(int(sys.argv[2]))); c.shutdown(1); c.recv(1); print(time.perf_counter() - t)
"""


@contextmanager
def cohort(
    network: Network, devices: list[int], mib: float = MIB, step: float = 0.05, **strategy: object
) -> Iterator[Launched]:
    with launched(mib=mib, step=step, strategy=strategy) as run:
        run.launch("--devices", devices[0], "--min-ranks", sum(devices), prefix=network.on(0))
        for host, count in enumerate(devices[1:], 1):
            run.join(network.address(0), "--devices", count, prefix=network.on(host))
        yield run


def wire_seconds(network: Network) -> float:
    """One model, one way, over a bare TCP connection."""
    with subprocess.Popen([*network.on(0), sys.executable, "-c", _SINK]):
        source = [*network.on(1), sys.executable, "-c", _SOURCE, network.address(0), str(MIB * 2**20)]
        return float(subprocess.run(source, capture_output=True, check=True, timeout=60).stdout)


def traffic() -> None:
    for wire_dtype in ("float32", "bfloat16", "int8", "int4"):
        options = {"pacing": {"window": 4}, "averaging": {"wire_dtype": wire_dtype}}
        with closing(Network(2)) as network, cohort(network, [1, 3], step=0.1, **options) as run:
            first = len(run.windows(len(run.windows(2)) + 1))
            before = network.traffic(1)
            count = len(run.windows(first + 10)) - first
            after = network.traffic(1)
            sent, received = ((new - old) / count / MIB / 2**20 for new, old in zip(after, before, strict=True))
            print(f"a host with 3 ranks, {wire_dtype}: sends {sent:.3f} models per window, receives {received:.3f}")


def reduce_time() -> None:
    with closing(Network(2)) as network, cohort(network, [1, 1], pacing={"window": 2}) as run:
        wires = {}
        for mbit in (1000, 200):
            network.limit(mbit)
            first = len(run.windows(2)) + 1
            wires[mbit] = median(row["reduce_seconds"] for row in run.windows(first + 7)[first:])
    for mbit, seconds in wires.items():
        with closing(Network(2)) as network:
            network.limit(mbit)
            wire = wire_seconds(network)
        print(
            f"{mbit} Mbit/s, emulated: a reduce takes {seconds:.3f} s, {seconds / wire:.2f} x one model's {wire:.3f} s"
        )


def root_memory() -> None:
    for hosts in (2, 8):
        with closing(Network(hosts + 1)) as network, cohort(network, [0] + [1] * hosts, pacing={"window": 2}) as run:
            run.windows(8)
            status = psutil.Process(run.launcher.process.pid)
            with open(f"/proc/{status.pid}/status") as file:
                peak = next(int(line.split()[1]) for line in file if line.startswith("VmHWM")) / 1024
            print(f"the root with {hosts} hosts and a model of {MIB} MiB: peak {peak:.0f} MiB")


def async_waiting() -> None:
    for mode in ("cpu_cadence", "cpu_async"):
        with closing(Network(2)) as network:
            network.limit(100)
            with cohort(network, [1, 1], mib=2, step=0.02, mode=mode, pacing={"window": 27}) as run:
                rows = run.windows(24)[4:]
        seconds = sum(row["seconds"] for row in rows)
        steps = sum(sum(row["compute_seconds"]) for row in rows) / 2
        reduce = sum(row["reduce_seconds"] for row in rows)
        print(
            f"{mode}: a reduce is {reduce / steps:.0%} of a window's steps; "
            f"ranks are not stepping {1 - steps / seconds:.1%} of the time"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (traffic, reduce_time, root_memory, async_waiting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", default=list(parts), choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()
