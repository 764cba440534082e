"""The calls that only Linux has."""

import errno
import os
import resource

import pytest

from lightning_flodl.wire.linux import anonymous_memory


def test_anonymous_memory_needs_no_memfd_in_os(monkeypatch):
    for name in ("memfd_create", "MFD_CLOEXEC"):
        monkeypatch.delattr(os, name, raising=False)
    with open(anonymous_memory(4096), "rb") as memory:
        assert memory.read() == bytes(4096)
        assert not os.get_inheritable(memory.fileno())


def test_anonymous_memory_says_why_it_failed():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError) as raised:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            anonymous_memory(4096)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.value.errno == errno.EMFILE
