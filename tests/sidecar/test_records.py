"""What reaches the run folder, also when that is deleted or cannot be written."""

import shutil
from contextlib import closing

import pytest

from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.errors import UsageError
from lightning_flodl.sidecar.folders import Folders
from lightning_flodl.sidecar.records import Records
from lightning_flodl.views.record import CALLS, WINDOWS, read_rows
from tests.views.recording import Teller


@pytest.fixture
def teller(tmp_path):
    teller = Teller(tmp_path / "run")
    with closing(Folders("run")) as folders:
        folders.open_job(teller.folder, chosen=True)
        teller.records = Records(teller.folder, lambda: teller.now, folders.claim_again)
        with closing(teller.records):
            yield teller


def test_a_record_that_cannot_be_written_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    records = Records(tmp_path / "file")
    for _ in range(2):
        records.note(Note("death", "rank 1 is lost", 1))
    records.close()
    assert len(records.history.calls[0].events) == 2 and caplog.text.count("cannot write the run record") == 1


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda folder: folder.rename(folder.with_name("moved"))])
@pytest.mark.parametrize("later", [0, 2])
def test_a_folder_that_goes_missing_is_made_again_whole_and_held(teller, caplog, lose, later):
    teller.open().window()
    lose(teller.folder)
    for _ in range(later):
        teller.window()
    teller.records.close_job()
    assert [row["window"] for row in read_rows(teller.folder / WINDOWS)] == list(range(1, later + 2))
    assert [row["kind"] for row in read_rows(teller.folder / CALLS)] == ["call", "device", "device", "end"]
    assert caplog.text.count("gone missing") == 1 and not teller.records.failed
    with closing(Folders("other")) as other, pytest.raises(UsageError, match="Another run"):
        other.open_job(teller.folder, chosen=True)


@pytest.mark.parametrize("is_noticed_by_an_event", [False, True])
def test_a_deleted_folder_that_another_run_has_taken_is_left_to_it(teller, caplog, is_noticed_by_an_event):
    teller.open().window()
    shutil.rmtree(teller.folder)
    with closing(Folders("other")) as other:
        other.open_job(teller.folder, chosen=True)
        if is_noticed_by_an_event:
            teller.records._checked -= 60
        else:
            teller.window(busy=2.0)
        teller.records.note(Note("death", "rank 1 is lost", 1))
    assert [path.name for path in teller.folder.iterdir()] == [".lock"]
    assert teller.records.failed and "another run has taken" in caplog.text


def test_an_evaluation_is_written_only_once_a_fit_has_the_folder(tmp_path):
    teller = Teller(tmp_path / "run")
    with closing(teller.records):
        teller.open(call="validate", ours=False).records.close_job()
        assert not teller.folder.exists()
        teller.open()
    assert [row["call"] for row in read_rows(teller.folder / CALLS) if "call" in row] == ["validate", "fit"]
