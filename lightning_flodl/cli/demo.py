"""`demo`: the same training under DDP, on the fast rank alone and under El Che, side by side."""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from ..core.errors import UsageError
from ..views.record import as_text

SLOWDOWN = 2.5
# Batches, as a share of the fast rank's alone. The two ranks have 1.4 times its speed, and El Che spends part of that
# on more batches. DDP runs at the slow rank's pace, and takes longest even for these.
BATCHES = {"ddp": 0.5, "solo": 1.0, "elche": 1.2}
RUN_SECONDS = 1800
_SYSTEMS = {"ddp": "DDP", "solo": "fast rank alone", "elche": "El Che"}


def run(options: Namespace) -> int:
    print(
        "A small language model learns Python's standard library, on two CPU ranks. Their speeds are emulated, by "
        f"sleeping: rank 1 is {SLOWDOWN:g} times slower.\nEach system trains under a schedule "
        "for its own number of batches.\n",
        flush=True,
    )
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for system, name in _SYSTEMS.items():
            print(f"Training: {name} ...", flush=True)
            result = Path(folder) / f"{system}.json"
            arguments = [str(round(options.batches * BATCHES[system])), str(SLOWDOWN), str(result)]
            command = [sys.executable, "-m", "lightning_flodl.demo", system, *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=RUN_SECONDS)
            if done.returncode:
                raise UsageError(f"The demo failed under {name}. Run `flodl-lightning doctor`.\n{done.stderr[-4000:]}")
            results[system] = json.loads(result.read_text())
    rows: list[tuple[str, ...]] = [
        ("", "seconds", "of the time alone", "validation loss", "accuracy", "batches per rank")
    ]
    for system, name in _SYSTEMS.items():
        seconds, loss, accuracy, batches = results[system]
        measured = (f"{seconds:.1f}", f"{seconds / results['solo'][0]:.2f}", f"{loss:.3f}", f"{accuracy:.1%}")
        rows.append((name, *measured, " + ".join(map(str, batches))))
    print(f"\n{as_text(rows)}")
    return 0
