"""One strategy object in several Trainers, and its copies."""

import copy
import pickle

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_flodl import ElCheStrategy, Pacing, pytorch_lightning as for_pl

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Tagged(ElCheStrategy):
    def __init__(self, tag):
        super().__init__("cpu_async", pacing=Pacing(window=3), micro_batch=[None, 2])
        self.tag = tag


class Forecaster(BoringModel):
    """It keeps its Trainer's arguments among its hyperparameters."""

    def __init__(self, **arguments):
        super().__init__()
        self.save_hyperparameters()

    def new_trainer(self, **more):
        return L.Trainer(**self.hparams, **more)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(("tree", "kind"), [(L, ElCheStrategy), (pytorch_lightning, for_pl.ElCheStrategy)])
@pytest.mark.parametrize("passed", [lambda same: same, copy.copy, copy.deepcopy, pickled])
def test_a_later_trainer_inherits_nothing_of_an_earlier_one(tree, kind, passed):
    strategy = kind("cpu_sync")
    first = tree.Trainer(strategy=strategy, devices=2, precision="64-true", sync_batchnorm=True, **QUIET)
    second = tree.Trainer(strategy=passed(strategy), devices=3, **QUIET)
    named = tree.Trainer(strategy="elche_cpu_sync", devices=3, **QUIET)
    after_named = tree.Trainer(strategy=passed(named.strategy), devices=1, **QUIET)
    assert first.strategy is strategy and (first.world_size, first.precision) == (2, "64-true")
    assert (second.world_size, second.precision, second.strategy._layer_sync) == (3, "32-true", None)
    assert second.strategy.settings == named.strategy.settings
    assert (named.world_size, after_named.world_size) == (3, 1)


@pytest.mark.parametrize("passed", [copy.deepcopy, pickled])
def test_a_copy_keeps_what_the_user_gave(passed):
    strategy = Tagged("mine")
    strategy.checkpoint_io = TorchCheckpointIO()
    unused, trainer = passed(strategy), L.Trainer(strategy=strategy, devices=2, precision="64-true", **QUIET)
    for other in (unused, passed(strategy)):
        assert (type(other), other.tag, other.settings) == (Tagged, "mine", strategy.settings)
        assert other._setup.micro_batches == (None, 2) and other._checkpoint_io and not other.accelerator
    assert passed(strategy).world_size == 2
    whole = passed(trainer)
    assert whole.precision == "64-true" and whole.strategy.launcher._strategy is whole.strategy is not strategy


def test_fit_predict_and_resume_end_as_with_the_name(processes):
    results = []
    for name, strategy in {"name": "elche", "object": ElCheStrategy()}.items():
        L.seed_everything(0)
        model = Forecaster(strategy=strategy, devices=1, default_root_dir=str(processes.folder / name), **QUIET)
        fitted = model.new_trainer(max_steps=3)
        fitted.fit(model)
        predictions = copy.deepcopy(model).new_trainer().predict(model)
        fitted.save_checkpoint(path := processes.folder / name / "late.ckpt")
        assert torch.load(path, weights_only=True)["elche"]["tick"] == 3
        loaded = Forecaster.load_from_checkpoint(fitted.checkpoint_callback.best_model_path)
        loaded.new_trainer(max_steps=5).fit(loaded, ckpt_path=path)
        results.append([*predictions, loaded.layer.weight])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))
    assert b"Forecaster" not in pickle.dumps(strategy)


def test_a_pickle_of_a_later_release_is_refused():
    state = ElCheStrategy().__getstate__()
    state["elche"]["version"] += 1
    with pytest.raises(ValueError, match="format version 2"):
        ElCheStrategy().__setstate__(state)


@pytest.mark.parametrize("devices", [["cpu"] * 257, ["gpu0"], ["cuda:256"], 2])
def test_bad_devices_are_refused(devices):
    with pytest.raises(ValueError, match=r"parallel_devices=.{1,100} is not valid: use up to 256"):
        ElCheStrategy(parallel_devices=devices)
