"""Defines the base class of the two reducers, which average a rank's tensors with those of the other ranks.

It has what both share: a snapshot of the model, and the last committed average.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.averaging.layout import TRAINED, Layout, Region
from ..core.averaging.outer import Lead
from ..core.protocol.messages import Commit, Pool, Seed
from .cohort import CohortHandle
from .frozen import fingerprint
from .start import Start, TrainedValues
from .tensors import Tensors, in_pieces, on_grid, ranges_of, region_of


def bits_of(values: Tensor) -> Tensor:
    return values.view({1: torch.uint8, 4: torch.int32, 8: torch.int64}[values.element_size()])


class Reducer(ABC):
    """Does one rank's part in averaging a set of tensors over all ranks, and keeps the last average.

    `flat` is the buffer for the snapshot, and `average` the one for the average. Both are bytes in the model's layout,
    and each has a view per tensor.

    While the reducer `extrapolates`, a snapshot has `ranges`, and the ranks may have a `start` that is not the average.
    For that start, the steps of the named `matrices` are flattened. If there is an outer optimizer, its `outer_values`
    are loaded in place of the average's trained values.
    """

    tensors: Tensors
    flat: Tensor
    views: list[Tensor]
    average: Tensor
    average_views: list[Tensor]

    def __init__(self, cohort: CohortHandle, device: torch.device, lane: int = 0) -> None:
        self.cohort = cohort
        self.lane = lane
        self.device = device
        self.finite = True
        self.seeded = False
        self.extrapolates = False
        self.start: Start | None = None
        self.matrices: frozenset[str] = frozenset()
        self.outer_values: TrainedValues | None = None
        self._ranges: Tensor | None = None
        self._momentum: Tensor | None = None

    @property
    def layout(self) -> Layout:
        return self.tensors.layout

    def seed(self, tensors: Tensors, source: int, momentum: Tensor | None, *, keeps_start: bool = False) -> None:
        """Give every rank `source`'s model, and its state of the outer rule."""
        if not self.seeded or tensors.layout != self.layout:
            self._allocate(tensors.layout)
        self.tensors = tensors
        self.seeded = False
        self._momentum = momentum
        self.outer_values = None
        if not keeps_start:
            self.start = None
        tensors.hold_types()
        self._copy_out()
        self._offer_seed()
        digest = fingerprint(self.flat) if len(set(self.cohort.view.nodes)) > 1 else ""
        self.cohort.link.send(Seed(tensors.layout, source, keeps_start, digest))
        self.accept(self.wait())
        self.load()
        self.seeded = True
        self._momentum = None

    def pool(self, tensors: Tensors, mass: float) -> bool:
        """Set these tensors to their average, on a lane other than the model's. Says whether any rank had a mass."""
        is_new = not self.seeded or tensors.layout != self.layout
        if is_new:
            self._allocate(tensors.layout)
        self.tensors = tensors
        self.seeded = True
        self.snapshot()
        self.ready(block=True)
        if is_new:
            self._share()
        self.cohort.link.send(Pool(lane=self.lane, layout=self.layout, mass=mass * self.finite, is_new=is_new))
        commit = self.wait()
        if not commit.round:
            self.seeded = not is_new
            return False
        self.accept(commit)
        if self.finite and self.cohort.member not in commit.left_out:
            self.load()
        return True

    def leave_lane(self) -> None:
        """Close this reducer while the Trainer call goes on without it."""
        self.close()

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

    def trained_averages(self) -> list[Tensor]:
        return self._trained(self.average_views)

    @torch.no_grad()
    def move(self, parameters: Iterable[Tensor], share: float) -> None:
        """Add `share * (start - average)` to these parameters. A value that has been set to zero stays so."""
        tensors = self.tensors.current(self.views)
        origins = self._origin_views(ahead=True)
        for index in self.tensors.indices_of(parameters):
            for tensor, start, average in in_pieces(tensors[index], origins[index], self.average_views[index]):
                way = start.to(tensor.device, non_blocking=True) - average.to(tensor.device, non_blocking=True)
                tensor.add_(way.nan_to_num_(0.0).masked_fill_(tensor == 0, 0), alpha=share)

    def ranges(self) -> tuple[float, ...]:
        """For each trained tensor of the snapshot, its lowest value and then minus its highest."""
        ends = () if self._ranges is None else self._ranges.tolist()
        return tuple([-math.inf if math.isnan(end) else -end if at % 2 else end for at, end in enumerate(ends)])

    def _trained(self, views: list[Tensor]) -> list[Tensor]:
        return [view for view, spec in zip(views, self.layout.tensors, strict=True) if spec.kind == TRAINED]

    def _take_ranges(self) -> None:
        self._ranges = ranges_of(self._trained(self.tensors.current(self.views))) if self.extrapolates else None

    def _in_place_of_average(self, *, ahead: bool) -> TrainedValues | None:
        return self.outer_values or (self.start if ahead else None)

    def _origin(self, region: Region, *, ahead: bool) -> Tensor:
        values = self._in_place_of_average(ahead=ahead)
        return values.regions[region] if values and region.kind == TRAINED else region_of(self.average, region)

    def _origin_views(self, *, ahead: bool) -> list[Tensor]:
        if (values := self._in_place_of_average(ahead=ahead)) is None:
            return self.average_views
        trained = iter(values.views)
        pairs = zip(self.average_views, self.layout.tensors, strict=True)
        return [next(trained) if spec.kind == TRAINED else view for view, spec in pairs]

    def _lead(self, lead: Lead | None, lasts: list[Tensor]) -> None:
        """Work out the next start after a round, or drop the start if there is no `lead`.

        `lasts` are the views of the average from before that round.
        """
        if lead is None:
            self.start = None
            return
        self._last_start(lasts).advance(lead, self.matrices, self._trained(lasts), self.trained_averages())

    def _last_start(self, lasts: list[Tensor]) -> Start:
        """The start of the window that has just ended. If that window had no lead, it is made from the last average."""
        if self.start is None:
            self.start = Start(self.layout, self._room_for_start(), self.device)
            for view, last in zip(self.start.views, self._trained(lasts), strict=True):
                view.copy_(last)
        return self.start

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

    def merge(self, alpha: float | None, lead: Lead | None = None, *, puts_off: bool = False) -> None:
        raise NotImplementedError("only cpu_async runs ahead of its average")

    @property
    def owes_merge(self) -> bool:
        return False

    def finish_merge(self, parameters: Iterable[Tensor] | None = None) -> None:
        raise NotImplementedError("only cpu_async runs ahead of its average")

    def close(self) -> None:
        """Give the memory back now: this object is in cycles, and may wait long for the collector."""
        self.flat = self.average = torch.empty(0, dtype=torch.uint8)
        self.views = []
        self.average_views = []
        self.start = None
        self.seeded = False
        self.outer_values = None

    @abstractmethod
    def _allocate(self, layout: Layout) -> None: ...
    @abstractmethod
    def _room_for_start(self) -> Tensor: ...
    @abstractmethod
    def _offer_seed(self) -> None: ...

    def _share(self) -> None:  # noqa: B027
        """Tell the relay, if there is one, where this rank's memory is."""
