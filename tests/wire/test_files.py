"""Files that are whole or absent."""

import errno

import fsspec
import pytest

from lightning_flodl.wire import files


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path):
    import torch

    from lightning_flodl import ElCheStrategy

    strategy, path = ElCheStrategy(), tmp_path / "model.ckpt"
    strategy.save_checkpoint({"step": 1}, path)
    files.partial_path(path).symlink_to("/dev/full")
    with pytest.raises(OSError) as caught:
        strategy.save_checkpoint({"step": torch.zeros(10**6)}, path)
    assert caught.value.errno == errno.ENOSPC
    assert torch.load(path) == {"step": 1} and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["hpc_ckpt_1.ckpt", "x" * 255, "caf\udce9 \n.ckpt"])
def test_any_name_is_written_under_one_that_is_no_checkpoints(tmp_path, name):
    with files.atomic(tmp_path / name) as file:
        file.write(b"whole")
        assert "ckpt" not in next(tmp_path.iterdir()).name
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("path", ["a/b", "/a", "~/a", "file:///a", "file://a", "file:/a", "local:///a", "a:b"])
def test_a_local_path_is_read_as_fsspec_reads_it(path):
    assert str(files.local_path(path)) == fsspec.url_to_fs(path)[1]


def test_a_url_is_no_local_path():
    assert {files.local_path(path) for path in ("s3://bucket/a", "simplecache::s3://bucket/a", None)} == {None}
