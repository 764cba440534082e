"""Refuses synchronized batch norm where it cannot be done and would matter.

`sync_batchnorm=True` is honoured only where every step is shared and runs on a GPU.
"""

from collections.abc import Callable

from torch import nn

from ...rank.torch_internals import BatchNorm


class Unsynchronized:
    """Holds the batch norm layers that the script wants synchronized and that cannot be, and refuses to train them.

    Frozen ones need no synchronizing.
    """

    def __init__(self, model: nn.Module, *, asked: bool, windowed: bool) -> None:
        kind = BatchNorm if asked else nn.SyncBatchNorm
        self._layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, kind)]
        self._asked = asked
        self._windowed = windowed

    def check(self, ranks: Callable[[], int]) -> None:
        """Raise if such a layer is in training mode. It runs before each step, since hooks freeze and thaw layers."""
        name = next((name for name, layer in self._layers if layer.training), None)
        if name is None or ranks() == 1:
            return
        wish = "sync_batchnorm=True" if self._asked else "SyncBatchNorm"
        why = "ranks take different numbers of steps" if self._windowed else "torch synchronizes it only on GPUs"
        plain = "Leave sync_batchnorm out" if self._asked else "Use plain BatchNorm"
        raise ValueError(
            f"{wish} cannot be honoured for the layer {name!r}, because {why}. {plain}: each rank then normalizes its "
            'own batches, and the running statistics are averaged. Or use mode="nccl_sync" or "cpu_sync" on GPUs.'
        )
