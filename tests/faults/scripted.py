"""Fires the faults that a training script is given as JSON on its command line, and keeps its notes.

A fault is {"at": where, "rank": first rank, "step": from which step, "do": what}. Each fires once over all processes,
and leaves a file in `fired/` when it does.
"""

import errno
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch

SPEC = json.loads(sys.argv[1])
OUT = Path(SPEC.get("out", ".")).absolute()
FIRST_RANK = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
SAMPLES, EPOCHS, VALIDATION = SPEC.get("samples", 1200), SPEC.get("epochs", 1), 60


def note(**facts):
    with (OUT / "notes.jsonl").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), "time": time.time(), **facts}) + "\n")


def fire(at, step=0):
    for number, fault in enumerate(SPEC.get("faults", [])):
        if fault["at"] == at and fault.get("rank", FIRST_RANK) == FIRST_RANK and step >= fault.get("step", 0):
            (OUT / "fired").mkdir(exist_ok=True)
            try:
                (OUT / "fired" / str(number)).touch(exist_ok=False)
            except FileExistsError:
                continue
            note(fault=number)
            act(fault["do"])


def act(what):
    if what == "hang":
        time.sleep(600)
    elif what == "wait":
        while not (OUT / "go").exists():
            time.sleep(0.01)
    elif what == "pause":
        time.sleep(4)
    elif what == "exit":
        sys.exit(3)
    elif what == "kill a worker":
        multiprocessing.active_children()[0].kill()
    elif what.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, what))
    else:
        errors = {"oom": torch.OutOfMemoryError("CUDA out of memory"), "bug": ZeroDivisionError("on purpose")}
        raise errors.get(what, OSError(errno.EIO, "Input/output error"))


class DiesWhenSaved:
    """Sits in the middle of a checkpoint, so that a fault comes while the file is half written."""

    def __init__(self, step):
        self.step = step

    def __reduce__(self):
        fire("checkpoint", self.step)
        return bytearray, ()
