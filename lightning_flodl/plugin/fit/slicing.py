"""Makes a step on a slice count as its part of DDP's step, under `deal="samples"`."""

import math
from typing import NoReturn

from torch import Tensor

from ...core.options import Settings
from ...core.pacing import spans
from ...engine.loaders.sliced import Sliced
from ..lightning import types as pl
from ..loaders.data import TrainingData
from ..patches.script.step_calls import StepCalls, synchronized_layers
from ..sync.collectives import Collectives


def weighs_by_loss(module: pl.LightningModule, settings: Settings) -> bool:
    """Whether a slice's share goes into its loss, and the ranks count alike in the average.

    DDP's result needs that where gradients from several ranks or from several batches meet before an optimizer's step.
    """
    return (
        settings.slices and settings.sync and (not module.automatic_optimization or bool(synchronized_layers(module)))
    )


def _refuse_collective(name: str) -> NoReturn:
    raise RuntimeError(
        f'{name} was called in `training_step`, where Pacing(deal="samples") gives the ranks batches of different '
        'sizes. Use Pacing(deal="equal") with mode="cpu_sync" or "nccl_sync", or move the call to an epoch\'s end.'
    )


class Slicing:
    """Weights a rank's loss and its collective calls by its slice of the global batch, during one fit."""

    def __init__(self, data: TrainingData, settings: Settings) -> None:
        self._data = data
        self._is_mixed = weighs_by_loss(data.loop.trainer.lightning_module, settings)

    def take_over(self, collectives: Collectives, step_calls: StepCalls) -> None:
        collectives.slice_size = self._slice_size
        collectives.mass = self._mass
        step_calls.pass_to(_refuse_collective)

    def scaled(self, loss: Tensor) -> Tensor:
        scale = 1.0 if (source := self._stepping_on()) is None else source.slice.scale
        return loss if math.isclose(scale, 1) else loss * scale

    def _slice_size(self) -> int:
        source = self._stepping_on()
        return 1 if source is None else spans.size(source.slice.samples) if source.slice.scale else 0

    def _mass(self) -> int:
        return 1 if self._is_mixed or (source := self._stepping_on()) is None else source.mass

    def _stepping_on(self) -> Sliced | None:
        source = self._data.source
        return source if self._data.loop.stepping and isinstance(source, Sliced) else None
