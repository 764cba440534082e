"""Chooses the weight matrices whose steps are flattened, as `spectrum` explains.

A wrong choice costs speed, and never the result.
"""

import math
from collections.abc import Iterable

from torch import nn
from torch.optim import LBFGS, Optimizer

from .tensors import walk

# A narrower matrix is an adapter, a first layer or a classifier's head.
LEAST_SIDE = 16
# The cost grows with the shorter side, and the memory that is needed meanwhile with the whole size.
MOST_SIDE = 4096
MOST_VALUES = 2**24


def _gains_from_flattening(optimizer: Optimizer) -> bool:
    """Muon has flattened each of its steps already, and an optimizer from elsewhere may have."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, LBFGS) and type(optimizer).__name__ != "Muon"


def _tables(root: nn.Module) -> set[int]:
    embeddings = (each for each in root.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return {id(parameter) for embedding in embeddings for parameter in embedding.parameters()}


def is_mostly_tables(root: nn.Module) -> bool:
    """Whether embeddings hold more than half of the trained values."""
    tables = _tables(root)
    sizes = {id(tensor): tensor.numel() for _, tensor, *_ in walk(root) if tensor.requires_grad}
    return 2 * sum(size for key, size in sizes.items() if key in tables) > sum(sizes.values())


def hidden_matrices(root: nn.Module, optimizers: Iterable[Optimizer]) -> frozenset[str]:
    """The names of the layers' weight matrices and kernels.

    Embeddings are left out, and so is a head that is tied to one.
    """
    groups = (
        group for optimizer in optimizers if _gains_from_flattening(optimizer) for group in optimizer.param_groups
    )
    among = {id(parameter) for group in groups for parameter in group["params"]}
    tables = _tables(root)
    names = set()
    for name, tensor, _, key in walk(root):
        if id(tensor) in among and id(tensor) not in tables and "weight" in key and tensor.ndim > 1:
            shorter_side = min(tensor.shape[0], math.prod(tensor.shape[1:]))
            if LEAST_SIDE <= shorter_side <= MOST_SIDE and tensor.numel() <= MOST_VALUES and not tensor.is_complex():
                names.add(name)
    return frozenset(names)
