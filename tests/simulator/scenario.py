"""A cohort, its work and the faults that befall it."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field, replace

from lightning_flodl.core.options import MODES, Pacing, Resilience, Settings

FAULTS = ("kill", "host", "silence", "nan", "slow", "join", "leave", "pause", "stall", "stop")


@dataclass
class Scenario:
    """`costs` has a list per host, with each rank's seconds per step. A fault is a time and a name from FAULTS.

    `marks` are the ticks of an epoch that hooks wait for. With `sources`, the data are `Shards` of these sizes, and
    `steps` counts their samples.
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
            (rng.uniform(0, horizon), rng.choices(FAULTS, (6, 3, 2, 3, 3, 5, 3, 3, 0.5, 0.5))[0])
            for _ in range(rng.randint(1, 6))
        ]
        settings = Settings(mode, pacing, resilience=resilience)
        stop_every = pacing.align_every or rng.choice((None, 3, 11))
        drawn = cls(hosts, steps, settings, rng.randint(1, 2), stop_every, rng.choice((0, 4)), noise=0.2, faults=faults)
        drawn.marks = tuple(range(0, 200, rng.choice((2, 7, 500))))
        return drawn

    @classmethod
    def with_shards(cls, seed: int) -> Scenario:
        """Sources that are empty, of very different sizes, and fewer than the ranks."""
        drawn, rng = cls.drawn(seed, max_ranks=8), random.Random(seed)
        count = rng.choice((1, 2, 5, 20, 200))
        sizes = [int(rng.choice((0, 0.1, 1, 1, 10)) * rng.uniform(0, 4 * drawn.steps / count)) for _ in range(count)]
        return replace(drawn, steps=sum(sizes), sources=tuple(sizes), marks=())
