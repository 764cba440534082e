"""Lets Lightning Fabric train in a cohort: `Fabric(strategy=ElCheStrategy())`, or `strategy="elche"`."""

from typing import TYPE_CHECKING

from . import names

if TYPE_CHECKING:
    from .strategy import ElCheStrategy

__all__ = ["ElCheStrategy"]


def __getattr__(name: str) -> type:
    # On first use, because importing this package must not import Lightning.
    if name == "ElCheStrategy":
        return names.strategy_class()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
