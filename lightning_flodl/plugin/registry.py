"""Registers the names "elche" and "elche_<mode>" with Lightning, now or when it is imported.

Importing Lightning here would cost the sidecars and the command line five seconds and torch's memory.
"""

import importlib
from types import ModuleType
from typing import cast

from wrapt import register_post_import_hook

from ..core.options import MODES
from .lightning.types import Strategy

_TREES = {"lightning.pytorch.strategies": ".for_lightning", "pytorch_lightning.strategies": ".for_pytorch_lightning"}


def _register(strategies: ModuleType) -> None:
    def build(mode: str) -> Strategy:
        return cast(Strategy, importlib.import_module(_TREES[strategies.__name__], __package__).ElCheStrategy(mode))

    for name, mode in {"elche": "cpu_cadence", **{f"elche_{mode}": mode for mode in (*MODES, "nccl_async")}}.items():
        strategies.StrategyRegistry.register(name, build, description=f"El Che, {mode}", override=True, mode=mode)


def install() -> None:
    for name in _TREES:
        register_post_import_hook(_register, name)
