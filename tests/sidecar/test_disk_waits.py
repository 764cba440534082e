"""Answers wait for the disk, and the coordinator's loop does not."""

import os
import threading
from concurrent.futures import Future

from lightning_flodl.core.cohort import commands as c
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar.disk_waits import DiskWaits
from lightning_flodl.sidecar.folders import Folders
from lightning_flodl.sidecar.server import Server
from lightning_flodl.wire.states import States
from rig.processes import SECRET


def test_actions_keep_their_order_and_wait_for_the_writes_before_them():
    waits, write, done = DiskWaits(), Future(), []
    waits.in_turn(lambda: done.append("before"))
    waits.after(write, done.append)
    waits.in_turn(lambda: done.append("after"))
    waits.run_due()
    assert done == ["before"] and waits.is_waiting
    write.set_result("written")
    waits.run_due()
    assert done == ["before", "written", "after"] and not waits.is_waiting


def test_ranks_go_on_only_when_their_checkpoint_is_listed_and_heartbeats_pass_meanwhile(tmp_path, monkeypatch):
    folders = Folders("run")
    folders.open_own(tmp_path, [], fixed=False, resume=False)
    server = Server(SECRET, Admission(), "run", folders)
    is_free = threading.Event()
    sent = []
    try:
        folders.states.writer.so_far().result()
        monkeypatch.setattr(os, "fsync", lambda _: is_free.wait(20))
        monkeypatch.setattr(server, "_send", lambda _, host, message: sent.append(type(message)))
        (path := tmp_path / "a.ckpt").write_bytes(b"weights")
        writer = type("Member", (), {"host": 0})
        server._carry_out(c.FileWork(writer, m.Wrote(path=str(path), file="", fit=1, step=5)))
        server._carry_out(c.Send(0, m.ToRanks((0,), m.Answer(None))))
        server._carry_out(c.Send(0, m.Beat(10.0)))
        server._disk.run_due()
        assert sent == [m.Beat] and States.read(folders.own).newest() is None
        is_free.set()
        server._disk.finish()
        assert sent == [m.Beat, m.ToRanks] and States.read(folders.own).newest().step == 5
    finally:
        is_free.set()
        server.close()
