"""Lets our strategy take part as a Trainer is built. This change to Lightning's class is never undone."""

import functools
import os
from collections.abc import Callable
from types import ModuleType

from ...lightning.reuse import InUse, Reusable


def take_part_in_building(connectors: ModuleType, build_named: Callable[[object], object]) -> None:
    """Have a Trainer that is given our strategy, or one of its names, call `for_a_trainer` and `being_connected`.

    Lightning has no hook for that, and does not keep the `devices` that it was given. Any other Trainer passes through.
    """
    connector = getattr(connectors, "_AcceleratorConnector", None)
    if connector is None:  # An unsupported Lightning, which the strategy refuses when it is built.
        return
    stock = connector.__init__

    @functools.wraps(stock)
    def build(self: object, *args: object, **kwargs: object) -> None:
        given = build_named(kwargs.get("strategy"))
        if not isinstance(given, Reusable):
            stock(self, *args, **kwargs)
            return
        own = given.for_a_trainer()
        is_imposed = kwargs.get("strategy") == os.environ.get("PL_TRAINER_STRATEGY")
        with own.being_connected(kwargs.get("devices"), is_imposed=is_imposed):
            stock(self, *args, **kwargs | {"strategy": own})
        vars(self)["in_use"] = InUse(own)

    connector.__init__ = build
