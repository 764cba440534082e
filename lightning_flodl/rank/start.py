"""Computes the start: the weights, somewhat ahead of the ranks' average, from which they train in the next window.

Each rank computes it on its own device.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from ..core.averaging.layout import Layout, TensorSpec, trained_part
from ..core.averaging.outer import Lead
from ..core.protocol.messages import Struct
from . import spectrum, torch_internals
from .tensors import region_of, views_of

# So many values are worked on at once: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_BATCH = 2**18
_GPU_BATCH = 2**22
# A value stands still if it has moved by no more than this share of what flattening would add to it.
_STILL = 1e-5
_FINGERPRINTED = 256


class TrainedValues:
    """Holds one set of values for a model's trained tensors, in a flat buffer of bytes.

    `views` has a view for each of those tensors, and `regions` one for each of the model's trained regions.
    """

    def __init__(self, model: Layout, flat: Tensor) -> None:
        self.layout = trained_part(model)
        pairs = zip(model.trained_regions, self.layout.regions, strict=True)
        self.regions = {region: region_of(flat, own) for region, own in pairs}
        self.views = views_of(flat, self.layout)


class _Part(Struct):
    """A run of `count` values, from the value `first` on, in the trained tensor with this `index`."""

    index: int
    first: int
    count: int


class _Batch(Struct):
    """A group of parts of one dtype that are worked on at once.

    If they are matrices to be flattened, each part is a whole matrix with this many `rows`. Otherwise `rows` is 0.
    """

    parts: list[_Part]
    rows: int

    def of(self, views: Sequence[Tensor]) -> list[Tensor]:
        return [views[part.index].view(-1).narrow(0, part.first, part.count) for part in self.parts]

    def split(self, values: Tensor) -> list[Tensor]:
        return list(values.split([part.count for part in self.parts]))


def _batches(specs: Sequence[TensorSpec], matrices: Collection[str], most: int) -> Iterator[_Batch]:
    alike: dict[tuple[bool, int, int], list[_Part]] = defaultdict(list)
    for index, spec in enumerate(specs):
        count = math.prod(spec.shape)
        is_wide = spec.dtype == "float64"
        if spec.name in matrices and not is_wide:
            alike[is_wide, spec.shape[0], count].append(_Part(index, 0, count))
        else:
            alike[is_wide, 0, 0] += [_Part(index, first, min(most, count - first)) for first in range(0, count, most)]
    for (_, rows, _), parts in alike.items():
        batch = _Batch([], rows)
        size = 0
        for part in parts:
            if batch.parts and size + part.count > most:
                yield batch
                batch = _Batch([], rows)
                size = 0
            batch.parts.append(part)
            size += part.count
        if batch.parts:
            yield batch


class Start(TrainedValues):
    """Holds the weights from which a window starts, and works out the next window's after each average.

    The buffer may lie in the host's memory, while the work is done on `device`. Ranks whose `fingerprint` differs have
    not got the same bits for the start.
    """

    def __init__(self, model: Layout, flat: Tensor, device: torch.device) -> None:
        super().__init__(model, flat)
        self.fingerprint = 0
        self.flattening_seconds = 0.0
        self._device = device
        self._batches: dict[frozenset[str], list[_Batch]] = {}

    def advance(
        self, lead: Lead, matrices: frozenset[str], lasts: Sequence[Tensor], averages: Sequence[Tensor]
    ) -> None:
        """Turn the last window's start into the next one's. That window has led from the `lasts` to the `averages`.

        Only the named `matrices` are flattened. Each operation stands alone, as devices round fused ones differently.
        """
        if matrices not in self._batches:
            most = _GPU_BATCH if self._device.type == "cuda" else _CPU_BATCH
            self._batches = {matrices: list(_batches(self.layout.tensors, matrices, most))}
        prints = []
        began = time.perf_counter()
        for batch in self._batches[matrices]:
            start = self._fetch(batch, self.views)
            average = self._fetch(batch, averages)
            flattens = lead.flatten > 0 and batch.rows > 0
            step = torch.sub(average, start, out=start)
            needs_change = lead.momentum or flattens or lead.stretch > 1
            change = self._fetch(batch, lasts).neg_().add_(average) if needs_change else None
            extra = _flattening(batch, step, change, lead) if flattens and change is not None else None
            step *= lead.stretch
            if change is not None:
                step.masked_fill_(change == 0, 0)  # No rank has moved to the last start there, so this is no step.
                step += change.mul_(lead.momentum)
            if extra is not None:
                step += extra
            start = step.add_(average).masked_fill_(average == 0, 0)
            _keep_within(lead.bounds, batch, start, average)
            if flattens:
                prints.append(start.view(torch.int32).view(len(batch.parts), -1)[:, :_FINGERPRINTED].sum())
            torch_internals.copy_all(batch.of(self.views), batch.split(start))
        self.fingerprint = int(torch.stack(prints).sum()) if prints else 0
        self.flattening_seconds = time.perf_counter() - began if prints else 0.0

    def _fetch(self, batch: _Batch, views: Sequence[Tensor]) -> Tensor:
        parts = batch.of(views)
        values = parts[0].new_empty(sum(map(len, parts)), device=self._device)
        torch_internals.copy_all(batch.split(values), parts)
        return values


def _flattening(batch: _Batch, step: Tensor, change: Tensor, lead: Lead) -> Tensor:
    """What the flattened step adds to the plain one. It does not stir a value that the ranks have left alone."""
    matrices = step.view(len(batch.parts), batch.rows, -1)
    extra = (spectrum.flattened(matrices) - matrices).reshape(-1)
    extra *= lead.flatten * (1 + lead.stretch)
    return extra.masked_fill_(change.abs() <= extra.abs().mul_(_STILL), 0)


def _keep_within(bounds: Sequence[float], batch: _Batch, start: Tensor, average: Tensor) -> None:
    """No tensor leaves the range that the ranks' own copies of it have."""
    lows = [bounds[2 * part.index] for part in batch.parts]
    highs = [-bounds[2 * part.index + 1] for part in batch.parts]
    starts = batch.split(start)
    torch_internals.clamp_all(starts, lows, highs)
    for at, (low, high) in enumerate(zip(lows, highs, strict=True)):
        if not math.isfinite(low + high):  # A tensor that holds an infinity starts at its average.
            starts[at].copy_(batch.split(average)[at])
