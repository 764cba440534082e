"""Files that are whole or absent."""

import errno
import os
import subprocess
import sys

import fsspec
import pytest

from lightning_flodl.wire import files, linux
from rig.processes import ROOT


def refuse(*_):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


@pytest.fixture(params=["nothing", "nameless_file", "give_name"])
def lacking(request, monkeypatch):
    """What the file system does not have."""
    if request.param != "nothing":
        monkeypatch.setattr(linux, request.param, refuse)
    return request.param


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path, monkeypatch):
    import torch

    from lightning_flodl import ElCheStrategy

    strategy, path = ElCheStrategy(), tmp_path / "model.ckpt"
    strategy.save_checkpoint({"step": 1}, path)
    monkeypatch.setattr(linux, "nameless_file", refuse)
    files.partial_path(path).symlink_to("/dev/full")
    with pytest.raises(OSError) as caught:
        strategy.save_checkpoint({"step": torch.zeros(10**6)}, path)
    assert caught.value.errno == errno.ENOSPC
    assert torch.load(path) == {"step": 1} and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["hpc_ckpt_1.ckpt", "x" * 255, "caf\udce9 \n.ckpt"])
def test_any_name_is_written_under_one_that_is_no_checkpoints(tmp_path, name, lacking):
    with files.atomic(tmp_path / name) as file:
        file.write(b"whole")
        assert ["ckpt" in path.name for path in tmp_path.iterdir()] == ([] if lacking == "nothing" else [False])
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_write_that_fails_changes_nothing(tmp_path, lacking):
    path = tmp_path / "model.ckpt"
    path.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt), files.atomic(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"model.ckpt": b"earlier"}


def test_a_write_replaces_the_file_and_what_a_killed_writer_has_left(tmp_path, lacking):
    path = tmp_path / "model.ckpt"
    path.write_bytes(b"earlier")
    usual_mode = path.stat().st_mode
    files.partial_path(path).write_bytes(b"left behind")
    with files.atomic(path) as file:
        file.write(b"later")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"model.ckpt": b"later"}
    assert path.stat().st_mode == usual_mode


def test_a_writer_that_is_killed_leaves_nothing(tmp_path):
    script = """
import signal, sys
from lightning_flodl.wire import files
with files.atomic(sys.argv[1]) as file:
    file.write(bytes(10**6))
    signal.raise_signal(signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model.ckpt"], cwd=ROOT).returncode == -9
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("path", ["a/b", "/a", "~/a", "file:///a", "file://a", "file:/a", "local:///a", "a:b"])
def test_a_local_path_is_read_as_fsspec_reads_it(path):
    assert str(files.local_path(path)) == fsspec.url_to_fs(path)[1]


def test_a_url_is_no_local_path():
    assert {files.local_path(path) for path in ("s3://bucket/a", "simplecache::s3://bucket/a", None)} == {None}
