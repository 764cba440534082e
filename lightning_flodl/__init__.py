"""A PyTorch Lightning strategy for hardware that does not match."""

from typing import TYPE_CHECKING

from .core.errors import RunAborted
from .core.options import Averaging, Pacing, Resilience
from .core.report import WindowReport
from .core.version import __version__ as __version__
from .plugin import first_fit as _first_fit, registry as _registry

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
        from .plugin import for_lightning

        return for_lightning.ElCheStrategy if name == "ElCheStrategy" else for_lightning.ElCheEnvironment
    if name == "Shards":
        from .data import shards

        return shards.Shards
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
