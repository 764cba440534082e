"""Shared memory."""

import resource
from contextlib import closing

import pytest

from lightning_flodl.sidecar.config import new_address
from lightning_flodl.wire.descriptors import DescriptorSocket, Desk
from lightning_flodl.wire.shared import Memory, SharedMemoryShortage


def test_too_little_shared_memory_names_the_fix():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(SharedMemoryShortage, match=r"4\.0 MiB of shared memory.*Free some memory"):
            Memory.create(2**22)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_memory_goes_only_to_the_socket_whose_token_is_claimed():
    with closing(Desk(address := new_address())) as desk:
        (stranger, _), (own, token) = DescriptorSocket.dial(address), DescriptorSocket.dial(address)
        stale, memory = Memory.create(64), Memory.create(64)
        memory.bytes[0], claimed = 7, desk.claim(token)
        claimed.send(stale.fd)
        handle = claimed.send(memory.fd)
        assert Memory.receive(own, handle).bytes[0] == 7
        for other in (stranger, desk.claim(b"a guess"), desk.claim(b"")):
            with pytest.raises(FileNotFoundError):
                other.receive(handle)
