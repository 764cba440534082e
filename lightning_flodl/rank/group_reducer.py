"""The nccl modes: the ranks sum their weighted steps themselves, on a copy, and each keeps the average."""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement, groupby
from operator import methodcaller

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.averaging import mass
from ..core.averaging.layout import TRAINED, Layout, Region, sample_stride, sampled, trained_part
from ..core.averaging.outer import Lead, Side, keep_within, lead_step, outer_step
from ..core.protocol import states
from ..core.protocol.messages import Broken, Commit, Reduce, Staged
from .cohort import Cohort
from .peer_group import PeerGroup, Superseded
from .reducer import Reducer, Start, bits_of
from .tensors import on_grid, region_of, views_of


def _products(*vectors: Tensor) -> list[float]:
    """Of each vector with itself and the later ones. A constant infinity is rare, so it is left out on a second try."""
    products: list[float] = torch.stack([a.dot(b) for a, b in combinations_with_replacement(vectors, 2)]).tolist()
    if math.isfinite(sum(products)) or all(each.isfinite().all() for each in vectors):
        return products
    return _products(*(each.nan_to_num(0.0, 0.0, 0.0) for each in vectors))


class GroupReducer(Reducer):
    """`flat` holds this rank's step, `average - model`, and after the collective the mean step."""

    def __init__(self, cohort: Cohort, device: torch.device, group: PeerGroup) -> None:
        super().__init__(cohort, device)
        self._group = group
        self._spent = False
        self._staged: Reduce | None = None
        self._following: Reduce | None = None

    def snapshot(self) -> None:
        self._copy_out()
        self._take_ranges()
        self._spent, self.finite = False, True
        regions = self.layout.regions
        for region in regions:
            values = region_of(self.flat, region)
            torch.sub(self._last(region), values, out=values)
        sums = [region_of(self.flat, region).sum() for region in regions if region.dtype != "uint8"]
        if not sums or torch.stack([total.isfinite() for total in sums]).all():
            return
        self._copy_out()  # A constant infinity fails that test too, so look again, value by value.
        for region in regions:
            values, start = region_of(self.flat, region), self._last(region)
            values.copy_(torch.where(bits_of(start) == bits_of(values), 0, start - values))
            self.finite &= bool(values.isfinite().all())

    def ready(self, *, block: bool) -> bool:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return True

    def wait(self) -> Commit:
        link = self.cohort.link
        message, self._following = self._following or link.wait(states.REDUCING), None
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
        reduce, self._following = self._staged, commit.following
        if reduce is None or reduce.round != commit.round:
            return
        if reduce.seed:
            self.average.copy_(self.flat)
        elif commit.lead is not None and self.start is None:
            size = trained_part(self.layout).nbytes
            self.start = Start(self.layout, torch.zeros(size, dtype=torch.uint8, device=self.device))
            for region, start in self.start.regions.items():
                start.copy_(region_of(self.average, region))
        for region in () if reduce.seed else self.layout.regions:
            velocity = region_of(self.average, region, region.momentum) if region.momentum >= 0 else None
            side = Side(region_of(self.average, region), velocity)
            outer_step(reduce.rule, region.kind, region_of(self.flat, region), commit.scale, side, side, torch.sub)
        if commit.lead is not None and self.start is not None:
            self._lead(commit.lead, self.start)
        elif not reduce.keeps_start:
            self.start = None

    def load(self, *, ahead: bool = False) -> None:
        self.tensors.copy(self._origin_views(ahead=ahead), out=False)

    def close(self) -> None:
        self._group.close()
        super().close()

    def _allocate(self, layout: Layout) -> None:
        self.start = None
        self.average = torch.zeros(layout.nbytes, dtype=torch.uint8, device=self.device)
        self.average_views = views_of(self.average, layout)
        self._new_flat(layout)

    def _lead(self, lead: Lead, start: Start) -> None:
        for region, values in start.regions.items():
            lead_step(lead, region_of(self.average, region), region_of(self.flat, region), values)
        averages, starts = (
            [view.view(-1) for view in each] for each in (self._trained(self.average_views), start.views)
        )
        keep_within(lead, averages, starts, Tensor.clamp_)

    def _new_flat(self, layout: Layout) -> None:
        self.flat = torch.zeros_like(self.average)
        self.views = views_of(self.flat, layout)

    def _offer_seed(self) -> None:
        self._spent = False

    def _last(self, region: Region) -> Tensor:
        return on_grid(region_of(self.average, region), region)

    def _sample(self, values_of: Callable[[Region], Tensor]) -> Tensor:
        stride = sample_stride(self.layout)
        parts = [sampled(values_of(region), stride) for region in self.layout.regions if region.kind == TRAINED]
        return torch.cat([self.flat.new_zeros(0, dtype=torch.float32), *parts])

    def _take_part(self, reduce: Reduce) -> Staged:
        if self._spent:  # An abandoned collective may still write to the old buffer.
            self._new_flat(self.layout)
            (self._copy_out if reduce.seed else self.snapshot)()
        self._spent, self._staged = True, None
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
        mean, start = self._sample(partial(region_of, self.flat)), self._sample(partial(self._origin, ahead=True))
        if self.start is not None:  # Steps are measured from where the ranks began.
            lead = start - self._sample(partial(region_of, self.average))
            own, mean = own + lead, mean + lead
        dd, dm, db, mm, mb, bb = (each * sample_stride(self.layout) for each in _products(own, mean, start))
        self._staged = reduce
        ranks = {self.cohort.member: mass.Products(dd, dm, db)} if weight else {}
        return Staged(round=reduce.round, ranks=ranks, mean=mass.MeanProducts(mm, mb, bb))
