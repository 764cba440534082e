"""A fit can be described whatever its module and its data hold."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader, Subset

from lightning_flodl.core.options import Settings
from lightning_flodl.plugin.checkpoint import identity


def describe(module, indices=(0, 1)):
    limits = dict.fromkeys(identity._LIMITS)
    trainer = SimpleNamespace(lightning_module=module, checkpoint_callbacks=[], **limits)
    return identity.of_fit(trainer, Settings(), [module, DataLoader(Subset(range(9), indices))])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda indices: list(map(chr, indices))])
def test_folds_are_told_apart_by_their_indices(kind):
    first, again, other = (describe(BoringModel(), kind(indices)).traits for indices in ([0, 1], [0, 1], [2, 3]))
    assert first == again != other


def test_a_small_counter_counts_and_a_sparse_tensor_is_left_out():
    def module(fold):
        model = BoringModel()
        model.graph = torch.nn.Parameter(torch.eye(2).to_sparse(), requires_grad=False)
        model.register_buffer("edges", torch.eye(2, dtype=torch.long).to_sparse())
        model.register_buffer("fold", torch.tensor(fold))
        return model

    assert describe(module(0)) == describe(module(0)) != describe(module(1))
