"""Names what a rank trains or evaluates, in the terms of torch alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer


@dataclass(frozen=True)
class Trained:
    """A module, its device and its optimizers. It is only evaluated unless it `learns`.

    `optimizers` is a function, because a script may build them late, or replace them while it trains.
    """

    module: nn.Module
    device: torch.device
    optimizers: Callable[[], Sequence[Optimizer]]
    learns: bool = True
