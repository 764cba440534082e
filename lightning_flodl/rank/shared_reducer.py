"""Averages models in the `cpu_*` modes: a rank's snapshot goes to shared memory, where the host's relay folds it."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from ..core.averaging.layout import CARRIED, EXACT, TRAINED, Layout, trained_part
from ..core.averaging.outer import Lead
from ..core.protocol import states
from ..core.protocol.messages import Commit, Handle, Share, Struct
from ..wire.shared import Memory
from . import torch_internals
from .cohort import CohortHandle
from .reducer import Reducer
from .tensors import in_pieces, on_grid, ranges_of, region_of, views_of

_WORTH_HOUSING = 2**16
# How far a rank moves towards an average that it has put off, if it takes no step before its next snapshot.
_BLEND = 0.5


class _Mapped(Struct):
    """A block of shared memory, with a tensor of its bytes and a view for each tensor of a layout."""

    memory: Memory
    bytes: Tensor
    views: list[Tensor]
    pinned: bool


class SharedReducer(Reducer):
    """Writes this rank's snapshot to shared memory (its slot), and reads the average that the relay has put there.

    A rank that steps on while its snapshot travels keeps a copy of the snapshot on its device. Any other needs none.
    """

    def __init__(self, cohort: CohortHandle, device: torch.device, lane: int = 0, *, in_place: bool) -> None:
        """With `in_place` the rank never steps while its snapshot is read.

        On the CPU the snapshot and the model can then share their memory.
        """
        super().__init__(cohort, device, lane)
        self._in_place = in_place and device.type == "cpu"
        self._housed: list[tuple[Tensor, int]] = []
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and not in_place else None
        self._slot: _Mapped | None = None
        self._sides: dict[int, _Mapped] = {}
        self._start_room: _Mapped | None = None
        self._unmerged: set[int] = set()
        self._pinning = device.type == "cuda"
        self._has_infinity = False

    def snapshot(self) -> None:
        if self._unmerged:
            self.finish_merge()
        self._copy_out()
        self._take_ranges()
        self._to_slot()

    def ready(self, *, block: bool) -> bool:
        if self._stream is None and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        elif self._stream is not None and block:
            self._stream.synchronize()
        return self._stream is None or self._stream.query()

    def wait(self) -> Commit:
        return self.cohort.link.wait(states.AVERAGING)

    def accept(self, commit: Commit) -> None:
        handle = commit.average
        assert handle is not None
        if memory := self._receive(handle, known=handle.inode in self._sides):
            if len(self._sides) == 2:
                self._release(self._sides.pop(next(iter(self._sides))))
            self._sides[handle.inode] = self._map(memory, self.layout)
        side = self._sides[handle.inode]
        lasts = self.average_views
        self.average = side.bytes
        self.average_views = side.views
        if self.seeded and commit.round:
            had_start = self.start is not None
            self._lead(commit.lead, lasts)
            if had_start != (self.start is not None):
                self._share()

    def load(self, *, ahead: bool = False) -> None:
        self._unmerged = set()
        if self._stream is None:
            self.tensors.copy(self._origin_views(ahead=ahead), out=False)
        else:
            self._from_host(self.flat, ahead=ahead)
            self.tensors.copy(self.views, out=False)

    @torch.no_grad()
    def merge(self, alpha: float | None, lead: Lead | None = None, *, puts_off: bool = False) -> None:
        """Move the parameters by `average - snapshot`, which keeps the steps taken since, or blend by `alpha`.

        If it `puts_off` the trained ones, they wait for `finish_merge`. Statistics stay as they are: the next round
        averages them again. Other buffers are replaced, except on the rank that gave them, which has gone on since.
        """
        assert self._slot is not None
        slot = self._slot.bytes
        origin = partial(self._origin, ahead=False)
        if self._stream is not None:
            origin = partial(region_of, self._from_host(torch.empty_like(self.flat), ahead=False))
        for region in self.layout.regions:
            if region.kind == EXACT and not region_of(slot, region).equal(region_of(self.average, region)):
                region_of(self.flat, region).copy_(origin(region))
                self.tensors.copy(self.views, EXACT, out=False)
        if alpha is not None:
            self._copy_out()
        for region in self.layout.regions:
            if region.kind in (TRAINED, CARRIED):
                excess = region_of(self.flat, region).sub_(on_grid(origin(region), region))
                if alpha is not None:
                    excess.mul_(alpha)
                if region.kind == CARRIED or self._has_infinity:
                    excess.nan_to_num_(0.0)
        if puts_off:
            self._unmerged = {index for index, spec in enumerate(self.layout.tensors) if spec.kind == TRAINED}
        kinds = (CARRIED,) if puts_off else (TRAINED, CARRIED)
        with self._within(lead) if lead and not puts_off else nullcontext():
            for tensors, excesses in self.tensors.each_group(self.views, *kinds):
                torch_internals.subtract_all(tensors, excesses)

    @property
    def owes_merge(self) -> bool:
        return bool(self._unmerged)

    @torch.no_grad()
    def finish_merge(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Carry out the merge that was put off, for these `parameters`, whose optimizer step is about to follow.

        A value that has been set to zero since the snapshot stays so. With no `parameters`, no step will follow. Then
        all that are left are blended with the average, which keeps them within convex bounds.
        """
        indices = self._unmerged.intersection(
            self._unmerged if parameters is None else self.tensors.indices_of(parameters)
        )
        self._unmerged -= indices
        tensors = self.tensors.current(self.views)
        for index in indices:
            for tensor, excess, average in in_pieces(tensors[index], self.views[index], self.average_views[index]):
                own_average = average.to(excess.device).to(tensor.dtype)
                is_pruned = (tensor == 0) & (excess + own_average != 0)
                excess.masked_fill_(is_pruned, 0)
                if parameters is None:
                    excess.copy_(torch.where(excess == 0, 0, (tensor - own_average) * _BLEND))
                tensor.sub_(excess)

    @contextmanager
    def _within(self, lead: Lead) -> Iterator[None]:
        """No trained tensor leaves the range that it has now, or that a snapshot had."""
        trained = [index for index, spec in enumerate(self.layout.tensors) if spec.kind == TRAINED]
        ends = dict(zip(trained, zip(lead.bounds[::2], lead.bounds[1::2], strict=True), strict=True))
        groups = self.tensors.each_group([ends.get(index) for index in range(len(self.views))], TRAINED)
        pairs = [pair for group in groups for pair in zip(*group, strict=True)]
        own = ranges_of([tensor for tensor, _ in pairs]).tolist()
        yield
        for (tensor, shared), low, high in zip(pairs, own[::2], own[1::2], strict=True):
            if shared and math.isfinite(sum(shared) + low + high):
                tensor.clamp_(min(low, shared[0]), max(high, -shared[1]))

    def leave_lane(self) -> None:
        self.cohort.link.send(Share(self.layout, None, None, self.lane))
        self.close()

    def close(self) -> None:
        for parameter, address in self._housed:
            if parameter.data_ptr() == address:  # A later fork must not share it with its parent.
                parameter.data = parameter.data.clone()
        self._housed = []
        for mapped in (self._slot, *self._sides.values(), self._start_room):
            if mapped is not None:
                self._release(mapped)
        self._slot = None
        self._sides = {}
        self._start_room = None
        self._unmerged = set()
        super().close()

    def _allocate(self, layout: Layout) -> None:
        self.close()
        self._slot = self._map(Memory.create(layout.nbytes), layout)
        self.flat = self._slot.bytes
        self.views = self._slot.views
        if self._stream is not None:
            self.flat = torch.zeros(layout.nbytes, dtype=torch.uint8, device=self.device)
            self.views = views_of(self.flat, layout)

    def _offer_seed(self) -> None:
        assert self._slot is not None
        self._to_slot()
        self.ready(block=True)
        if self._in_place and self.cohort.size > 1:
            self._house_parameters()
        trained = [region_of(self.flat, region) for region in self.layout.trained_regions]
        self._has_infinity = not all(values.sum().isfinite() for values in trained)
        self._share()

    def _share(self) -> None:
        assert self._slot is not None
        link = self.cohort.link
        slot = link.descriptor_socket.send(self._slot.memory.fd)
        start = link.descriptor_socket.send(self._start_room.memory.fd) if self.start and self._start_room else None
        link.send(Share(self.layout, slot, start, self.lane))

    def _room_for_start(self) -> Tensor:
        if self._start_room is None:
            layout = trained_part(self.layout)
            self._start_room = self._map(Memory.create(layout.nbytes), layout)
        return self._start_room.bytes

    def _house_parameters(self) -> None:
        """Move large parameters into the slot, so that copying them there costs nothing.

        Each gets a storage of its own, as a checkpoint expects. One that has aliases stays, or they would go stale.
        """
        for tensors, views in self.tensors.each_group(self.views, TRAINED, CARRIED):
            for tensor, view in zip(tensors, views, strict=True):
                fits = isinstance(tensor, Parameter) and tensor.dtype == view.dtype and tensor.is_contiguous()
                fits = fits and tensor.data_ptr() != view.data_ptr()
                if fits and tensor.nbytes >= _WORTH_HOUSING and not torch_internals.has_aliases(tensor):
                    tensor.data = torch.from_numpy(view.numpy())
                    self._housed.append((tensor, view.data_ptr()))

    def _to_slot(self) -> None:
        if self._stream is not None and self._slot is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self._stream):
                self._slot.bytes.copy_(self.flat, non_blocking=True)

    def _from_host(self, target: Tensor, *, ahead: bool) -> Tensor:
        assert self._stream is not None
        main = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            for region in self.layout.regions:
                region_of(target, region).copy_(self._origin(region, ahead=ahead), non_blocking=True)
        main.wait_stream(self._stream)
        return target

    def _receive(self, handle: Handle, *, known: bool) -> Memory | None:
        """The agent passes the descriptor with every commit, and so need not know what this rank has mapped."""
        try:
            fd = self.cohort.link.descriptor_socket.receive(handle)
            return os.close(fd) if known else Memory(fd, handle.nbytes)  # type: ignore[func-returns-value]
        except OSError as error:
            raise self.cohort.link.orphaned(f"its memory is gone ({error})") from None

    def _map(self, memory: Memory, layout: Layout) -> _Mapped:
        tensor = torch.from_numpy(memory.bytes)
        if self._pinning and (error := torch_internals.pin(tensor)):
            self._pinning = False
            warnings.warn(
                f"Shared memory could not be pinned (CUDA error {error}), so averaging is slower. "
                "Raising `ulimit -l` may help.",
                stacklevel=2,
            )
        return _Mapped(memory, tensor, views_of(tensor, layout), self._pinning)

    def _release(self, mapped: _Mapped) -> None:
        if mapped.pinned:
            torch_internals.unpin(mapped.bytes, self.device)
