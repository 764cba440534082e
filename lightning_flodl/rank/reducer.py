"""What both ways of averaging share: a snapshot of the model, and the last committed average."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..core.averaging.layout import BUFFER, Layout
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
        self._unbounded: list[int] = []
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
        self._copy_out()
        self._offer_seed()
        self.cohort.link.send(Seed(tensors.layout, source))
        self.accept(self.wait())
        self.load()
        self.seeded, self._momentum = True, None
        buffers = [index for index, spec in enumerate(self.layout.tensors) if spec.kind == BUFFER]
        regions = [region_of(self.average, region) for region in self.layout.regions if region.kind == BUFFER]
        bounded = all(values.isfinite().all() for values in regions)
        self._unbounded = [] if bounded else [i for i in buffers if not self.average_views[i].isfinite().all()]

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
        tensors.set_aside(self._left_infinity, self._unbounded)
        tensors.copy(self.views, out=True)
        for index in tensors.misfits:
            dtype = getattr(torch, self.layout.tensors[index].dtype)
            self.views[index].copy_(self.average_views[index].to(dtype))

    def _left_infinity(self, index: int, tensor: Tensor) -> bool:
        """A running minimum starts at infinity, and no step leads from there: such a buffer needs a new seed."""
        start = self.average_views[index].to(tensor.device)
        return tensor.shape == start.shape and bool((tensor.isfinite() & ~start.isfinite()).any())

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
