"""Under `launch` and `join`, refuses a script's first `fit` if it lacks our strategy: each rank would train alone."""

import functools
import os
from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook

from ..engine.probe import hydra_folder, process
from ..sidecar import config
from .lightning.tuner import only_tunes
from .lightning.types import Trainer

_trains_in_cohort = False
# The Trainers that are in a call. A fit that one of their hooks runs is not the script's first.
_running: list[Trainer] = []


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
            f"{IMPORTS[package]}. If a library builds the Trainer, set PL_TRAINER_STRATEGY=elche."
        )


def _guarded(stock: Callable[..., object], name: str, package: str) -> Callable[..., object]:
    @functools.wraps(stock)
    def call(self: Trainer, *args: object, **kwargs: object) -> object:
        if name == "fit" and not (_trains_in_cohort or _running):
            _check(self, package)
        _running.append(self)
        try:
            return stock(self, *args, **kwargs)
        finally:
            _running.remove(self)

    return call


def _guard(tree: ModuleType) -> None:
    for name in ("fit", "validate", "test", "predict"):
        setattr(tree.Trainer, name, _guarded(getattr(tree.Trainer, name), name, tree.__name__))
    if process.is_probed():
        from .probe.script import take_over

        take_over(tree.__name__)


def install() -> None:
    """A rank takes the agent's key at its first Trainer call, so a process that it starts after that is left alone."""
    if config.DEVICES in os.environ and config.AGENT_KEY in os.environ:
        for name in ("lightning.pytorch", "pytorch_lightning"):
            register_post_import_hook(_guard, name)
        if process.is_probed():
            process.take_over()
            register_post_import_hook(hydra_folder.redirect, "hydra.core.utils")
