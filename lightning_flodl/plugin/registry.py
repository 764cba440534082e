"""Registers the names "elche" and "elche_<mode>" with Lightning, now or when it is imported.

Each is there with "ddp_" before it too, for libraries that look for "ddp" in a strategy's name.

Importing Lightning here would cost the sidecars and the command line five seconds and torch's memory.
"""

from functools import partial
from types import ModuleType
from typing import cast

from wrapt import register_post_import_hook

from ..core.options import MODES
from . import public
from .lightning import reuse
from .lightning.types import Strategy

_TREES = ("lightning.pytorch", "pytorch_lightning")
# The mode that does not exist has a name too, so that whoever tries it is told why.
_SHORT_NAMES = {"elche": "cpu_cadence"} | {f"elche_{mode}": mode for mode in (*MODES, "nccl_async")}
NAMES = _SHORT_NAMES | {f"ddp_{name}": mode for name, mode in _SHORT_NAMES.items()}


def _build(tree: str, mode: str) -> Strategy:
    return cast(Strategy, public.load(tree, "ElCheStrategy")(mode))


def _build_if_named(tree: str, given: object) -> object:
    return _build(tree, NAMES[given]) if isinstance(given, str) and given in NAMES else given


def _register(tree: str, strategies: ModuleType) -> None:
    for name, mode in NAMES.items():
        strategies.StrategyRegistry.register(name, partial(_build, tree), f"El Che, {mode}", override=True, mode=mode)


def install() -> None:
    for tree in _TREES:
        register_post_import_hook(partial(_register, tree), f"{tree}.strategies")
        take_part = partial(reuse.take_part_in_building, build_named=partial(_build_if_named, tree))
        register_post_import_hook(take_part, f"{tree}.trainer.connectors.accelerator_connector")
