"""Our subclass of the script's strategy, for a call whose batches run in pieces or as slices.

These are no methods of `ElCheStrategy`, because they must enclose those of a subclass that the user has written.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...lightning import types as pl
from .parts import InCall


class Strategy(InCall, pl.DDPStrategy):
    """Runs an evaluation's step on each piece, scales the loss of a slice, and hears a step's collective calls."""

    def process_dataloader(self, dataloader: object) -> object:
        self.parts.micro.check(dataloader)
        return super().process_dataloader(dataloader)

    def batch_to_device(self, batch: object, *args: Any, **kwargs: Any) -> object:
        micro = self.parts.micro
        self.parts.driver.moving_to_device(batch)
        moved = super().batch_to_device(batch, *args, **kwargs)
        return micro.arrived(moved) if micro.pieces and not micro.moved else moved

    def training_step(self, *args: object, **kwargs: object) -> pl.Outputs:
        with self.parts.step_calls.in_step():
            return super().training_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        return super().backward(self.parts.driver.scaled_loss(closure_loss), optimizer, *args, **kwargs)

    def validation_step(self, *args: object) -> pl.Outputs:
        return self.parts.micro.evaluate(super().validation_step, *args)

    def test_step(self, *args: object) -> pl.Outputs:
        return self.parts.micro.evaluate(super().test_step, *args)

    def predict_step(self, *args: object) -> object:
        return self.parts.micro.evaluate(super().predict_step, *args)
