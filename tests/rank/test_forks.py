"""A fork leaves its parent's garbage alone."""

import gc
import os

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
