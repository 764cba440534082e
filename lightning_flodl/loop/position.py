"""Says how far a script has got through its calls of `train`, and what each call was asked to do."""

import math
import operator
from dataclasses import dataclass, field
from typing import SupportsIndex

from ..core.errors import quoted
from ..engine.checkpoint.types import StateDict
from ..engine.progress import Extent, Progress

Number = SupportsIndex | None


def count(name: str, value: Number, least: int = 1) -> float:
    """One of the numbers that `train` takes. None stands for no limit."""
    if value is None:
        return math.inf
    if isinstance(value, SupportsIndex) and not isinstance(value, bool) and operator.index(value) >= least:
        return operator.index(value)
    raise ValueError(f"train({name}={quoted(value)}) is not valid: use a whole number from {least} up.")


@dataclass(frozen=True)
class Request:
    """Holds the arguments of one call of `train`. Those that were left out are infinite."""

    epochs: float
    max_steps: float
    every: float
    accumulate: int

    @classmethod
    def of(cls, epochs: Number, max_steps: Number, every: Number, accumulate: Number) -> "Request":
        """Check the arguments as the script has given them."""
        if epochs is None and max_steps is None:
            raise ValueError("train() needs to know when to end. Pass epochs, max_steps, or both.")
        limits = (count("epochs", epochs, 0), count("max_steps", max_steps, 0), count("every", every))
        return cls(*limits, int(count("accumulate", 1 if accumulate is None else accumulate)))


@dataclass
class Position:
    """Says in which span of which `call` of `train` the script is. That call began at `first_epoch` and `first_step`.

    The span ends at the epoch's tick `stop`. It `is_over` once the code that follows it has run too. It `is_last` if a
    rank has asked to end the training. `setup` describes the objects as the script had first built them.
    """

    call: int
    first_epoch: int
    first_step: int
    stop: float = 0
    is_over: bool = True
    is_last: bool = False
    setup: dict[str, str] = field(default_factory=dict)

    def next_stop(self, request: Request, progress: Progress, extent: Extent) -> float:
        step = progress.step
        multiple = math.inf if request.every == math.inf else (step // request.every + 1) * request.every
        return min(extent.ticks, min(multiple, self.first_step + request.max_steps) - progress.first_step)

    def has_ended(self, progress: Progress) -> bool:
        """Whether the span has no batch left."""
        return progress.finished or progress.tick >= self.stop

    def is_at_limit(self, request: Request, progress: Progress | None) -> bool:
        """`progress` is that of the call's latest epoch, if it has had one."""
        if progress is None:
            return not (request.epochs and request.max_steps)
        epochs = progress.epoch + progress.finished - self.first_epoch
        steps = progress.step - self.first_step
        return epochs >= request.epochs or steps >= request.max_steps

    def share_done(self, request: Request, progress: Progress, extent: Extent, tick: float) -> float:
        """How much of the call is done at this tick of the epoch."""
        tick = tick if math.isfinite(tick) else progress.tick
        by_steps = (progress.first_step + tick - self.first_step) / max(1, request.max_steps)
        by_epochs = (progress.epoch - self.first_epoch + tick / max(1, extent.ticks)) / max(1, request.epochs)
        return min(1.0, max(by_steps, by_epochs))


@dataclass(frozen=True)
class Mark:
    """Holds a point from which training can go on: the position, the epoch's progress, and the objects' small state."""

    position: Position
    progress: Progress
    rest: StateDict
