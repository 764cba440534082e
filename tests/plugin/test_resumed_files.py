"""What a resume does with the checkpoints and the log that the run wrote after its state."""

import csv
import os
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_flodl.core.protocol.messages import Identity
from lightning_flodl.engine.overrides import Overrides
from lightning_flodl.plugin.checkpoint import top_k
from lightning_flodl.plugin.lightning.flavor import Flavor
from lightning_flodl.plugin.patches.trainer.loggers import Loggers, cut_csv
from lightning_flodl.sidecar.folders import Folders
from lightning_flodl.wire import stamps
from lightning_flodl.wire.states import States


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, run="run", fit=1, step=8):
    Path(path).parent.mkdir(exist_ok=True)
    torch.save({"elche": {stamps.KEY: stamps.Stamp(fit, step).text(run)}}, path)
    return path


@pytest.mark.parametrize("folder", ["saved", "./saved", "saved/../saved", "link"])
def test_only_the_files_that_a_replayed_boundary_has_replaced_are_removed(folder):
    Path("saved").mkdir()
    Path("link").symlink_to("saved")
    write("saved/old-score.ckpt")
    write("saved/other-run.ckpt", run="other")
    write("saved/other-fit.ckpt", fit=2)
    write("saved/earlier.ckpt", step=4)
    write("saved/by-the-script.ckpt", step=None)
    Path("saved/notes.txt").write_text("the user's own")
    callbacks = SimpleNamespace(
        saved={write(f"{folder}/new-score.ckpt")},
        kept_checkpoints=lambda: {f"{folder}/last.ckpt": ""},
        trainer=SimpleNamespace(strategy=SimpleNamespace(remove_checkpoint=os.remove)),
    )
    write("saved/last.ckpt")
    before = set(os.listdir("saved"))
    top_k.Leftovers(callbacks, "run", 1, 8).remove_replaced()
    assert before - set(os.listdir("saved")) == {"old-score.ckpt"}


@pytest.mark.parametrize(("mode", "best"), [("min", "b.ckpt"), ("max", "c.ckpt")])
def test_best_names_a_file_that_exists(mode, best):
    scores = {"gone.ckpt": 1.0 if mode == "min" else 9.0, write("b.ckpt"): 2.0, write("c.ckpt"): 3.0}
    state = top_k.without_missing({"best_k_models": scores, "best_model_path": "gone.ckpt"}, mode, lambda _: False)
    assert (state["best_model_path"], state["best_model_score"]) == (best, scores[best])
    assert list(state["best_k_models"]) == ["b.ckpt", "c.ckpt"]


def test_a_file_that_another_host_has_still_counts():
    state = {"best_k_models": {"far.ckpt": 1.0}, "best_model_path": "far.ckpt"}
    assert top_k.without_missing(state, "min", lambda _: True) == state


@pytest.mark.parametrize("moved", [False, True])
def test_a_saver_follows_its_files(moved):
    write("new/best.ckpt" if moved else "old/best.ckpt")
    state = {"dirpath": "old", "best_model_path": "old/best.ckpt", "best_k_models": {"old/best.ckpt": 1.0}}
    found = top_k.in_folder(state, "new", "run")
    assert Path(found["best_model_path"]).exists() and found["dirpath"] == ("new" if moved else "old")


@pytest.mark.parametrize(("step", "kept"), [(4, ["0", "2"]), (99, ["0", "2", "4"])])
def test_the_log_is_cut_at_the_resumed_step_and_loses_a_half_written_row(step, kept):
    logger = CSVLogger(".")
    for each in (0, 2, 4):
        logger.log_metrics({"epoch": 0, "loss": 1.0}, each)
    logger.save()
    path = Path(logger.experiment.metrics_file_path)
    path.write_text(path.read_text() + "0,1.")
    cut_csv(logger.experiment, step, 0)
    assert [row["step"] for row in csv.DictReader(path.read_text().splitlines())] == kept


@pytest.mark.parametrize("stops", [0, 1])
def test_a_fit_that_runs_again_does_not_cost_a_later_one_its_files(tmp_path, stops):
    """Both write to one name. The run may be stopped again in the earlier fit."""
    path = str(tmp_path / write("best.ckpt", fit=2))
    States(tmp_path, "run").add(path, 2, 8)
    for start in range(stops + 1):
        with closing(Folders("again")) as folders:
            folders.open_own(tmp_path, [], fixed=True, resume=True)
            folders.open_fit(1, Identity())
            for step in (4, 12):
                stamps.set_aside(path, "run", 1)
                folders.states.add(write(path, fit=1, step=step), 1, step)
            assert stamps.read(path, "run") == (1, 12)
            if start == stops:
                assert folders.open_fit(2, Identity()).resume == path
    assert stamps.read(path, "run") == (2, 8) and not list(tmp_path.glob("*.fit*"))


@pytest.mark.parametrize("version", ["fixed", None])
def test_two_stages_that_share_a_logger_keep_their_rows(version):
    """Each counts its steps from 0. The resumed script runs the first again, and the second from step 2."""

    def stage(logger, fit, steps, places=()):
        loggers = Loggers(SimpleNamespace(loggers=[logger], lightning_module=None), Flavor("lightning.pytorch"))
        loggers.return_to(places, "run", fit)
        loggers.claim("run", fit)
        found = loggers.places()
        with Overrides() as overrides:
            if places:
                loggers.go_back_to(steps[0], overrides)
            for step in steps:
                logger.log_metrics({"epoch": 0, "stage": fit}, step)
        logger.save()
        return found

    first = CSVLogger(".", version=version)
    stage(first, 1, range(5))
    places = stage(first, 2, range(4))
    again = CSVLogger(".", version=version)
    stage(again, 1, range(5))
    stage(again, 2, range(2, 6), places)
    rows = csv.DictReader(Path(first.log_dir, "metrics.csv").read_text().splitlines())
    expected = [("1", step) for step in range(5)] + [("2", step) for step in range(6)]
    assert [(row["stage"], int(row["step"])) for row in rows] == expected
