"""What a rank's process does to any Trainer, under `probe` and under `launch`. Each script runs in a fork."""

import atexit
import importlib
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.tuner import Tuner

from lightning_flodl import ElCheStrategy
from lightning_flodl.engine.lifecycle import alone
from lightning_flodl.plugin import first_fit
from lightning_flodl.rank.link import Link
from lightning_flodl.sidecar import config

FORK = multiprocessing.get_context("fork")
RANK = {"RANK": "0", "WORLD_SIZE": "1", "NODE_RANK": "0", config.SLOT: "0", config.DEVICES: "cpu"}


def note(what):
    with open("../notes", "a") as file:
        file.write(f"{what}\n")


@pytest.fixture
def as_rank(tmp_path):
    """Runs a function as an agent runs a script. Returns its exit code, its notes, and the files that it has left."""
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "notes").touch()

    def start(script, variables):
        torch.set_num_threads(1)  # A fork lacks its parent's threads.
        os.chdir(home)
        os.environ.update(variables, FLODL_PROBE_FOLDER=str(tmp_path))
        atexit._clear()
        importlib.reload(alone)  # An earlier test may have trained in the process that this is a fork of.
        first_fit.install()
        try:
            script()
        finally:
            atexit._run_exitfuncs()

    def run(script, *, probed=True):
        variables = RANK | {config.AGENT: config.new_address(), config.AGENT_KEY: "a key that no agent has"}
        process = FORK.Process(target=start, args=(script, variables | ({config.PROBE: "1"} if probed else {})))
        process.start()
        process.join(120)
        process.kill()
        assert not list(tmp_path.glob("flodl-probe-*"))
        files = {str(path.relative_to(home)) for path in home.rglob("*")}
        return process.exitcode, (tmp_path / "notes").read_text().splitlines(), files

    return run


class Model(BoringModel):
    lr = 0.1


class Watcher(L.Callback):
    def on_exception(self, *_):
        note("on_exception")


def trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "callbacks": [Watcher()]}
    return L.Trainer(**{"accelerator": "cpu", "max_steps": 2, "limit_val_batches": 1} | quiet | options)


def fit_while_attaching_does(fault):
    def attach(*_):
        note("fault")
        fault()

    Link.attach = attach
    trainer(strategy=ElCheStrategy()).fit(Model())


def interrupt():
    raise KeyboardInterrupt


def without_a_model():
    note("fault")
    trainer(strategy=ElCheStrategy()).fit(None)


def without_the_strategy():
    note("fault")
    trainer().fit(Model())


def in_an_earlier_call():
    model = Model()
    model.validation_step = lambda *_: (note("fault"), 1 / 0)
    trainer().validate(model)


def in_a_child():
    child = FORK.Process(target=without_a_model)
    child.start()
    child.join()


@pytest.mark.parametrize(
    ("fail", "code"),
    [
        pytest.param(lambda: fit_while_attaching_does(lambda: 1 / 0), 1, id="an error in attaching"),
        pytest.param(lambda: fit_while_attaching_does(interrupt), 1, id="an interrupt in attaching"),
        pytest.param(lambda: fit_while_attaching_does(lambda: signal.raise_signal(signal.SIGTERM)), 143, id="SIGTERM"),
        pytest.param(lambda: (note("fault"), signal.raise_signal(signal.SIGINT)), 130, id="SIGINT before the fit"),
        (without_a_model, 1),
        (without_the_strategy, 1),
        (in_an_earlier_call, 1),
        (in_a_child, -signal.SIGKILL),
    ],
)
def test_none_of_the_scripts_later_code_runs(as_rank, fail, code):
    def script():
        atexit.register(note, "atexit")
        signal.signal(signal.SIGTERM, lambda *_: note("its own handler"))
        with suppress(BaseException):
            fail()
        note("went on")

    assert as_rank(script) == (code, ["fault"], set())


def test_a_script_that_ends_before_its_fit_runs_no_exit_handler(as_rank):
    def script():
        atexit.register(note, "atexit")
        sys.exit(3)

    assert as_rank(script) == (3, [], set())


@pytest.mark.parametrize(
    ("tree", "module"),
    [("lightning.pytorch", "lightning_flodl"), ("pytorch_lightning", "lightning_flodl.pytorch_lightning")],
)
def test_under_launch_a_first_fit_without_the_strategy_is_refused_and_a_search_before_it_is_not(as_rank, tree, module):
    def script():
        model = importlib.import_module(f"{tree}.demos.boring_classes").BoringModel()
        model.lr = 0.1
        plain = importlib.import_module(tree).Trainer(accelerator="cpu", barebones=True, max_steps=1)
        importlib.import_module(f"{tree}.tuner").Tuner(plain).lr_find(model, num_training=2, update_attr=False)
        note("tuned")
        try:
            plain.fit(model)
        except RuntimeError as error:
            note(error)

    code, (tuned, refusal), _ = as_rank(script, probed=False)
    assert (code, tuned) == (0, "tuned")
    assert "has SingleDeviceStrategy" in refusal and config.TRAINS_ALONE in refusal
    assert f"ElCheStrategy(...) from {module}." in refusal


def fit_inside_a_hook():
    class Inner(L.Callback):
        @torch.enable_grad()
        def on_validation_end(self, *_):
            saver = ModelCheckpoint("saved", every_n_train_steps=1, save_last="link")
            inner = trainer(callbacks=[saver], logger=CSVLogger("logs"), profiler=SimpleProfiler("timed", "profile"))
            inner.fit(Model())
            inner.save_checkpoint("by_hand.ckpt")
            inner.test(Model(), ckpt_path="best", verbose=False)
            with suppress(TypeError):
                inner.fit(None)
            note(f"inner took {inner.global_step}")

    Tuner(trainer(logger=False, enable_checkpointing=False)).lr_find(Model(), num_training=2, update_attr=False)
    trainer(callbacks=[Inner()], logger=False, inference_mode=False).validate(Model(), verbose=False)


def test_under_probe_no_trainer_writes_and_one_in_a_hook_still_works(as_rank):
    assert as_rank(fit_inside_a_hook) == (0, ["inner took 2"], set())


def test_under_launch_a_trainer_in_a_hook_trains_and_writes(as_rank):
    def script():
        atexit.register(note, "atexit")
        fit_inside_a_hook()

    code, notes, files = as_rank(script, probed=False)
    assert (code, notes) == (0, ["inner took 2", "atexit"])
    assert {"by_hand.ckpt", "saved/last.ckpt", "timed/fit-profile.txt", "logs/lightning_logs/version_0"} <= files


def test_the_variable_alone_makes_no_probe(monkeypatch, tmp_path):
    monkeypatch.setenv(config.PROBE, "1")
    save = L.pytorch.strategies.Strategy.save_checkpoint
    trainer(strategy=ElCheStrategy(), devices=2)
    assert Path(CSVLogger(tmp_path).save_dir) == tmp_path
    assert L.pytorch.strategies.Strategy.save_checkpoint is save and "save_checkpoint" not in vars(ElCheStrategy)
