"""The coordinator's copies of checkpoints, its recovery files, and its hold on a folder."""

from contextlib import closing

import numpy as np
import pytest

from lightning_flodl.core.averaging.layout import lay_out
from lightning_flodl.core.cohort.commands import Recover
from lightning_flodl.core.errors import UsageError
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar.folders import Folders
from lightning_flodl.sidecar.saves import Saves
from lightning_flodl.wire.states import States


@pytest.fixture
def saves(tmp_path):
    saves = Saves()
    saves.use(tmp_path, States(tmp_path, "run"))
    return saves


def send(saves, path, data):
    (file := saves.open_copy(put := m.Put(keys=(path,), copy=True))).write(data)
    kept = saves.keep(put, file, "")
    saves.wrote(m.Wrote(path=path, file=path, fit=1, step=5), local=False)
    return kept


def test_a_copy_appears_only_when_it_is_whole(saves, tmp_path):
    path, put = tmp_path / "checkpoints" / "a.ckpt", m.Put(keys=("/far/a.ckpt",), copy=True)
    with saves.open_copy(put) as file:
        assert saves.keep(put, file, "its host is lost") == "" and not list(path.parent.iterdir())
    assert send(saves, "/far/a.ckpt", b"abc") == str(path) and path.read_bytes() == b"abc"
    saves.drop("/far/a.ckpt", local=True)
    assert not path.exists()


def test_checkpoints_of_one_name_are_kept_apart_and_served(saves):
    assert send(saves, "/one/last.ckpt", b"one") != send(saves, "/two/last.ckpt", b"two")
    assert [saves.open(f"/{name}/last.ckpt").read() for name in ("one", "two")] == [b"one", b"two"]
    assert saves.open("/etc/passwd") is None


def test_what_an_earlier_rank_0_wrote_on_this_host_is_served_and_dropped(saves, tmp_path):
    (path := tmp_path / "best.ckpt").write_bytes(b"best")
    saves.wrote(m.Wrote(path=str(path), file=str(path)), local=True)
    assert saves.open(str(path)).read() == b"best"
    saves.drop(str(path), local=False)
    assert not path.exists()


def test_a_local_ranks_own_file_is_never_taken_for_a_copy(saves, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (path := tmp_path / "checkpoints" / ".." / "checkpoints" / "a.ckpt").write_bytes(b"own")
    saves.wrote(m.Wrote(path=str(path), file=str(path)), local=True)
    saves.drop(str(path), local=True)
    assert path.exists()


def test_an_earlier_runs_copy_is_not_written_over(saves, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "last.ckpt").write_bytes(b"earlier")
    send(saves, "/far/last.ckpt", b"first")
    send(saves, "/far/last.ckpt", b"second")
    assert {path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()} == {b"earlier", b"second"}


def test_a_recovery_file_replaces_only_its_like(saves, tmp_path):
    def recover(save_path):
        progress = {"epoch": 0, "global_step": 7, "ranks": 2}
        return saves.recover(
            save_path, lay_out((), momentum=False), progress, np.zeros(999, np.uint8), Recover("", ""), 1
        )

    (whole := tmp_path / "stop.ckpt").write_bytes(b"a checkpoint")
    assert recover(whole) == recover(whole) == str(tmp_path / "shutdown.recovery")
    assert whole.read_bytes() == b"a checkpoint"
    assert recover(whole / "below a file") == recover("s3://bucket/stop.ckpt") == str(tmp_path / "shutdown.ckpt")


def test_a_folder_is_one_runs_while_it_lives(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with closing(Folders("first")) as first, closing(Folders("second")) as second:
        assert first.open_job(tmp_path / "run", chosen=True) == first.open_job(tmp_path / "run", chosen=True)
        with pytest.raises(UsageError, match=r"Another run is using the folder .*link"):
            second.open_own(tmp_path / "link", [], fixed=True, resume=True)
        first.close()
        assert second.open_job(tmp_path / "run", chosen=True) == tmp_path / "run"
