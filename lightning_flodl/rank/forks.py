"""Keeps a process that a rank forks, such as a DataLoader's worker, from collecting the rank's garbage."""

import functools
import gc
import os


@functools.cache
def leave_garbage_to_parent() -> None:
    """Hide from each later fork's garbage collector all that the fork has inherited.

    To free a tensor that another CUDA stream has used is a call to CUDA, and in a fork that call aborts the process.
    """
    os.register_at_fork(after_in_child=gc.freeze)
