"""Simulated ranks that take every tick: on DDP's batches, or on slices of them."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from lightning_flodl.core.pacing.slices import GlobalBatches, own_samples
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.training import window as w
from tests.simulator.rank import Rank

BATCH = 8


def numbers(spans):
    return [number for span in spans for number in range(*span)]


def global_batches(positions, nominal):
    runs = ((positions // nominal, nominal * BATCH), (1, positions % nominal * BATCH))
    return GlobalBatches(tuple(run for run in runs if all(run)), 1, nominal, positions)


def committed_samples(ledger):
    return set(range(ledger.cursor * BATCH)) - set(numbers(ledger.owed))


class EqualRank(Rank):
    """`stepped` has the position of each step, with the tick that the clock showed after it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stepped = []

    def _announce(self, begin: m.Begin) -> m.Begin:
        place, nominal = self.place, self.world.nominal
        is_in_step = len(self.world.core.roster.active) == nominal and place.ledger.done == place.tick * nominal
        if begin.needs.lockstep or not is_in_step:
            return begin
        return replace(begin, needs=replace(begin.needs, own_tick=place.tick, exact=True, counting=m.Counting()))

    def _take(self):
        self.stepped.append((self._lease[0], self._window._next_tick))
        return super()._take()


class SlicingRank(EqualRank):
    """`taken` and `snapshot` hold each step's samples. A step's time follows them."""

    def samples_in_snapshot(self):
        return [number for step in self.snapshot for number in step]

    def _announce(self, begin: m.Begin) -> m.Begin:
        batches = global_batches(self.world.scenario.steps, self.world.nominal)
        needs = replace(begin.needs, own_tick=batches.ticks_begun(self.place.ledger), counting=m.Counting())
        return replace(begin, stretch=replace(begin.stretch, global_batches=batches), needs=needs)

    def _take_lease(self, lease: w.Lease) -> None:
        plan = self._window.plan
        steps = [numbers(own_samples([step])) for step in plan.slices]
        assert steps[: len(self.taken)] == self.taken, "a step taken ahead was cut anew"
        assert len(steps) >= plan.steps + plan.ahead, "the lease is short"
        self._lease = deque(steps[len(self.taken) :])

    def _step_seconds(self):
        return self.cost * max(1, len(self._lease[0])) / BATCH
