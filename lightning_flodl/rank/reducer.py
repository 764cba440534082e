"""What both ways of averaging share: a snapshot of the model, and the last committed average."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..core.averaging.layout import TRAINED, Layout, Region, trained_part
from ..core.averaging.outer import Lead
from ..core.protocol.messages import Commit, Seed
from .cohort import Cohort
from .frozen import fingerprint
from .tensors import Tensors, on_grid, ranges_of, region_of, views_of


def bits_of(values: Tensor) -> Tensor:
    return values.view({1: torch.uint8, 4: torch.int32, 8: torch.int64}[values.element_size()])


class Start:
    """The trained values at which a window starts, ahead of the average."""

    def __init__(self, model: Layout, flat: Tensor) -> None:
        own, trained = trained_part(model), (region for region in model.regions if region.kind == TRAINED)
        self.regions = {each: region_of(flat, region) for each, region in zip(trained, own.regions, strict=True)}
        self.views = views_of(flat, own)


class Reducer(ABC):
    """`flat` and `average` are bytes in the model's layout, each with a view per tensor.

    While it `extrapolates`, a snapshot has `ranges`, and the ranks may have a `start` that is not the average.
    """

    tensors: Tensors
    flat: Tensor
    views: list[Tensor]
    average: Tensor
    average_views: list[Tensor]

    def __init__(self, cohort: Cohort, device: torch.device) -> None:
        self.cohort = cohort
        self.device = device
        self.finite = True
        self.seeded = self.extrapolates = False
        self.start: Start | None = None
        self._ranges: Tensor | None = None
        self._momentum: Tensor | None = None

    @property
    def layout(self) -> Layout:
        return self.tensors.layout

    def seed(self, tensors: Tensors, source: int, momentum: Tensor | None, *, keeps_start: bool = False) -> None:
        """Give every rank `source`'s model, and its state of the outer rule."""
        if not self.seeded or tensors.layout != self.layout:
            self._allocate(tensors.layout)
        self.tensors, self.seeded = tensors, False
        self._momentum = momentum
        tensors.hold_types()
        self._copy_out()
        self._offer_seed()
        digest = fingerprint(self.flat) if len(set(self.cohort.view.nodes)) > 1 else ""
        self.cohort.link.send(Seed(tensors.layout, source, keeps_start, digest))
        self.accept(self.wait())
        self.load()
        self.seeded, self._momentum = True, None

    def momentum(self) -> Tensor | None:
        has_state = self.seeded and any(region.momentum >= 0 for region in self.layout.regions)
        return self.average[self.layout.model_bytes : self.layout.nbytes].to("cpu", copy=True) if has_state else None

    def changed_kinds(self) -> set[str]:
        """The kinds of tensors that a hook has changed since the last average."""
        self._copy_out()
        changed = set()
        for region in self.layout.regions:
            average = on_grid(region_of(self.average, region).to(self.flat.device), region)
            if not bits_of(average).equal(bits_of(region_of(self.flat, region))):
                changed.add(region.kind)
        return changed

    def load_trained(self) -> None:
        """Set the trained parameters to the start, and leave the rest as it is."""
        self.tensors.copy(self._origin_views(ahead=True), TRAINED, out=False)

    def ranges(self) -> tuple[float, ...]:
        """Of the snapshot's trained tensors: each one's lowest value, and minus its highest."""
        ends = () if self._ranges is None else self._ranges.tolist()
        return tuple([-math.inf if math.isnan(end) else -end if at % 2 else end for at, end in enumerate(ends)])

    def _trained(self, views: list[Tensor]) -> list[Tensor]:
        return [view for view, spec in zip(views, self.layout.tensors, strict=True) if spec.kind == TRAINED]

    def _take_ranges(self) -> None:
        self._ranges = ranges_of(self._trained(self.tensors.current(self.views))) if self.extrapolates else None

    def _origin(self, region: Region, *, ahead: bool) -> Tensor:
        start = self.start.regions.get(region) if ahead and self.start else None
        return region_of(self.average, region) if start is None else start

    def _origin_views(self, *, ahead: bool) -> list[Tensor]:
        if not (ahead and self.start):
            return self.average_views
        starts, pairs = iter(self.start.views), zip(self.average_views, self.layout.tensors, strict=True)
        return [next(starts) if spec.kind == TRAINED else view for view, spec in pairs]

    def _copy_out(self) -> None:
        tensors = self.tensors
        if not self.seeded:
            tensors.copy(self.views, out=True)
            state = self.flat[self.layout.model_bytes : self.layout.nbytes]
            if self._momentum is not None and len(self._momentum) == len(state):
                state.copy_(self._momentum)
            else:
                state.zero_()
            return
        tensors.copy(self.views, out=True)
        for index in tensors.misfits:
            dtype = getattr(torch, self.layout.tensors[index].dtype)
            self.views[index].copy_(self.average_views[index].to(dtype))

    @abstractmethod
    def snapshot(self) -> None:
        """Start to take the model's snapshot."""

    def ready(self, *, block: bool) -> bool:
        """Whether the snapshot is complete, and the window's work on the device with it."""
        return True

    @abstractmethod
    def wait(self) -> Commit:
        """Do this rank's part in the round, until it is committed."""

    @abstractmethod
    def accept(self, commit: Commit) -> None:
        """Make the round's result this rank's `average`."""

    @abstractmethod
    def load(self, *, ahead: bool = False) -> None:
        """Set the model to the average, or to the start `ahead` of it."""

    def merge(self, alpha: float | None, lead: Lead | None = None) -> None:
        raise NotImplementedError("only cpu_async runs ahead of its average")

    def close(self) -> None:
        """Give the memory back now: this object is in cycles, and may wait long for the collector."""
        self.flat = self.average = torch.empty(0, dtype=torch.uint8)
        self.views, self.average_views, self.start, self.seeded = [], [], None, False

    @abstractmethod
    def _allocate(self, layout: Layout) -> None: ...
    @abstractmethod
    def _offer_seed(self) -> None: ...
