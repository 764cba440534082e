"""The calls that only Linux has."""

import errno
import os
import resource
import signal
import subprocess
import sys
import tempfile

import pytest

from lightning_flodl.wire import linux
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


def test_a_command_also_stops_on_sigusr1():
    assert linux.command_stop_signals() == [*linux.stop_signals(), signal.SIGUSR1]
    assert signal.SIGUSR1 not in linux.stop_signals()


def test_a_reopened_file_has_an_offset_of_its_own():
    with tempfile.TemporaryFile() as file:
        file.write(b"content")
        file.flush()
        assert file.fileno() in linux.open_descriptors()
        with open(linux.reopen(file.fileno()), "rb") as again:
            assert again.read(3) == b"con"
        assert file.tell() == len(b"content")


def test_a_process_is_running_stopped_or_gone_whatever_its_name(tmp_path):
    """The kernel cuts a name after 15 bytes, which here is in the middle of a letter."""
    program = tmp_path / "обучение) Z"
    program.symlink_to(sys.executable)
    with subprocess.Popen([program, "-c", "input()"], stdin=subprocess.PIPE) as child:
        try:
            assert linux.process_state(child.pid) == "running"
            child.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED)
            assert linux.process_state(child.pid) == "stopped"
        finally:
            child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert linux.process_state(child.pid) == "gone", "it has ended, though nobody has collected its exit code"
    assert linux.process_state(child.pid) == "gone"


def test_the_peak_memory_is_read_whatever_the_name_of_the_process(tmp_path, monkeypatch):
    (tmp_path / "status").write_bytes(b"Name:\t\xd0\nVmHWM:\t    12 kB\n")
    monkeypatch.setattr(linux, "_THIS_PROCESS", tmp_path)
    assert linux.peak_memory() == 12 * 1024
