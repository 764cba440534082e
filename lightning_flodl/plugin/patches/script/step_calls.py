"""Hears the collective calls that `training_step` makes, which would pair slices of different sizes.

SyncBatchNorm's calls are left out, since it weights the ranks by their samples. It is known by its class.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ....engine.overrides import Overrides
from ....rank.cohort import LISTENER, listening

if TYPE_CHECKING:
    from torch.nn import SyncBatchNorm
else:
    SyncBatchNorm = object


def synchronized_layers(module: nn.Module) -> list[nn.Module]:
    """The module's SyncBatchNorm layers, whose backward pass mixes the ranks' gradients."""
    return [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]


class StepCalls:
    """Tells a `listener`, if there is one, the name of each collective call in the module's `training_step`."""

    def __init__(self, module: nn.Module, overrides: Overrides) -> None:
        self.listener: Callable[[str], None] | None = None
        self._module = module
        self._overrides = overrides

    def pass_to(self, listener: Callable[[str], None]) -> None:
        if self.listener is None:
            for layer in synchronized_layers(self._module):
                self._overrides.mix_in(layer, MaySynchronize, step_calls=self)
        self.listener = listener

    def in_step(self) -> AbstractContextManager[None]:
        return listening(LISTENER.get() or self.listener)


class MaySynchronize(SyncBatchNorm):
    """A mixin for a SyncBatchNorm layer that hides its collective calls from the step's listener."""

    step_calls: StepCalls

    def forward(self, input: Tensor) -> Tensor:
        with listening(None if LISTENER.get() is self.step_calls.listener else LISTENER.get()):
            return super().forward(input)
