"""Runs seeded fault schedules through the simulator. A broken invariant ends it, with the seed and the last events."""

from __future__ import annotations

import argparse
from collections import Counter
from functools import partial

from tests.simulator.scenario import Scenario
from tests.simulator.world import Simulation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--shards", action="store_true", help="train on Shards, and not on a list")
    parser.add_argument("--deal", choices=("equal", "samples"), help="have every rank take every tick")
    options, fired, endings, most = parser.parse_args(), Counter(), Counter(), 0
    draw = Scenario.with_shards if options.shards else Scenario.drawn
    if options.deal:
        draw = partial(Scenario.dealt, options.deal)
    for seed in range(options.seeds):
        try:
            done = Simulation(draw(seed), seed).run()
        except AssertionError as error:
            raise SystemExit(f"seed {seed}: {error}") from error
        fired += done.fired
        endings[done.ending] += 1
        most = max(most, done.nominal)
    print(f"no invariant broke, with up to {most} ranks\nfaults: {dict(fired)}\nendings: {dict(endings)}")


if __name__ == "__main__":
    main()
