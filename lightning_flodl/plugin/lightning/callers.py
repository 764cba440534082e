"""Says on whose behalf the strategy's collectives are called: Lightning's own code, `self.log`, or the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from ...core.training.phase import Caller
from .types import Strategy, Trainer

CALLER = ContextVar("caller", default=Caller.USER)


@contextmanager
def calling_as(caller: Caller) -> Iterator[None]:
    token = CALLER.set(caller)
    try:
        yield
    finally:
        CALLER.reset(token)


class LogSync:
    """The function with which `self.log` reduces a value over the ranks.

    Lightning compares it between calls, also of different fits, so two are equal if they have the same strategy.
    """

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LogSync) and other.strategy is self.strategy

    def __call__(self, tensor: Tensor, group: object, reduce_op: str) -> Tensor:
        with calling_as(Caller.LOG):
            return self.strategy.reduce(tensor, group=group, reduce_op=reduce_op)


def running_hook(trainer: Trainer) -> str:
    return getattr(trainer.lightning_module, "_current_fx_name", None) or ""
