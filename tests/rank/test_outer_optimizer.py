"""The state of an outer optimizer, when the trained tensors or the optimizer change."""

import io

import pytest
import torch

from lightning_flodl.core.averaging.layout import TensorSpec, lay_out
from lightning_flodl.rank.outer_optimizer import OuterOptimizer


def layout(*names):
    return lay_out([TensorSpec(name, "trained", "float32", (2,), 4) for name in names], momentum=False)


def bound(make, *names, state=None):
    outer = OuterOptimizer(make, torch.device("cpu"))
    outer.load(state)
    outer.bind(layout(*names))
    return outer


def heavy(parameters):
    return torch.optim.SGD(parameters, 1.0, momentum=0.5)


def values(outer):
    return [view[0].item() for view in outer.values.views]


def test_tensors_that_stay_keep_their_state_through_a_file_and_a_new_layout():
    first = bound(heavy, "b", "c")
    first.step([torch.full((2,), 2.0), torch.full((2,), 4.0)])
    torch.save(first.state(), file := io.BytesIO())
    second = bound(heavy, "b", "c", state=torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.bind(layout("a", "b"))
    second.step([torch.zeros(2)] * 2)
    assert values(second) == [0, 1]


def test_a_tensor_that_the_optimizer_leaves_out_gets_its_average():
    outer = bound(lambda parameters: torch.optim.SGD(parameters[:1], 0.5), "a", "b")
    outer.step([torch.ones(2)] * 2)
    assert values(outer) == [0.5, 1]


def test_another_kind_of_optimizer_starts_afresh_and_says_so():
    first = bound(heavy, "a")
    first.step([torch.ones(2)])
    with pytest.warns(UserWarning, match="outer SGD, and the script has a Adam"):
        assert not bound(torch.optim.Adam, "a", state=first.state()).state()["state_dict"]["state"]


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda _: None, "returned a NoneType"),
        (torch.optim.LBFGS, "needs no closure"),
        (lambda _: heavy(torch.nn.Linear(1, 1).parameters()), "other parameters than it was given"),
    ],
)
def test_a_function_that_builds_something_else_is_refused(make, error):
    with pytest.raises((TypeError, ValueError), match=error):
        bound(make, "a")
