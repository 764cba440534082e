"""Undoes what the hooks of a boundary have changed, so that a stop inside one can save the state from before it."""

import copy
from collections import deque
from dataclasses import replace
from numbers import Number

from torch import Tensor, nn

from ...engine.checkpoint import values
from ...engine.model.model import CohortModel
from ...engine.progress import FitState
from ...rank.tensors import is_dense
from ..checkpoint.restart import Restart
from ..clock.clock import TrainerClock

_CONTAINERS = (list, dict, set, deque)
_MOST_VALUES = 2**16
_TORCH_OWN = set(vars(nn.Module()))


def _kept(value: object) -> object:
    """A small tensor may be a counter or a running sum, which a hook changes in place."""
    if type(value) is Tensor and is_dense(value) and value.numel() <= _MOST_VALUES and not value.requires_grad:
        return value.clone()
    return value


def plain_attributes(owner: object) -> dict[str, object]:
    """An object's numbers, strings, tensors and Nones, and shallow copies of its containers, by attribute name.

    The object's `on_save_checkpoint` may save any of them.
    """
    attributes = {name: value for name, value in vars(owner).items() if name not in _TORCH_OWN}
    containers = {name: copy.copy(value) for name, value in attributes.items() if type(value) in _CONTAINERS}
    single = Number | str | Tensor | None
    return containers | {name: _kept(value) for name, value in attributes.items() if isinstance(value, single)}


class Rollback:
    """Holds a copy of what a boundary's hooks may change, and puts that copy back when a stop asks for it.

    The weights need no copy: they are the last average. Nor do the optimizers' moments, which no boundary moves.
    """

    def __init__(self, clock: TrainerClock, restart: Restart) -> None:
        callbacks = clock.callbacks
        trainer = clock.loop.trainer
        self._clock = clock
        self._progress = copy.copy(clock.progress)
        self._restart = replace(restart, states=values.copied(restart.states))
        self._logged = clock.loop.logged
        owners = [owner for owner in callbacks.users_objects()[0] if owner is not None]
        self._attributes = [(owner, plain_attributes(owner)) for owner in owners]
        self._moving_averages = [(each, values.copied(each.state_dict())) for each in callbacks.averaged_models()]
        self._groups = [(optimizer, list(optimizer.param_groups)) for optimizer in trainer.optimizers]
        self._schedulers = list(trainer.lr_scheduler_configs)

    def carry_out(self, state: FitState, model: CohortModel) -> None:
        clock = self._clock
        loop = self._clock.loop
        trainer = self._clock.loop.trainer
        model.reducer.load()
        for owner, attributes in self._attributes:
            vars(owner).update(attributes)
        for module, weights in self._moving_averages:
            module.load_state_dict(weights)
        self._restore_optimizers()
        self._restart.apply(clock.callbacks)
        state.progress = clock.progress = self._progress
        state.restart = self._restart.for_checkpoint()
        trainer.accumulate_grad_batches = self._progress.accumulate
        loop.set_epoch(self._progress.epoch, within=True)
        loop.logged = self._logged
        clock.end_segment()
        clock.present()

    def _restore_optimizers(self) -> None:
        """A hook may have added groups of parameters, or put in another scheduler."""
        trainer = self._clock.loop.trainer
        for optimizer, groups in self._groups:
            for added in optimizer.param_groups[len(groups) :]:
                for parameter in added["params"]:
                    optimizer.state.pop(parameter, None)
            del optimizer.param_groups[len(groups) :]
        trainer.strategy.optimizers = [optimizer for optimizer, _ in self._groups]
        trainer.strategy.lr_scheduler_configs = self._schedulers
