"""A simulated rank that reads `Shards`, with the real rank's code. Only the workers' processes are left out."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from itertools import accumulate

from torch.utils.data import DataLoader

from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.training import window as w
from lightning_flodl.data.lanes import Lane, Reader
from lightning_flodl.data.shards import Shards
from lightning_flodl.engine.loaders.leased import LeasedSources
from lightning_flodl.engine.progress import Progress
from tests.simulator.rank import Rank

BATCH, LANES = 3, 2


def sources_of(sizes):
    return [range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def committed(sizes, ledger):
    """The samples that the ledger has as committed."""
    sources, offsets = sources_of(sizes), dict(ledger.offsets)
    parts = (sources[at][: offsets.get(at, 0)] if at in ledger.open else sources[at] for at in range(ledger.cursor))
    return [sample for part in parts for sample in part]


class ReadsAhead(Lane):
    def __init__(self, loader, depth):
        super().__init__(loader, 0, list)
        self._reader, self._depth, self._ready = Reader(loader.dataset, BATCH, list, drop_last=False), depth, deque()

    def start(self):
        while len(self._ready) < self._depth:
            self._ready.append(self._reader[self.request])

    def take(self):
        self._ready.append(self._reader[self.request])
        return self._ready.popleft()

    def stop(self):
        self._ready, self.dry_on = deque(), None


class ReadingRank(Rank):
    """`taken` and `snapshot` hold each step's samples."""

    sized = False

    def __init__(self, world, *seat):
        loader = DataLoader(Shards(sources_of(world.scenario.sources), iter, shuffle=False), BATCH)
        self.source = LeasedSources(loader, None, lambda: None, lockstep=False)
        self.source._lanes = deque(ReadsAhead(loader, world.scenario.depth) for _ in range(LANES))
        self._reads_epoch = -1
        super().__init__(world, *seat)

    @property
    def exhausted(self):
        return self.source.exhausted

    def samples_in_snapshot(self):
        return [sample for batch in self.snapshot for sample in batch]

    def _extent(self):
        return math.inf

    def _announce(self, begin):
        if self._reads_epoch != self.place.epoch:
            self._reads_epoch = self.place.epoch
            self.source.end_epoch()
            self.source.begin_epoch(Progress(1, 0, 0, self.place.epoch))
        stretch = replace(begin.stretch, total=None, sources=self.source.sources)
        return replace(begin, stretch=stretch, needs=replace(begin.needs, wants=self.source.wants))

    def _take_lease(self, lease: w.Lease):
        self.source.lease(lease)

    def _take(self):
        self.source.begin_step()
        self.source.begin_batch()
        return self.source.take()[0]

    def _hand_in(self):
        return self.source.hand_in()

    def _restart(self):
        self.source.rewind(self.place.ledger)

    def _is_complete(self, outcome: m.Outcome):
        return outcome.drained
