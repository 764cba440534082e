"""Registers the names "elche" and "elche_<mode>" with Fabric, now or when it is imported."""

from importlib import import_module
from types import ModuleType

from wrapt import register_post_import_hook

from ..core.options import STRATEGY_NAMES
from ..core.version import check_lightning


def strategy_class() -> type:
    check_lightning("lightning", import_module("lightning").__version__)
    kind: type = import_module(".strategy", __package__).ElCheStrategy
    return kind


def _build(mode: str) -> object:
    return strategy_class()(mode)


def _register(fabric: ModuleType) -> None:
    for name, mode in STRATEGY_NAMES.items():
        fabric.STRATEGY_REGISTRY.register(name, _build, f"El Che, {mode}", override=True, mode=mode)


def install() -> None:
    register_post_import_hook(_register, "lightning.fabric.strategies")
