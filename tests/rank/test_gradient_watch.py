"""Which gradients count as edited."""

import pytest
import torch
from torch import nn

from lightning_flodl.rank.gradient_watch import GradientWatch


def mask_one(layer):
    layer.weight.grad.data[3, 5] = 0


def centre(layer):
    layer.weight.grad -= layer.weight.grad.mean(1, keepdim=True)


def replace(layer):
    layer.weight.grad = layer.weight.grad + layer.weight.grad.T


def clip(layer):
    nn.utils.clip_grad_norm_(layer.parameters(), 1e-3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("edit", "counts"), [(mask_one, True), (centre, True), (replace, True), (clip, False)])
def test_only_scaling_is_no_edit(edit, counts, dtype):
    torch.manual_seed(0)
    layer = nn.Linear(40, 40, dtype=dtype)
    watch = GradientWatch(layer.parameters())
    for _ in range(2):
        layer(torch.randn(8, 40, dtype=dtype)).square().sum().backward()
    edit(layer)
    assert list(map(id, watch.settle(layer.parameters()))) == [id(layer.weight)] * (not counts) + [id(layer.bias)]


def test_a_hook_or_a_gradient_set_by_hand_is_an_edit_and_a_sparse_one_is_not():
    hooked, by_hand, idle = (nn.Parameter(torch.ones(3)) for _ in range(3))
    table = nn.Embedding(4, 2, sparse=True)
    parameters = [hooked, by_hand, idle, table.weight]
    hooked.register_hook(lambda gradient: gradient * torch.tensor([1, 0, 1]))
    watch = GradientWatch(parameters)
    (hooked.sum() + table(torch.tensor([1])).sum()).backward()
    by_hand.grad = torch.ones(3)
    assert list(map(id, watch.settle(parameters))) == [id(table.weight)]
    watch.close()
    assert not hooked._post_accumulate_grad_hooks


def test_a_parameter_is_settled_once_by_its_first_finite_gradient():
    early, late = (nn.Parameter(torch.ones(3)) for _ in range(2))
    watch = GradientWatch([early, late])
    for used, factor, settled in (([early], torch.inf, []), ([early], 1, [early]), ([early, late], 1, [late])):
        assert not watch.is_done
        early.grad = None
        (sum(used).sum() * factor).backward()
        assert list(map(id, watch.settle([early, late]))) == list(map(id, settled))
    assert watch.is_done
