"""Relays and the root, on real shared memory, with their messages passed by hand."""

from collections import deque
from functools import partial

import numpy as np
import pytest

from lightning_flodl.core.averaging import layout as layouts, mass
from lightning_flodl.core.cohort.commands import Committed, OpenRoot
from lightning_flodl.core.options import OuterRule
from lightning_flodl.core.protocol.messages import Commit, Reduce, Spoiled
from lightning_flodl.sidecar.relay import IN_FLIGHT, Relay
from lightning_flodl.sidecar.root import Root
from lightning_flodl.wire.shared import Memory

SIZE = 2**21
LAYOUT = layouts.lay_out(
    [layouts.TensorSpec(kind, kind, "float32", (SIZE,), 4) for kind in ("trained", "carried")], momentum=False
)
TRAINED, FROZEN = slice(SIZE, None), slice(0, SIZE)


class Cohort:
    def __init__(self, hosts):
        self.hosts, self.told, self.sent, self.peak, self.rounds = hosts, [], 0, 0, 0
        self.queue = deque()
        self.root = Root(lambda host, chunk: self.queue.append(lambda: self.relays[host].chunk(chunk)))
        self.relays = [
            Relay(self.told.append, lambda chunk, host=host: self._up(host, chunk)) for host in range(len(hosts))
        ]
        self.slots = {member: Memory.create(LAYOUT.nbytes) for members in hosts for member in members}
        for relay, members in zip(self.relays, hosts, strict=True):
            for member in members:
                relay.share(member, LAYOUT, self.slots[member])
        self.start = np.random.default_rng(0).normal(size=2 * SIZE).astype(np.float32)
        self.start[:2] = -0.0, -np.inf
        self.values(0)[:] = self.start
        self.reduce({0: 1.0}, seed=True)
        for member in self.slots:
            self.values(member)[:] = self.start

    def values(self, member):
        return self.slots[member].bytes.view(np.float32)

    def _up(self, host, chunk):
        self.sent += len(chunk.data)
        self.queue.append(lambda: self.root.chunk(host, chunk))
        self.peak = max(self.peak, len(self.queue))

    def reduce(self, masses, rule="mean", **options):
        self.rounds, self.sent, weights = self.rounds + 1, 0, mass.weigh(masses)
        self.told.clear()
        commits = options.pop("commits", True)
        options["hosts"] = len(self.hosts) * (len(self.hosts) > 1)
        reduce = partial(Reduce, round=self.rounds, rule=OuterRule(rule), **options)
        self.root.open(OpenRoot(reduce(weights={}), LAYOUT, tuple(range(len(self.hosts)))))
        for relay, members in zip(self.relays, self.hosts, strict=True):
            relay.reduce(reduce(weights={m: weights[m] for m in members if m in weights}))
        while self.queue:
            self.queue.popleft()()
        if not commits or any(isinstance(each, Spoiled) for each in self.told):
            return None
        self.products = {member: each for staged in self.told for member, each in staged.ranks.items()}
        scale = mass.step_scale(OuterRule(rule), self.products, self.told[0].mean)
        self.root.commit(Committed(Commit(round=self.rounds, scale=scale), LAYOUT, None))
        results = [
            relay.memory(relay.commit(Commit(round=self.rounds, scale=scale)).average).bytes[: LAYOUT.nbytes]
            for relay in self.relays
        ]
        assert all(np.array_equal(result, results[0]) for result in results)
        return results[0].view(np.float32)


@pytest.mark.parametrize("hosts", [[[0, 1, 2, 3]], [[0, 1, 2], [3]], [[0], [1], [2], [3]]])
def test_folds_nest_and_frozen_values_are_neither_sent_nor_changed(hosts):
    cohort, steps = Cohort(hosts), np.random.default_rng(1).normal(0, 0.01, (3, SIZE)).astype(np.float32)
    for member, step in enumerate(steps):
        cohort.values(member)[TRAINED] -= step
    cohort.values(3)[:] = np.nan  # It has no mass, so it is not read.
    average = cohort.reduce({0: 5, 1: 2, 2: 1, 3: 0})
    mean = np.array([5, 2, 1]) / 8 @ steps
    np.testing.assert_allclose(average[TRAINED], cohort.start[TRAINED] - mean, atol=1e-6)
    assert average[FROZEN].tobytes() == cohort.start[FROZEN].tobytes()
    assert cohort.sent == {1: 0, 2: 1, 4: 3}[len(hosts)] * 4 * SIZE and cohort.peak <= IN_FLIGHT
    divergence = np.linalg.norm(steps[1] - mean) / np.linalg.norm(average[TRAINED])
    assert mass.divergences([cohort.products[1]], cohort.told[0].mean)[0] == pytest.approx(divergence, rel=0.02)


@pytest.mark.parametrize("hosts", [[[0, 1]], [[0], [1]]])
def test_restore_and_a_round_that_is_repeated(hosts):
    cohort, steps = Cohort(hosts), np.random.default_rng(1).normal(0, 0.01, (2, SIZE)).astype(np.float32)
    for member, step in enumerate(steps):
        cohort.values(member)[TRAINED] -= step
    kept, cohort.values(1)[-1] = cohort.values(1)[-1], np.inf
    assert cohort.reduce({0: 1, 1: 1}) is None and Spoiled(2, (1,)) in cohort.told
    cohort.values(1)[-1] = kept
    moved = cohort.reduce({0: 1, 1: 1}, "restore")[TRAINED] - cohort.start[TRAINED]
    assert np.linalg.norm(moved) == pytest.approx(np.linalg.norm(steps[0]), rel=0.01)


def test_bfloat16_halves_the_bytes_and_keeps_small_updates():
    cohort = Cohort([[0], [1]])
    for member in (0, 1):
        cohort.values(member)[TRAINED] -= 1e-4
    average = cohort.reduce({0: 1, 1: 1}, wire_dtype="bfloat16")
    assert cohort.sent == 2 * 2 * SIZE
    np.testing.assert_allclose(cohort.start[TRAINED] - average[TRAINED], 1e-4, rtol=0.02)


@pytest.mark.parametrize(("wire_dtype", "share"), [("int8", 0.26), ("int4", 0.135)])
def test_what_quantizing_rounds_away_arrives_later_and_once(wire_dtype, share):
    """Every other round is thrown away, as after a death, and in one a host has no steps."""
    cohort, steps = Cohort([[0], [1]]), np.random.default_rng(1).normal(0, 0.01, (2, SIZE)).astype(np.float32)
    average, errors = cohort.start, []
    for number, masses in enumerate([{0: 1, 1: 1}, {0: 1, 1: 0}, *[{0: 1, 1: 1}] * 4]):
        for member, step in enumerate(steps):
            cohort.values(member)[:] = average
            cohort.values(member)[TRAINED] -= 0 if number else step
        cohort.reduce(masses, wire_dtype=wire_dtype, commits=False)
        average = cohort.reduce(masses, wire_dtype=wire_dtype).copy()
        assert 0 < cohort.sent <= share * 2 * 4 * SIZE and average[FROZEN].tobytes() == cohort.start[FROZEN].tobytes()
        errors.append(np.abs(cohort.start[TRAINED] - average[TRAINED] - steps.mean(0)).max())
    assert errors[0] > 1e-4 and errors[-1] < 1e-5
