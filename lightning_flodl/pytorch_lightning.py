"""The same names as `lightning_flodl`, for projects that import `pytorch_lightning`."""

from . import Averaging, Pacing, Resilience, RunAborted, WindowReport
from .data.shards import Shards
from .plugin.for_pytorch_lightning import ElCheEnvironment, ElCheStrategy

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
