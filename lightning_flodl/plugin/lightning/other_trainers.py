"""Tells when a Trainer that is not the cohort's is running, as one that a callback or a library builds.

The few changes that we make to shared classes and modules ask `another_is_running`, and then do nothing.
"""

import functools
import sys
from collections.abc import Callable

from ...engine.overrides import Overrides
from ...rank import visibility
from ...rank.visibility import Sight
from .flavor import IMPORTS, Flavor
from .reuse import Reusable
from .types import Trainer


def another_is_running() -> bool:
    """Whether the calling thread is inside a call of such a Trainer."""
    return visibility.current() is not Sight.COHORT


def is_in_cohort(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, Reusable) and not trainer.strategy.runs_alone


def sight_of(trainer: Trainer) -> Sight:
    """A Trainer on one device must not find a process group: its torchmetrics would wait for the other ranks."""
    strategy = trainer.strategy
    if isinstance(strategy, Reusable):
        strategy.decide_on_running_alone()
        return Sight.NOTHING if strategy.runs_alone else Sight.COHORT
    is_parallel = hasattr(strategy, "cluster_environment")
    return Sight.GROUP if is_parallel else Sight.NOTHING


def notice_them(overrides: Overrides, noticed: set[str]) -> None:
    """Have each Trainer call see only as much of the cohort as `sight_of` allows it.

    This patches a function that every call passes, in each class tree that is imported and not yet among the `noticed`.
    """
    for package in (IMPORTS.keys() & sys.modules.keys()) - noticed:
        noticed.add(package)
        module = Flavor(package).get("trainer.call")
        overrides.patch(module, "_call_and_handle_interrupt", with_own_sight(module._call_and_handle_interrupt))


def with_own_sight(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def call(trainer: Trainer, *args: object, **kwargs: object) -> object:
        with visibility.seeing(sight_of(trainer)):
            return stock(trainer, *args, **kwargs)

    return call
