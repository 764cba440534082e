"""Runs seeded fault schedules through the simulator. A broken invariant ends it, with the seed and the last events."""

from __future__ import annotations

import argparse
from collections import Counter

from tests.simulator.scenario import Scenario
from tests.simulator.world import Simulation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    fired, endings, most = Counter(), Counter(), 0
    for seed in range(parser.parse_args().seeds):
        try:
            done = Simulation(Scenario.drawn(seed), seed).run()
        except AssertionError as error:
            raise SystemExit(f"seed {seed}: {error}") from error
        fired += done.fired
        endings[done.ending] += 1
        most = max(most, done.nominal)
    print(f"no invariant broke, with up to {most} ranks\nfaults: {dict(fired)}\nendings: {dict(endings)}")


if __name__ == "__main__":
    main()
