"""Keeps the cohort out of the sight of a Trainer that is no part of it, such as one that a callback builds."""

import functools
import sys
from collections.abc import Callable

from ....engine.overrides import Overrides
from ....rank import visibility
from ....rank.visibility import Sight
from ...lightning.flavor import IMPORTS, Flavor
from ...lightning.reuse import Reusable
from ...lightning.types import Trainer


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
