"""The same names as `lightning_flodl`, for projects that import `pytorch_lightning`."""

from typing import TYPE_CHECKING

from . import Averaging, Pacing, Resilience, RunAborted, WindowReport
from .data.shards import Shards
from .plugin import public as _public

if TYPE_CHECKING:
    from .plugin.for_pytorch_lightning import ElCheEnvironment, ElCheStrategy
else:
    ElCheEnvironment = _public.load("pytorch_lightning", "ElCheEnvironment")
    ElCheStrategy = _public.load("pytorch_lightning", "ElCheStrategy")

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
