"""Shared memory."""

import resource

import pytest

from lightning_flodl.wire.shared import Memory, SharedMemoryShortage


def test_too_little_shared_memory_names_the_fix():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(SharedMemoryShortage, match=r"4\.0 MiB of shared memory.*Free some memory"):
            Memory.create(2**22)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
