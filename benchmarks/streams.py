"""Whole epochs on `Shards` over each streaming library, as a share of the ranks' summed solo throughput.

It needs datasets, webdataset and litdata, and runs the recipes of docs/streams.md.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import torch
from torch.utils.data import DataLoader

from rig import libraries
from tests.support.counting import Visits, visits

from . import harness
from .pace import Pace, calibrate
from .throughput import Model

LIBRARIES = ("datasets", "webdataset", "litdata")
SHARDS = 64
BATCH = 4
EPOCHS = 2


class Counts(Model):
    def __init__(self, samples: int) -> None:
        super().__init__()
        self.visits = Visits(samples, EPOCHS)

    def training_step(self, batch: Any) -> torch.Tensor:
        return super().training_step(batch) + self.visits(batch["cls"], self.current_epoch)


def epochs(library: str, folder: str, samples: int) -> str:
    """The ranks' solo speeds are those of the same model on data that cost nothing."""

    def solo(sleep: float) -> Pace:
        pace = Pace(lambda _: sleep)
        batches = DataLoader([{"cls": 0}] * 150 * BATCH, BATCH)
        harness.trainer("solo", "cpu", pace, max_steps=150).fit(Counts(samples), batches)
        return pace

    sleep, before, _ = calibrate(solo, 0.02, 2.5 if harness.rank() else 1)
    model = Counts(samples)
    pace = Pace(lambda _: sleep)
    loader = DataLoader(libraries.recipe(library, f"{folder}/data"), BATCH, num_workers=2)
    harness.trainer("cpu_cadence", "cpu", pace, max_epochs=EPOCHS).fit(model, loader)
    speeds = harness.everyone((before + 1 / solo(sleep).step) / 2)
    once = "each sample once" if visits(model.visits.rows) == [1] * samples * EPOCHS else "SAMPLES LOST OR REPEATED"
    share = EPOCHS * samples / BATCH / pace.seconds / sum(speeds)
    steps = [f"{1000 / each:.0f}" for each in speeds]
    return f"{library}: {share:.1%} of summed solo, with steps of {' and '.join(steps)} ms; {once}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="*", default=LIBRARIES, choices=LIBRARIES)
    parser.add_argument("--samples", type=int, default=SHARDS * 100)
    options = parser.parse_args()
    print("Slowness is emulated, by sleeping.")
    for library in options.libraries:
        with tempfile.TemporaryDirectory() as folder:
            libraries.write(library, f"{folder}/data", options.samples, SHARDS)
            print(harness.on_ranks("benchmarks.streams:epochs", 2, library, folder, options.samples), flush=True)


if __name__ == "__main__":
    main()
