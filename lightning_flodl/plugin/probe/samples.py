"""Keeps the samples of one of the script's batches, from which batches of any size can be made."""

import copy
import io
import pickle
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from ..lightning import loaders
from ..lightning.types import CombinedLoader


class _Pickler(pickle.Pickler):
    """A pickler that stores only a tensor's own values, and not the storage that it is a view of."""

    def reducer_override(self, value: object) -> Any:
        """A sample is often a view, which would take the whole dataset along."""
        if isinstance(value, Tensor):
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pack(samples: object) -> list[bytes]:
    """Stands in for the `collate_fn`. Each use of a packed sample gets a copy, which it may change."""
    if not isinstance(samples, list):
        raise TypeError("the dataset does not give a list of samples")
    packed = []
    for sample in samples:
        file = io.BytesIO()
        _Pickler(file).dump(sample)
        packed.append(file.getvalue())
    return packed


def _first_batch(loader: object) -> list[bytes]:
    """The packed samples of the loader's first batch, read as the script reads them: in workers, if it has any."""
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        raise TypeError("the loader gives whole batches")
    packing = copy.copy(loader)
    vars(packing).update(collate_fn=_pack, persistent_workers=False, pin_memory=False, _iterator=None)
    packed: list[bytes] = next(iter(packing))
    return packed


class Samples:
    """Holds the samples of each loader's first batch, and collates them into batches of any size.

    There are `count` of them for each of the script's loaders.
    """

    def __init__(self, combined: CombinedLoader) -> None:
        self._combined = combined
        self._packed = [_first_batch(loader) for loader in combined.flattened]
        self.count = min(map(len, self._packed))

    def batch(self, numbers: range) -> object:
        """Numbers beyond the last sample begin again with the first."""
        batches = [
            loader.collate_fn([pickle.loads(packed[number % self.count]) for number in numbers])
            for loader, packed in zip(self._combined.flattened, self._packed, strict=True)
        ]
        return loaders.unflatten(self._combined, batches)
