"""Runs cases one after the other on one cohort: `python -m tests.compat.runner SYSTEM RANKS FOLDER [CASE ...]`."""

import json
import logging
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

import lightning as L

from tests.compat import cases
from tests.compat.kit import Kit


def main(system, ranks, folder, *names):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for name in names or cases.CASES:
        function = cases.CASES[name]
        if system == "ddp" and not function.ddp:
            continue
        L.seed_everything(0, verbose=False)
        started = time.monotonic()
        try:
            result = {"value": function(Kit(system, int(ranks), Path(folder) / name))}
        except Exception:
            result = {"error": traceback.format_exc()}
        result["seconds"] = time.monotonic() - started
        (Path(folder) / f"{name}.{os.environ.get('LOCAL_RANK', 0)}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
