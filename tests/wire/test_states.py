"""Which state `launch --resume` takes."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from lightning_flodl.core.errors import UsageError
from lightning_flodl.wire import files
from lightning_flodl.wire.states import State, States

STORED = Path(__file__).parents[1] / "stored"


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "x" * 100)
    return str(path)


def test_the_newest_good_state_wins(tmp_path):
    states = States(tmp_path, "run")
    for name, fit, step in (("first fit", 1, 900), ("old", 2, 10), ("cut", 2, 30), ("gone", 2, 40)):
        states.add(checkpoint(tmp_path / name), fit, step)
    states.add(shutil.copy(STORED / "v1/recovery/shutdown.ckpt", tmp_path / "recovery"), 2, 10, whole=False)
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-30])
    (tmp_path / "gone").unlink()
    assert States.read(tmp_path).newest() == State(2, 10, True, str(tmp_path / "old"))
    (tmp_path / "old").unlink()
    assert States.read(tmp_path).newest().path == str(tmp_path / "recovery")
    (tmp_path / "recovery").write_bytes((tmp_path / "recovery").read_bytes()[:-1])
    assert States.read(tmp_path).newest().fit == 1


def test_a_stop_that_the_coordinator_never_heard_of_counts_if_it_is_this_runs(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (states := States(tmp_path, "run")).look_in(elsewhere)
    states.add(str(elsewhere / "theirs"), 1, 900)  # Before another run wrote over it.
    for name, run, step in (("ours", "run", 5), ("theirs", "another", 50)):
        files.write_record(files.metadata_path(checkpoint(elsewhere / name)), kind="checkpoint", step=step, run=run)
    assert States.read(tmp_path).newest().path == str(elsewhere / "ours")


def test_a_folder_can_be_moved(tmp_path):
    (before := tmp_path / "before").mkdir()
    States(before, "run").add(checkpoint(before / "a.ckpt"), 1, 5)
    assert States.read(before.rename(tmp_path / "after")).newest().path == str(tmp_path / "after" / "a.ckpt")


@pytest.mark.parametrize("kind", ["checkpoint", "recovery"])
def test_a_folder_of_an_earlier_release_resumes_from_its_stop(kind):
    state = States.read(STORED / "release-0.2.0" / kind).newest()
    assert (state.fit, state.whole, Path(state.path).name) == (1, kind == "checkpoint", "shutdown.ckpt")


@pytest.mark.parametrize(("content", "text"), [("{", "is damaged"), (json.dumps({"version": 2}), "Upgrade")])
def test_a_file_that_cannot_be_read_is_named(tmp_path, content, text):
    (tmp_path / "states.json").write_text(content)
    with pytest.raises(UsageError, match=rf"states\.json.*{text}"):
        States.read(tmp_path)
