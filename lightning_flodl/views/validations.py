"""Forecasts a fit's validations from single batches, for the time before two whole ones have been timed.

The first validation of a fit may come long after its start. It also takes longer than the others, since it runs on
equal shards and they are usually shared out by speed.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from ..core.protocol.messages import ValidationCost

# The sanity check times one batch, which may have compiled or waited for a worker. So that time is not believed if it
# is longer than so many training steps.
MOST_STEPS_FOR_A_BATCH = 3.0


class Expected(NamedTuple):
    """Gives the seconds of the `first` validation and of each `later` one, and the cohort's steps between two."""

    first: float
    later: float
    every: float


class Validations:
    """Keeps what the ranks have said of a fit's validations: how often they come, and each member's cost."""

    def __init__(self) -> None:
        self.every: float | None = None
        self.costs: dict[int, ValidationCost] = {}

    def expected(self, speeds: Mapping[int, float], *, shares_first: bool) -> Expected | None:
        """The forecast for the members that train at these `speeds`, in steps per second. None if too little is known.

        A member that has timed no batch is taken to be as much slower in validation as it is in training.
        """
        believed = {
            member: cost
            for member, cost in self.costs.items()
            if member in speeds and (cost.timed > 1 or cost.seconds * speeds[member] <= MOST_STEPS_FOR_A_BATCH)
        }
        if not (believed and self.every and all(speeds.values())):
            return None
        steps_for_a_batch = fmean(cost.seconds * speeds[member] for member, cost in believed.items())
        seconds = [
            believed[member].seconds if member in believed else steps_for_a_batch / speed
            for member, speed in speeds.items()
        ]
        batches = max(cost.batches for cost in believed.values())
        on_equal_shards = batches / len(seconds) * max(seconds)
        by_speed = batches / sum(1 / each for each in seconds)
        later = by_speed if all(cost.is_shared for cost in believed.values()) else on_equal_shards
        return Expected(later if shares_first else on_equal_shards, later, self.every)
