"""Registers the names "elche" and "elche_<mode>" with Lightning, now or when it is imported.

Importing Lightning here would cost the sidecars and the command line five seconds and torch's memory.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import cast

from ..core.options import MODES
from .lightning.types import Strategy

_TREES = {"lightning.pytorch.strategies": "for_lightning", "pytorch_lightning.strategies": "for_pytorch_lightning"}


def _register(strategies: ModuleType) -> None:
    module = f"{__package__}.{_TREES[strategies.__name__]}"

    def build(mode: str) -> Strategy:
        return cast(Strategy, importlib.import_module(module).ElCheStrategy(mode))

    for name, mode in {"elche": "cpu_cadence", **{f"elche_{mode}": mode for mode in (*MODES, "nccl_async")}}.items():
        strategies.StrategyRegistry.register(name, build, description=f"El Che, {mode}", override=True, mode=mode)


class _AfterImport:
    def __init__(self) -> None:
        self._finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _TREES or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    for name in _TREES.keys() & sys.modules.keys():
        _register(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())
