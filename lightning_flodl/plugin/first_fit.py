"""Under `launch` and `join`, refuses a script's first `fit` if it lacks our strategy: each rank would train alone."""

import functools
from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook

from ..engine.lifecycle import alone
from ..engine.probe import hydra_folder, process
from ..sidecar import config
from .lightning.tuner import only_tunes
from .lightning.types import Trainer
from .patches.trainer.calls import wrap_calls

# The Trainers that are in a call. A fit that one of their hooks runs is not the script's first.
_running: list[Trainer] = []


def _check(trainer: Trainer, package: str) -> None:
    # Not above: the script has yet to import torch when this module is loaded, and may set its variables first.
    from .lightning.flavor import IMPORTS
    from .strategy import StrategyBase

    if isinstance(trainer.strategy, StrategyBase):
        alone.stop_counting()  # Its ranks may be processes of their own.
    elif not only_tunes(trainer):
        raise RuntimeError(
            f"flodl-lightning started this script, and its first fit has {type(trainer.strategy).__name__}, so "
            f'{config.TRAINS_ALONE}. Pass strategy="elche" to that Trainer, or ElCheStrategy(...) from '
            f"{IMPORTS[package]}. If a library builds the Trainer, set PL_TRAINER_STRATEGY=elche."
        )


def _guarded(stock: Callable[..., object], name: str, package: str) -> Callable[..., object]:
    @functools.wraps(stock)
    def call(self: Trainer, *args: object, **kwargs: object) -> object:
        if name == "fit" and not (alone.has_trained_in_cohort() or _running):
            _check(self, package)
        _running.append(self)
        try:
            with alone.excused():
                return stock(self, *args, **kwargs)
        finally:
            _running.remove(self)

    return call


def _guard(tree: ModuleType) -> None:
    wrap_calls(tree.Trainer, functools.partial(_guarded, package=tree.__name__))
    if process.is_probed():
        from .probe.script import take_over

        take_over(tree.__name__)


def install() -> None:
    if alone.is_launched():
        alone.install()
        for name in ("lightning.pytorch", "pytorch_lightning"):
            register_post_import_hook(_guard, name)
        if process.is_probed():
            process.take_over()
            register_post_import_hook(hydra_folder.redirect, "hydra.core.utils")
