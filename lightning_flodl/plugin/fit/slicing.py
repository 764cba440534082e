"""Makes a step on a slice count as its part of DDP's step, under `deal="samples"`."""

import math
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, nn

from ...core.options import Settings
from ...core.pacing import spans
from ...engine.loaders.sliced import Sliced
from ...engine.overrides import Overrides
from ...rank.cohort import LISTENER, listening
from ..lightning import types as pl
from ..loaders.data import TrainingData
from ..sync.collectives import Collectives

if TYPE_CHECKING:
    from torch.nn import SyncBatchNorm
else:
    SyncBatchNorm = object


def synchronized_layers(module: nn.Module) -> list[nn.Module]:
    """The module's SyncBatchNorm layers, whose backward pass mixes the ranks' gradients."""
    return [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]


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

    def take_over(self, collectives: Collectives, overrides: Overrides) -> None:
        trainer = self._data.loop.trainer
        collectives.slice_size = self._slice_size
        collectives.mass = self._mass
        overrides.mix_in(trainer.strategy, StepsOnSlices, slicing=self)
        for layer in synchronized_layers(trainer.lightning_module):
            overrides.mix_in(layer, MaySynchronize)

    @property
    def scale(self) -> float:
        return 1.0 if (source := self._stepping_on()) is None else source.slice.scale

    def _slice_size(self) -> int:
        source = self._stepping_on()
        return 1 if source is None else spans.size(source.slice.samples) if source.slice.scale else 0

    def _mass(self) -> int:
        return 1 if self._is_mixed or (source := self._stepping_on()) is None else source.mass

    def _stepping_on(self) -> Sliced | None:
        source = self._data.source
        return source if self._data.loop.stepping and isinstance(source, Sliced) else None


class StepsOnSlices(pl.DDPStrategy):
    """Makes the strategy scale the loss for the rank's slice, and refuse collective calls in `training_step`."""

    slicing: Slicing

    def training_step(self, *args: object, **kwargs: object) -> pl.Outputs:
        with listening(LISTENER.get() or _refuse_collective):
            return super().training_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scale = self.slicing.scale
        return super().backward(closure_loss if math.isclose(scale, 1) else closure_loss * scale, *args, **kwargs)


class MaySynchronize(SyncBatchNorm):
    """Lets a SyncBatchNorm layer make its collective calls on a slice, since it weights the ranks by their samples."""

    def forward(self, input: Tensor) -> Tensor:
        with listening(None if LISTENER.get() is _refuse_collective else LISTENER.get()):
            return super().forward(input)
