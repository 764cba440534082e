"""Data-parallel training on hardware that does not match: with Lightning's Trainer, Fabric, or a loop of your own."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

from .core.errors import RunAborted
from .core.options import Averaging, Pacing, Resilience
from .core.report import WindowReport
from .core.version import __version__ as __version__
from .fabric import names as _fabric_names
from .plugin import first_fit as _first_fit, public as _public, registry as _registry

if TYPE_CHECKING:
    from .data.shards import Shards
    from .loop.cohort import Cohort
    from .loop.span import Span
    from .plugin.for_lightning import ElCheEnvironment, ElCheStrategy

__all__ = [
    "Averaging",
    "Cohort",
    "ElCheEnvironment",
    "ElCheStrategy",
    "Pacing",
    "Resilience",
    "RunAborted",
    "Shards",
    "Span",
    "WindowReport",
]

_registry.install()
_fabric_names.install()
_first_fit.install()


def __getattr__(name: str) -> type:
    # On first use, because the sidecars and the command line must not import torch.
    if name in ("ElCheEnvironment", "ElCheStrategy"):
        return _public.load("lightning.pytorch", name)
    if name in ("Cohort", "Span"):
        return cast(type, getattr(import_module(f".loop.{name.lower()}", __name__), name))
    if name == "Shards":
        from .data import shards

        return shards.Shards
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
