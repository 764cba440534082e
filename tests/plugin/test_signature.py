"""Which differences between two ranks' hyperparameters are refused."""

from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_flodl.core.cohort.handshake import mismatch
from lightning_flodl.core.options import Resilience, Settings
from lightning_flodl.plugin.sync.settings import of_hyperparameters

Loss = Enum("Loss", "MSE L1")
HERE = Path(__file__)
LABELS = [f"label {number}" for number in range(100)]


def described(hparams, may_differ=()):
    trainer = SimpleNamespace(lightning_module=SimpleNamespace(hparams=hparams))
    return of_hyperparameters(trainer, Settings(resilience=Resilience(may_differ=may_differ)))


def refusal(name, ours, theirs, may_differ=()):
    sides = [described({name: value}, may_differ) for value in (ours, theirs)]
    return mismatch(*sides, "the cohort", "the joiner")


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("loss", "mse", "l1"),
        ("loss", None, "l1"),
        ("loss", "None", None),
        ("loss", Loss.MSE, Loss.L1),
        ("loss", torch.nn.MSELoss, torch.nn.L1Loss),
        ("loss", {"terms": ["mse", "ssim"]}, {"terms": ["mse"]}),
        ("model", "org/small", "org/large"),
        ("model_id", "org/small", "org/large"),
        ("model", str(HERE), "org/large"),
        ("model", HERE, None),
        ("data", Path("/nowhere/a"), Path("/nowhere/b")),
        ("labels", LABELS, [*LABELS[:-1], "another"]),
        ("labels", {"cat", "dog"}, {"cat", "cow"}),
        ("prompt", "word " * 100 + "yes", "word " * 100 + "no"),
        ("version", "1.0", "1.00"),
    ],
)
def test_a_difference_is_refused_unless_it_is_named(name, ours, theirs):
    assert f"may_differ=['{name}']" in refusal(name, ours, theirs)
    assert not refusal(name, ours, theirs, may_differ=[name])
    assert not refusal(name, ours, ours)


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("data", str(HERE), HERE.parent),
        ("data", [str(HERE)] * 100, [str(HERE.parent)] * 100),
        ("data", "~", "."),
        ("device", "cuda:0", "cpu"),
        ("hostname", "desk", "attic"),
        ("run_name", "12:00:01", "12:00:02"),
        ("output_dir", "/nowhere/a", "/nowhere/b"),
        ("task_id", 1, 2),
        ("scale", 0.1, torch.tensor(0.1)),
    ],
)
def test_paths_and_marks_of_a_machine_may_differ(name, ours, theirs):
    assert not refusal(name, ours, theirs)


def test_the_same_path_need_not_exist_on_both_hosts(tmp_path):
    before = described({"results": str(tmp_path / "results")})
    (tmp_path / "results").mkdir()
    after = described({"results": str(tmp_path / "results")})
    assert before != after and not mismatch(before, after, "one", "the other")


def test_the_error_shows_both_values():
    assert "hyperparameter loss: 'mse' for the cohort, 'l1' for the joiner" in refusal("loss", "mse", "l1")
