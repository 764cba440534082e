"""Averages models in the `nccl_*` modes: the ranks sum their weighted steps with `all_reduce`, on a copy of the model.

Each rank keeps the average itself.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement, groupby
from operator import methodcaller

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.averaging import mass
from ..core.averaging.layout import Layout, Region, sample_stride, sampled, trained_part
from ..core.averaging.outer import Side, keep_within, outer_step
from ..core.options import OuterRule
from ..core.protocol import states
from ..core.protocol.messages import Broken, Commit, Reduce, Staged
from .cohort import CohortHandle
from .peer_group import PeerGroup, Superseded
from .reducer import Reducer, bits_of
from .tensors import in_pieces, on_grid, region_of, views_of


def _products(*vectors: Tensor) -> list[float]:
    """The dot product of each vector with itself and with the later ones.

    A value that is always infinite is rare, so such values are left out only on a second try.
    """
    products: list[float] = torch.stack([a.dot(b) for a, b in combinations_with_replacement(vectors, 2)]).tolist()
    if math.isfinite(sum(products)) or all(each.isfinite().all() for each in vectors):
        return products
    return _products(*(each.nan_to_num(0.0, 0.0, 0.0) for each in vectors))


class GroupReducer(Reducer):
    """Averages this rank's tensors with the others' through an NCCL or gloo group, and keeps the result on its device.

    `flat` holds this rank's step, `average - model`, and after the collective the mean step.
    """

    def __init__(self, cohort: CohortHandle, device: torch.device, group: PeerGroup, lane: int = 0) -> None:
        """All lanes use one `group`, which the model's reducer closes."""
        super().__init__(cohort, device, lane)
        self._group = group
        self._spent = False
        self._staged: Reduce | None = None
        self._following: Reduce | None = None

    def snapshot(self) -> None:
        self._copy_out()
        self._take_ranges()
        self._spent = False
        self.finite = True
        regions = self.layout.regions
        for region in regions:
            values = region_of(self.flat, region)
            torch.sub(self._last(region), values, out=values)
        sums = [region_of(self.flat, region).sum() for region in regions if region.dtype != "uint8"]
        if not sums or torch.stack([total.isfinite() for total in sums]).all():
            return
        self._copy_out()  # A constant infinity fails that test too, so look again, value by value.
        for region in regions:
            values = region_of(self.flat, region)
            start = self._last(region)
            values.copy_(torch.where(bits_of(start) == bits_of(values), 0, start - values))
            self.finite &= bool(values.isfinite().all())

    def ready(self, *, block: bool) -> bool:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return True

    def wait(self) -> Commit:
        link = self.cohort.link
        message = self._following or link.wait(states.REDUCING)
        self._following = None
        while isinstance(message, Reduce):
            try:
                link.send(self._take_part(message))
            except Superseded as newer:
                message = newer.reduce
                continue
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, OSError) as error:
                link.send(Broken(message.round, str(error).partition("\n")[0]))
            message = link.wait(states.REDUCING)
        return message

    def accept(self, commit: Commit) -> None:
        reduce = self._staged
        self._following = commit.following
        if reduce is None or reduce.round != commit.round:
            return
        if reduce.seed:
            self.average.copy_(self.flat)
            return
        if commit.lead is not None:
            self._last_start(self.average_views)  # The step overwrites the average.
        for region in self.layout.regions:
            self._take_step(region, reduce.rule, commit.scale)
        if commit.lead is not None:
            # The mean step is of no more use, so the last average takes its place.
            for region in self.layout.trained_regions:
                region_of(self.flat, region).add_(region_of(self.average, region))
            keep_within(commit.lead, self.trained_averages(), Tensor.clamp_)
        self._lead(commit.lead, self.views)

    def load(self, *, ahead: bool = False) -> None:
        self.tensors.copy(self._origin_views(ahead=ahead), out=False)

    def close(self) -> None:
        if not self.lane:
            self._group.close()
        super().close()

    def _allocate(self, layout: Layout) -> None:
        self.start = None
        self.average = torch.zeros(layout.nbytes, dtype=torch.uint8, device=self.device)
        self.average_views = views_of(self.average, layout)
        self._new_flat(layout)

    def _take_step(self, region: Region, rule: OuterRule, scale: float) -> None:
        state = [region_of(self.average, region, region.momentum)] if region.momentum >= 0 else []
        for step, values, *velocity in in_pieces(region_of(self.flat, region), region_of(self.average, region), *state):
            side = Side(values, velocity[0] if velocity else None)
            outer_step(rule, region, step, scale, side, side, torch.sub)

    def _room_for_start(self) -> Tensor:
        return torch.zeros(trained_part(self.layout).nbytes, dtype=torch.uint8, device=self.device)

    def _new_flat(self, layout: Layout) -> None:
        self.flat = torch.zeros_like(self.average)
        self.views = views_of(self.flat, layout)

    def _offer_seed(self) -> None:
        self._spent = False

    def _last(self, region: Region) -> Tensor:
        return on_grid(region_of(self.average, region), region)

    def _sample(self, values_of: Callable[[Region], Tensor]) -> Tensor:
        stride = sample_stride(self.layout)
        parts = [sampled(values_of(region), stride) for region in self.layout.trained_regions]
        return torch.cat([self.flat.new_zeros(0, dtype=torch.float32), *parts])

    def _take_part(self, reduce: Reduce) -> Staged:
        if self._spent:  # An abandoned collective may still write to the old buffer.
            self._new_flat(self.layout)
            (self._copy_out if reduce.seed else self.snapshot)()
        self._spent = True
        self._staged = None
        if reduce.seed:
            options = dist.BroadcastOptions()
            options.rootRank = reduce.group.index(next(iter(reduce.weights)))
            self._group.run(reduce, "broadcast", methodcaller("broadcast", [self.flat], options))
            self._staged = reduce
            return Staged(round=reduce.round, ranks={}, mean=mass.MeanProducts(0.0, 0.0, 0.0))
        weight = reduce.weights.get(self.cohort.member)
        own = self._sample(partial(region_of, self.flat))
        for region in self.layout.regions:
            if weight is None:
                region_of(self.flat, region).zero_()
            else:
                region_of(self.flat, region).mul_(weight.of(region.kind))
        for dtype, alike in groupby(self.layout.regions, lambda region: region.dtype):
            regions = list(alike)
            span = self.flat[regions[0].offset : regions[-1].end].view(getattr(torch, dtype))
            self._group.run(reduce, f"all_reduce of {dtype}", methodcaller("allreduce", [span]))
        mean = self._sample(partial(region_of, self.flat))
        start = self._sample(partial(self._origin, ahead=True))
        if self._in_place_of_average(ahead=True):  # Steps are measured from where the ranks began.
            lead = start - self._sample(partial(region_of, self.average))
            own = own + lead
            mean = mean + lead
        dd, dm, db, mm, mb, bb = (each * sample_stride(self.layout) for each in _products(own, mean, start))
        self._staged = reduce
        ranks = {self.cohort.member: mass.Products(dd, dm, db)} if weight else {}
        return Staged(round=reduce.round, ranks=ranks, mean=mass.MeanProducts(mm, mb, bb))
