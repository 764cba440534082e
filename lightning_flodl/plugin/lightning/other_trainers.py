"""Tells when a Trainer that is not the cohort's is running, as one that a callback or a library builds.

The few changes that we make to shared classes and modules ask `another_is_running`, and then do nothing.
"""

from ...rank import visibility
from ...rank.visibility import Sight
from .reuse import Reusable
from .types import Trainer


def another_is_running() -> bool:
    """Whether the calling thread is inside a call of such a Trainer."""
    return visibility.current() is not Sight.COHORT


def is_in_cohort(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, Reusable) and not trainer.strategy.runs_alone
