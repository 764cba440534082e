"""Runs cases one after the other on one cohort: `python -m tests.compat.runner SYSTEM RANKS FOLDER [CASE ...]`.

The cases share their processes only to save the imports. Each finds the same state, whatever has run before it.
"""

import functools
import json
import logging
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

import lightning as L
from lightning.fabric.utilities import registry

from lightning_flodl.engine.model import model
from tests.compat import cases
from tests.compat.kit import Kit


def start_ranks(kit):
    """A script's first Trainer call starts its other ranks. So that no case is that call, this one comes first."""
    kit.fit(max_steps=1, val=None)


def forget_earlier_cases():
    # A script's later fit treats a tensor differently if an earlier fit has trained one of its shape.
    model._TRAINED_SHAPES.clear()
    L.seed_everything(0, verbose=False)


def main(system, ranks, folder, *names):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    # Each new Trainer would read the entry points of every installed package again.
    registry.entry_points = functools.cache(registry.entry_points)
    start_ranks(Kit(system, int(ranks), Path(folder) / "start"))
    for name in names or cases.CASES:
        function = cases.CASES[name]
        if system == "ddp" and not function.ddp:
            continue
        forget_earlier_cases()
        started = time.monotonic()
        try:
            result = {"value": function(Kit(system, int(ranks), Path(folder) / name))}
        except Exception:
            result = {"error": traceback.format_exc()}
        result["seconds"] = time.monotonic() - started
        (Path(folder) / f"{name}.{os.environ.get('LOCAL_RANK', 0)}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
