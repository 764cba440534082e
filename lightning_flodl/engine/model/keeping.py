"""Undoes what a hook does to the model and its optimizers, for a hook that runs again after training has begun."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.optim import Optimizer

from ...rank.frozen import is_opaque
from ...rank.tensors import walk


@contextmanager
def keeping(module: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """After the block, the module's tensors and the optimizers' states and settings are as they were before it."""
    with ExitStack() as afterwards:
        afterwards.enter_context(_keeping_tensors(module))
        for optimizer in optimizers:
            afterwards.enter_context(_keeping_optimizer(optimizer))
        yield


@contextmanager
def _keeping_tensors(module: nn.Module) -> Iterator[None]:
    """Restore the tensors of the module's `state_dict` after the block.

    The copies are kept on the CPU, since the device may have no room for them.
    """
    saved = module.state_dict().keys()
    tensors = {name: tensor for name, tensor, *_ in walk(module) if name in saved and not is_opaque(tensor)}
    copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    yield
    for name, tensor, *_ in walk(module):
        if name in copies and copies[name].shape == tensor.shape:
            tensor.data.copy_(copies[name])


@contextmanager
def _keeping_optimizer(optimizer: Optimizer) -> Iterator[None]:
    states = {parameter: dict(state) for parameter, state in optimizer.state.items()}
    groups = [(group, {name: group[name] for name in group.keys() - {"params"}}) for group in optimizer.param_groups]
    yield
    optimizer.state.update(states)
    for group, own in groups:
        group.update(own)
