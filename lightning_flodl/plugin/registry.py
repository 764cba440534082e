"""Registers the names "elche" and "elche_<mode>" with Lightning, now or when it is imported.

Importing Lightning here would cost the sidecars and the command line five seconds and torch's memory.
"""

from types import ModuleType
from typing import cast

from wrapt import register_post_import_hook

from ..core.options import MODES
from . import public
from .lightning.types import Strategy

_TREES = ("lightning.pytorch.strategies", "pytorch_lightning.strategies")


def _register(strategies: ModuleType) -> None:
    def build(mode: str) -> Strategy:
        return cast(Strategy, public.load(strategies.__name__.removesuffix(".strategies"), "ElCheStrategy")(mode))

    for name, mode in {"elche": "cpu_cadence", **{f"elche_{mode}": mode for mode in (*MODES, "nccl_async")}}.items():
        strategies.StrategyRegistry.register(name, build, description=f"El Che, {mode}", override=True, mode=mode)


def install() -> None:
    for name in _TREES:
        register_post_import_hook(_register, name)
