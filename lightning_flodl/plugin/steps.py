"""The part of the strategy that runs a batch's step: whole, in pieces for `micro_batch`, or as a slice."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from .call import Call
from .launcher import Launcher
from .lightning import types as pl
from .lightning.reuse import Reusable


class Stepping(Reusable):
    """The base of our strategy that passes each batch and each step through the running call."""

    @property
    def call(self) -> Call | None:
        return self.launcher.call if isinstance(self.launcher, Launcher) else None

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> object:
        call = self.call
        if call is None:
            return super().batch_to_device(batch, device, dataloader_idx)
        call.moving_to_device(batch)
        moved = super().batch_to_device(batch, device, dataloader_idx)
        return call.micro.arrived(moved) if call.micro.pieces and not call.micro.moved else moved

    def training_step(self, *args: object, **kwargs: object) -> pl.Outputs:
        call = self.call
        if call is None or call.step_calls.listener is None:
            return super().training_step(*args, **kwargs)
        with call.step_calls.in_step():
            return super().training_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        call = self.call
        loss = call.slicing.scaled(closure_loss) if call and call.slicing else closure_loss
        return super().backward(loss, optimizer, *args, **kwargs)

    def validation_step(self, *args: object) -> pl.Outputs:
        step = super().validation_step
        return self.call.micro.evaluate(step, *args) if self.call else step(*args)

    def test_step(self, *args: object) -> pl.Outputs:
        step = super().test_step
        return self.call.micro.evaluate(step, *args) if self.call else step(*args)

    def predict_step(self, *args: object) -> object:
        step = super().predict_step
        return self.call.micro.evaluate(step, *args) if self.call else step(*args)
