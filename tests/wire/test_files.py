"""Files that are whole or absent."""

import errno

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
