"""A PyTorch Lightning strategy for hardware that does not match."""

from typing import TYPE_CHECKING

from .core.errors import RunAborted
from .core.options import Averaging, Pacing, Resilience
from .core.report import WindowReport
from .core.version import __version__ as __version__
from .plugin import first_fit as _first_fit, public as _public, registry as _registry

if TYPE_CHECKING:
    from .data.shards import Shards
    from .plugin.for_lightning import ElCheEnvironment, ElCheStrategy

__all__ = [
    "Averaging",
    "ElCheEnvironment",
    "ElCheStrategy",
    "Pacing",
    "Resilience",
    "RunAborted",
    "Shards",
    "WindowReport",
]

_registry.install()
_first_fit.install()


def __getattr__(name: str) -> type:
    # On first use, because the sidecars and the command line must not import torch.
    if name in ("ElCheEnvironment", "ElCheStrategy"):
        return _public.load("lightning.pytorch", name)
    if name == "Shards":
        from .data import shards

        return shards.Shards
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
