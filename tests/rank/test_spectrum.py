"""Flattening, and the choice of the matrices for it."""

import pytest
import torch
from torch import nn

from lightning_flodl.rank.matrices import hidden_matrices, is_mostly_tables
from lightning_flodl.rank.spectrum import flattened


def steps(shape, seed=0):
    """Three matrices, whose singular values fall by a factor of 30."""
    generator, side = torch.Generator().manual_seed(seed), min(shape)
    left, right = (torch.linalg.qr(torch.randn(3, size, side, generator=generator)).Q for size in shape)
    return left * torch.logspace(0, -1.5, side) @ right.mT * 1e-3


@pytest.mark.parametrize("shape", [(16, 16), (48, 200), (200, 48)])
def test_singular_values_become_about_equal_and_the_length_stays(shape):
    step = steps(shape)
    even = flattened(step)
    values = torch.linalg.svdvals(even)
    assert (values[:, 0] / values[:, -1]).max() < 2
    torch.testing.assert_close(even.norm(dim=(1, 2)), step.norm(dim=(1, 2)), rtol=0.01, atol=0)
    left, _, right = torch.linalg.svd(step, full_matrices=False)
    assert torch.cosine_similarity(even.flatten(1), (left @ right).flatten(1)).min() > 0.97


def test_the_order_of_the_sums_changes_no_bit():
    """Other devices sum in other orders, and so does this one when the rows and columns are shuffled."""
    step, rows, columns = steps((96, 700)), torch.randperm(96), torch.randperm(700)
    assert flattened(step[:, rows][:, :, columns]).equal(flattened(step)[:, rows][:, :, columns])
    with torch.autocast("cpu"):
        alone = flattened(step[1:2])
    assert alone.equal(flattened(step)[1:2])


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e20])
def test_a_step_of_any_size_stays_finite_and_grows_no_longer(scale):
    step = steps((16, 32)) * scale
    assert flattened(step).double().norm() <= 1.01 * step.double().norm()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_a_gpu_gets_the_bits_that_a_cpu_gets(precision):
    for shape in ((96, 384), (1536, 512)):
        step = steps(shape)
        on_cpu = flattened(step)
        torch.set_float32_matmul_precision(precision)
        try:
            assert flattened(step.cuda()).cpu().equal(on_cpu)
        finally:
            torch.set_float32_matmul_precision("highest")


def test_only_the_layers_wide_matrices_are_flattened():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(64, 64),
            "tied": nn.Linear(64, 64),
            "attention": nn.MultiheadAttention(64, 4),
            "kernel": nn.Conv2d(8, 64, 3),
            "adapter": nn.Linear(64, 8),
            "other_optimizers": nn.Linear(64, 64),
        }
    )
    model.tied.weight = model.table.weight
    model.places = nn.Parameter(torch.zeros(64, 64))
    among = [each for name, each in model.named_parameters() if not name.startswith("other")]
    optimizers = [torch.optim.AdamW(among), torch.optim.LBFGS(model.other_optimizers.parameters())]
    wide = {"attention.in_proj_weight", "attention.out_proj.weight", "kernel.weight"}
    assert hidden_matrices(model, optimizers) == wide


def test_only_trained_embeddings_make_a_model_mostly_tables():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8))
    assert is_mostly_tables(model)
    model[0].requires_grad_(False)
    assert not is_mostly_tables(model)
