"""Under `launch` and `join`, refuses a script's first `fit` if it lacks our strategy: each rank would train alone."""

import functools
import os
from types import ModuleType

from wrapt import register_post_import_hook

from ..sidecar import config
from .lightning.tuner import only_tunes
from .lightning.types import Trainer
from .probe import hydra_folder

_trains_in_cohort = False


def _check(trainer: Trainer, package: str) -> None:
    # Not above: the script has yet to import torch when this module is loaded, and may set its variables first.
    from .lightning.flavor import IMPORTS
    from .strategy import StrategyBase

    global _trains_in_cohort
    _trains_in_cohort |= isinstance(trainer.strategy, StrategyBase)
    if not (_trains_in_cohort or only_tunes(trainer)):
        raise RuntimeError(
            f"flodl-lightning started this script, and its first fit has {type(trainer.strategy).__name__}, so "
            f'{config.TRAINS_ALONE}. Pass strategy="elche" to that Trainer, or ElCheStrategy(...) from '
            f"{IMPORTS[package]}."
        )


def _guard(tree: ModuleType) -> None:
    if config.PROBE in os.environ:  # A script may log before it builds its Trainer.
        from .probe.script import mute_logs

        mute_logs(tree.__name__)
    stock = tree.Trainer.fit

    @functools.wraps(stock)
    def fit(self: Trainer, *args: object, **kwargs: object) -> object:
        if not _trains_in_cohort:
            _check(self, tree.__name__)
        return stock(self, *args, **kwargs)

    tree.Trainer.fit = fit


def install() -> None:
    """A rank takes the agent's key at its first Trainer call, so a process that it starts after that is left alone."""
    if config.DEVICES in os.environ and config.AGENT_KEY in os.environ:
        for name in ("lightning.pytorch", "pytorch_lightning"):
            register_post_import_hook(_guard, name)
        if config.PROBE in os.environ:
            register_post_import_hook(hydra_folder.redirect, "hydra.core.utils")
