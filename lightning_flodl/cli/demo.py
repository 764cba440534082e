"""Implements `demo`, which runs `lightning_flodl.demo` in a temporary folder and hides Lightning's messages."""

import subprocess
import sys
import tempfile
from argparse import Namespace

from ..core.errors import UsageError
from . import console

RUN_SECONDS = 3600


def run(options: Namespace) -> int:
    command = [sys.executable, "-m", "lightning_flodl.demo", str(options.batches)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True, timeout=RUN_SECONDS)
    if done.returncode and console.has_lost_reader():
        return console.CLOSED_PIPE
    if done.returncode:
        raise UsageError(f"The demo failed. Run `flodl-lightning doctor`.\n{done.stderr[-4000:]}")
    return 0
