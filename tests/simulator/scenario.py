"""A cohort, its work and the faults that befall it."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field, replace

from lightning_flodl.core.options import MODES, Pacing, Resilience, Settings

# Each fault, and how often it is drawn.
FAULTS = {
    "kill": 6,
    "host": 3,
    "silence": 2,
    "nan": 3,
    "slow": 3,
    "join": 5,
    "leave": 3,
    "pause": 3,
    "stop": 0.5,
    "freeze": 3,  # SIGSTOP, for good.
    "brief_freeze": 1,  # For less than the heartbeat timeout.
    "brief_gil": 1,  # The process runs and its main thread does not, for less than the stall timeout.
    "stuck_stepping": 0.6,
    "stuck_waiting": 0.8,
    "stuck_between_segments": 0.6,
    "stuck_halted": 0.4,  # These two come with a stop.
    "stuck_saving": 0.4,
    "unfinished_round": 0.6,  # A relay, or a rank that goes on listening, never reports its part.
}
# These are laid for a rank or a relay, and fire when it gets there. Only they may end a run as a stall.
TRAPS = {fault for fault in FAULTS if fault.startswith("stuck_")} | {"unfinished_round"}


@dataclass
class Scenario:
    """`costs` has a list per host, with each rank's seconds per step. A fault is a time and a name from FAULTS.

    `marks` are the ticks of an epoch that hooks wait for. With `sources`, the data are `Shards` of these sizes, and
    `steps` counts their samples. Each agent starts a rank again up to `restarts` times.
    """

    costs: list[list[float]]
    steps: int
    settings: Settings = field(default_factory=Settings)
    epochs: int = 1
    stop_every: int | None = None
    depth: int = 0
    latency: float = 1e-4
    reduce_seconds: float = 1e-3
    noise: float = 0.0
    faults: list[tuple[float, str]] = field(default_factory=list)
    marks: tuple[int, ...] = ()
    sources: tuple[int, ...] = ()
    restarts: int = 0

    @classmethod
    def drawn(cls, seed: int, max_ranks: int = 64) -> Scenario:
        rng = random.Random(seed)
        ranks = min(max_ranks, int(2 ** rng.uniform(0, math.log2(max_ranks) + 0.2)))
        hosts: list[list[float]] = [[] for _ in range(rng.randint(1, min(ranks, 8)))]
        for rank in range(ranks):
            hosts[rank % len(hosts)].append(0.01 * rng.choice((1, 1, 2.5, 10)) * rng.uniform(0.9, 1.1))
        mode = rng.choice(MODES)
        windowed = not mode.endswith("_sync")
        pacing = Pacing(
            window=rng.choice((None, None, 3)) if windowed else None,
            max_batch_diff=rng.choice((None, None, None, 0, 4)),
            align_every=rng.choice((None, None, 5)),
        )
        resilience = Resilience(3.0, 6.0, rng.choice((1, 1, 1, max(1, ranks // 2))), rng.choice((None, None, None, 2)))
        steps = rng.randint(1, ranks * (40 if windowed else 8))
        horizon = 0.05 * steps / ranks + 0.01
        faults = [
            (rng.uniform(0, horizon), rng.choices(list(FAULTS), list(FAULTS.values()))[0])
            for _ in range(rng.randint(1, 6))
        ]
        settings = Settings(mode, pacing, resilience=resilience)
        stop_every = pacing.align_every or rng.choice((None, 3, 11))
        drawn = cls(hosts, steps, settings, rng.randint(1, 2), stop_every, rng.choice((0, 4)), noise=0.2, faults=faults)
        drawn.marks = tuple(range(0, 200, rng.choice((2, 7, 500))))
        drawn.restarts = rng.choice((0, 1))
        if ranks == 1 and rng.random() < 0.5:  # It began alone, and the faults find it in company.
            faults.insert(0, (0.0, "join"))
        return drawn

    @classmethod
    def with_shards(cls, seed: int) -> Scenario:
        """Sources that are empty, of very different sizes, and fewer than the ranks."""
        drawn, rng = cls.drawn(seed, max_ranks=8), random.Random(seed)
        count = rng.choice((1, 2, 5, 20, 200))
        sizes = [int(rng.choice((0, 0.1, 1, 1, 10)) * rng.uniform(0, 4 * drawn.steps / count)) for _ in range(count)]
        return replace(drawn, steps=sum(sizes), sources=tuple(sizes), marks=())

    @classmethod
    def dealt(cls, deal: str, seed: int) -> Scenario:
        drawn = cls.drawn(seed, max_ranks=8)
        pacing = replace(drawn.settings.pacing, deal=deal)
        return replace(drawn, settings=replace(drawn.settings, pacing=pacing), marks=())
