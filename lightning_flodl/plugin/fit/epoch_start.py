"""Runs `on_train_epoch_start` again when a fit is resumed within that epoch. Lightning would skip it.

The hook sets what no checkpoint holds, such as a loss's weight for this epoch. What the checkpoint does hold has had
the hook's effect already, so it is put back afterwards.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from ...engine.checkpoint import values
from ...engine.overrides import Overrides
from ...rank.frozen import is_opaque
from ...rank.tensors import walk
from ..lightning import connectors
from ..lightning.train_loop import TrainLoop
from .rollback import plain_attributes


class EpochStart:
    """Repeats an epoch's start hooks after a resume, and undoes their changes to what the checkpoint holds."""

    def __init__(self, loop: TrainLoop) -> None:
        self._loop = loop
        self._loaded_attributes: set[str] = set()

    @contextmanager
    def loading_model(self) -> Iterator[None]:
        """Note which of the module's attributes come from the checkpoint."""
        module = self._loop.trainer.lightning_module
        before = plain_attributes(module)
        yield
        for name, value in plain_attributes(module).items():
            if name not in before or not values.are_same(before[name], value):
                self._loaded_attributes.add(name)

    def run_again(self) -> None:
        """Run the hooks again. The callbacks' states are not restored here: the caller does that."""
        trainer = self._loop.trainer
        module = trainer.lightning_module
        attributes = plain_attributes(module)
        loaded = {name: attributes[name] for name in self._loaded_attributes & attributes.keys()}
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        with Overrides() as afterwards:
            afterwards.callback(vars(module).update, loaded)
            afterwards.enter_context(_keeping_tensors(module))
            for optimizer in trainer.optimizers:
                afterwards.enter_context(_keeping_optimizer(optimizer))
            for scheduler in schedulers:
                afterwards.callback(vars(scheduler).update, plain_attributes(scheduler))
            connectors.start_epoch(trainer, self._loop.flavor)


@contextmanager
def _keeping_tensors(module: nn.Module) -> Iterator[None]:
    """Restore the tensors of the module's `state_dict` after the block.

    The copies are kept on the CPU, where the checkpoint has just been.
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
