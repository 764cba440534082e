"""A fork leaves its parent's garbage alone."""

import gc
import os
import subprocess
import sys

import pytest
import torch

from lightning_flodl.rank import forks


def test_a_fork_collects_its_own_garbage_and_not_its_parents():
    freed = []

    class Cycle:
        def __init__(self, name):
            self.name, self.itself = name, self

        def __del__(self):
            freed.append(self.name)

    forks.leave_garbage_to_parent()
    gc.disable()
    try:
        Cycle("the parent's")
        if (child := os.fork()) == 0:
            Cycle("its own")
            gc.collect()
            os._exit(0 if freed == ["its own"] else 1)
    finally:
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0
    gc.collect()
    assert freed == ["the parent's"]


COLLECTS_IN_A_FORK = """
import gc, os, sys, torch
from lightning_flodl.rank import forks

if sys.argv[1] == "with":
    forks.leave_garbage_to_parent()
gc.disable()
cycle = [torch.ones(8, device="cuda")]
cycle[0].record_stream(torch.cuda.Stream())
cycle.append(cycle)
del cycle
if (child := os.fork()) == 0:
    gc.collect()
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_fork_would_abort_over_a_tensor_that_another_stream_has_used():
    with_it, without = (
        subprocess.run([sys.executable, "-c", COLLECTS_IN_A_FORK, word], capture_output=True, text=True, timeout=120)
        for word in ("with", "without")
    )
    assert with_it.returncode == 0, with_it.stderr
    assert without.returncode == 1 and "initialization error" in without.stderr
