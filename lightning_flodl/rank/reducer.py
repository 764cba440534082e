"""What both ways of averaging share: a snapshot of the model, and the last committed average."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..core.averaging.layout import Layout
from ..core.protocol.messages import Commit, Seed
from .cohort import Cohort
from .tensors import Tensors, on_grid, region_of


def same_bits(left: Tensor, right: Tensor) -> Tensor:
    bits = {1: torch.uint8, 4: torch.int32, 8: torch.int64}[left.element_size()]
    return left.view(bits) == right.view(bits)


class Reducer(ABC):
    """`flat` and `average` are bytes in the model's layout, each with a view per tensor."""

    tensors: Tensors
    flat: Tensor
    views: list[Tensor]
    average: Tensor
    average_views: list[Tensor]

    def __init__(self, cohort: Cohort, device: torch.device) -> None:
        self.cohort = cohort
        self.device = device
        self.finite = True
        self.seeded = False
        self._momentum: Tensor | None = None

    @property
    def layout(self) -> Layout:
        return self.tensors.layout

    def seed(self, tensors: Tensors, source: int, momentum: Tensor | None) -> None:
        """Give every rank `source`'s model, and its state of the outer rule."""
        if not self.seeded or tensors.layout != self.layout:
            self._allocate(tensors.layout)
        self.tensors, self.seeded = tensors, False
        self._momentum = momentum
        tensors.hold_types()
        self._copy_out()
        self._offer_seed()
        self.cohort.link.send(Seed(tensors.layout, source))
        self.accept(self.wait())
        self.load()
        self.seeded, self._momentum = True, None

    def momentum(self) -> Tensor | None:
        has_state = self.seeded and any(region.momentum >= 0 for region in self.layout.regions)
        return self.average[self.layout.model_bytes : self.layout.nbytes].to("cpu", copy=True) if has_state else None

    def differs(self) -> bool:
        """Whether a hook has changed the model since the last average."""
        self._copy_out()
        for region in self.layout.regions:
            start = on_grid(region_of(self.average, region).to(self.flat.device), region)
            if not same_bits(start, region_of(self.flat, region)).all():
                return True
        return False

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
    def load(self) -> None:
        """Set the model to the average."""

    def merge(self, alpha: float | None) -> None:
        raise NotImplementedError("only cpu_async runs ahead of its average")

    @abstractmethod
    def close(self) -> None: ...
    @abstractmethod
    def _allocate(self, layout: Layout) -> None: ...
    @abstractmethod
    def _offer_seed(self) -> None: ...
