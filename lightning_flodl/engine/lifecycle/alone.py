"""Under `launch` and `join`, stops a script that trains with no cohort: each rank would train a model of its own.

This module is loaded before the script, so it imports no torch.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from wrapt import register_post_import_hook

from ...sidecar import config

# A script may fit some initial values first. At this step, it is taken to train.
MOST_STEPS = 100
THREE_WAYS_IN = (
    'Give a Lightning Trainer or Fabric strategy="elche", or run a loop of your own in a lightning_flodl.Cohort. '
    "The Trainer of transformers is not supported."
)
_is_counting = True
_steps = 0


def is_launched() -> bool:
    """A rank takes the agent's key when it enters the cohort, so a process that it starts after that is left alone."""
    return config.DEVICES in os.environ and config.AGENT_KEY in os.environ


def install() -> None:
    register_post_import_hook(_listen, "torch.optim.optimizer")


def has_trained_in_cohort() -> bool:
    return not _is_counting


def stop_counting() -> None:
    """The script has begun to train in a cohort, and may do what it likes after that."""
    global _is_counting
    _is_counting = False


@contextmanager
def excused() -> Iterator[None]:
    """Steps in this block do not count, as those of a search for a learning rate."""
    global _steps
    before = _steps
    _steps = -(2**62)
    try:
        yield
    finally:
        _steps = before


def _listen(optimizers: ModuleType) -> None:
    optimizers.register_optimizer_step_pre_hook(_count)


def _count(*_: object) -> None:
    global _steps
    if not _is_counting:
        return
    _steps += 1
    if _steps >= MOST_STEPS:
        raise RuntimeError(
            f"flodl-lightning started this script, and it has got to {MOST_STEPS} optimizer steps outside a cohort, so "
            f"{config.TRAINS_ALONE}. {THREE_WAYS_IN}"
        )
