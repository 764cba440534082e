"""The coordinator's copies of checkpoints, its recovery files, and its hold on a folder."""

import os
import threading
from contextlib import closing

import numpy as np
import pytest

from lightning_flodl.core.averaging.layout import lay_out
from lightning_flodl.core.cohort.commands import Recover
from lightning_flodl.core.errors import UsageError
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar.bulk_store import BulkStore
from lightning_flodl.sidecar.folders import Folders
from lightning_flodl.sidecar.saves import Saves
from lightning_flodl.wire import linux
from lightning_flodl.wire.states import States, restart_path


@pytest.fixture
def folders(tmp_path):
    with closing(Folders("run")) as folders:
        folders.open_job(tmp_path, chosen=True)
        yield folders


@pytest.fixture
def saves(folders, tmp_path):
    saves = Saves()
    saves.use(tmp_path, folders.states)
    return saves


@pytest.fixture
def disk(folders, monkeypatch):
    """An event, before which no `fsync` returns. One in the test's own thread fails."""
    is_free = threading.Event()
    loop = threading.current_thread()

    def fsync(_):
        assert threading.current_thread() is not loop
        assert is_free.wait(20)

    monkeypatch.setattr(os, "fsync", fsync)
    yield is_free
    is_free.set()


def keep(saves, put, file, error):
    places = []
    saves.keep(put, file, error, places.append)
    saves.states.writer.so_far().result()
    saves.finish_copies()
    (place,) = places
    return place


def send(saves, path, data):
    (file := saves.open_copy(put := m.Put(keys=(path,), copy=True))).write(data)
    kept = keep(saves, put, file, "")
    saves.wrote(m.Wrote(path=path, file=path, fit=1, step=5), local=False)
    return kept


def test_a_copy_appears_only_when_it_is_whole(saves, tmp_path):
    path, put = tmp_path / "checkpoints" / "a.ckpt", m.Put(keys=("/far/a.ckpt",), copy=True)
    with saves.open_copy(put) as file:
        assert keep(saves, put, file, "its host is lost") == "" and not list(path.parent.iterdir())
    assert send(saves, "/far/a.ckpt", b"abc") == str(path) and path.read_bytes() == b"abc"
    saves.drop("/far/a.ckpt", local=True)
    assert not path.exists()


def upload(store, host, data, *, last=True):
    store.take(host, m.Upload(7, m.Put(keys=("/far/a.ckpt",), copy=True)))
    store.take(host, m.Part(transfer=7, data=data, last=last))


def test_a_copy_holds_up_nothing_and_is_confirmed_once_it_is_on_the_disk(saves, disk, tmp_path):
    path = tmp_path / "checkpoints" / "a.ckpt"
    sent = []
    store = BulkStore(saves, lambda *message: sent.append(message))
    upload(store, 1, b"abc")
    store.pump({}.get)
    assert not sent and not path.exists()
    disk.set()
    saves.states.writer.so_far().result()
    store.pump({}.get)
    assert sent == [(1, m.Uploaded(7, str(path)))] and path.read_bytes() == b"abc"


def test_a_copy_that_the_disk_refuses_is_answered_with_no_place(saves, tmp_path, monkeypatch, caplog):
    def fsync(_):
        raise OSError("the quota is used up")

    monkeypatch.setattr(os, "fsync", fsync)
    assert send(saves, "/far/a.ckpt", b"abc") == ""
    assert "the quota is used up" in caplog.text and not list((tmp_path / "checkpoints").iterdir())


def test_a_second_copy_of_a_checkpoint_does_not_spoil_the_first(saves, disk, tmp_path, monkeypatch):
    """The file system has no nameless files, so each copy needs a hidden name of its own."""

    def refuse(_):
        raise OSError("not supported")

    monkeypatch.setattr(linux, "nameless_file", refuse)
    store = BulkStore(saves, lambda *_: None)
    upload(store, 1, b"whole")
    upload(store, 2, b"half", last=False)
    store.lose(2)
    disk.set()
    saves.states.writer.so_far().result()
    assert {path.name: path.read_bytes() for path in (tmp_path / "checkpoints").iterdir()} == {"a.ckpt": b"whole"}


def test_the_states_hold_up_nothing_and_are_written_before_the_folder_is_let_go(saves, folders, disk, tmp_path):
    for hosts in (["early"], ["late"]):
        folders.states.hosts = hosts
        folders.states.write()
    saves.restart(m.Restart(step=5, record="the record", complete=True), 1)
    assert not (tmp_path / "states.json").exists()
    threading.Timer(0.05, disk.set).start()
    folders.close()
    assert States.read(tmp_path).hosts == ["late"] and restart_path(tmp_path, 1, 5).read_text() == "the record"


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
        ).result()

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
