"""The coordinator's CPU time per window, with simulated hosts that speak the real protocol over TCP."""

from __future__ import annotations

import argparse
import math
import os
import random
import tempfile
import time
from typing import Any

import psutil
import zmq

from lightning_flodl.core.averaging.layout import TensorSpec, lay_out
from lightning_flodl.core.averaging.mass import MeanProducts, Products
from lightning_flodl.core.options import Pacing, Settings
from lightning_flodl.core.pacing.ledger import LedgerState
from lightning_flodl.core.pacing.speed import Timing
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar import config, uplink
from rig.processes import SECRET, free_port

LAYOUT = lay_out([TensorSpec("weight", "trained", "float32", (16,), 4)], momentum=False)


class Host:
    """Answers at once for all its ranks. Without `chunks` it sends no tensor, so what is measured is control."""

    def __init__(self, context: zmq.Context, address: str, number: int, ranks: int, folder: str, chunks: bool) -> None:
        hello = m.Hello(f"host{number}", ("cpu",) * ranks)
        self.control, self.data, _ = uplink.connect(context, address, SECRET, lambda: hello, 30, bool)
        self.folder = folder
        self.ranks = ranks
        self.chunks = chunks
        self.windows = 0
        self.members: list[int] = []
        self.plans: dict[int, m.Plan] = {}

    def _all(self, item: Any) -> None:
        self.control.send(m.FromRanks(tuple((member, item) for member in self.members)))

    def _report(self) -> None:
        reports = []
        for member, plan in self.plans.items():
            cost = (0.01, 0.025)[member % 2] * random.uniform(0.98, 1.02)
            window_end = m.WindowEnd(window=plan.terms.window, steps=plan.steps)
            timing = Timing(cost * plan.steps, cost)
            reports.append((member, m.Report(window_end=window_end, timing=timing, loss=random.random())))
        self.control.send(m.FromRanks(tuple(reports)))
        self.plans = {}

    def on(self, message: Any) -> None:
        match message:
            case m.Seat(member, view=view):
                self.members.append(member)
                self.size = len(view.members)
                if len(self.members) == self.ranks:
                    self._all(m.Configure(Settings(pacing=Pacing(window=10)), self.folder))
            case m.ToRanks(item=m.Configured()):
                self._all(m.Describe({}))
                self._all(m.Seed(LAYOUT, 0))
            case m.ToRanks((member,), m.Plan() as plan):
                self.plans[member] = plan
            case m.Reduce() if self.chunks:
                self.data.send(m.Chunk(message.round, 0, bytes(64)))
            case m.Reduce() | m.Chunk():
                products = {member: Products(1 + random.random(), 0.5, 0.1) for member in self.members}
                self.control.send(m.Staged(message.round, products, MeanProducts(0.5, 0.1, 100.0)))
            case m.Commit(outcome=None):
                stretch = m.Stretch(epoch=0, total=10**9, ledger=LedgerState(), limit=10**9)
                ticks = m.Ticks(nominal=self.size, tick=0, stop=math.inf)
                self._all(m.Begin(stretch=stretch, ticks=ticks, needs=m.Needs(prefetch=4), pace=m.Pace()))
            case m.Commit():
                self.plans = message.plans
                self.windows = self.windows + 1
        if len(self.plans) == self.ranks:
            self._report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=32)
    parser.add_argument("--ranks", type=int, default=8, help="per host")
    parser.add_argument("--windows", type=int, default=300)
    parser.add_argument("--chunks", action="store_true", help="also reduce a model of one tiny chunk")
    options = parser.parse_args()
    address = f"tcp://127.0.0.1:{free_port()}"
    size = options.hosts * options.ranks
    coordinator = config.start(config.CoordinatorConfig([address], SECRET, "benchmark", size, os.getpid()))
    context = zmq.Context()
    try:
        with tempfile.TemporaryDirectory() as folder:
            hosts = [Host(context, address, n, options.ranks, folder, options.chunks) for n in range(options.hosts)]
            endpoints = [(host, endpoint) for host in hosts for endpoint in (host.control, host.data)]
            marks = []
            deadline = time.monotonic() + 300
            for goal in (20, 20 + options.windows):
                while hosts[-1].windows < goal:
                    assert time.monotonic() < deadline, "the coordinator has stopped answering"
                    zmq.zmq_poll([(endpoint.endpoint.socket, zmq.POLLIN) for _, endpoint in endpoints], 100)
                    for host, endpoint in endpoints:
                        endpoint.tick(time.monotonic(), 30.0)
                        for message in endpoint.events(time.monotonic()):
                            host.on(message)
                marks.append(sum(psutil.Process(coordinator.pid).cpu_times()[:2]))
    finally:
        coordinator.kill()
        coordinator.wait()
        context.destroy(0)
    each = 1000 * (marks[1] - marks[0]) / options.windows
    print(f"{size} ranks on {options.hosts} hosts: {each:.2f} ms of the coordinator's CPU per window, all threads")


if __name__ == "__main__":
    main()
