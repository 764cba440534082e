"""Registers the names "elche" and "elche_<mode>" with Lightning, now or when it is imported.

Each is there with "ddp_" before it too, for libraries that look for "ddp" in a strategy's name.

Importing Lightning here would cost the sidecars and the command line five seconds and torch's memory.
"""

from functools import partial
from types import ModuleType
from typing import cast

from wrapt import register_post_import_hook

from ..core.options import STRATEGY_NAMES
from . import public
from .lightning.types import Strategy
from .patches.trainer import building

_TREES = ("lightning.pytorch", "pytorch_lightning")


def _build(tree: str, mode: str) -> Strategy:
    return cast(Strategy, public.load(tree, "ElCheStrategy")(mode))


def _build_if_named(tree: str, given: object) -> object:
    return _build(tree, STRATEGY_NAMES[given]) if isinstance(given, str) and given in STRATEGY_NAMES else given


def _register(tree: str, strategies: ModuleType) -> None:
    for name, mode in STRATEGY_NAMES.items():
        strategies.StrategyRegistry.register(name, partial(_build, tree), f"El Che, {mode}", override=True, mode=mode)


def install() -> None:
    for tree in _TREES:
        register_post_import_hook(partial(_register, tree), f"{tree}.strategies")
        take_part = partial(building.take_part_in_building, build_named=partial(_build_if_named, tree))
        register_post_import_hook(take_part, f"{tree}.trainer.connectors.accelerator_connector")
