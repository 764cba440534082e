"""Keeps account of samples under `deal="samples"`, which cuts each of DDP's global batches into a slice per rank.

The epoch's samples are numbered in the order of its global batches. The slices of a rank that is lost are a debt, which
later batches pay off by being somewhat larger. So the other ranks neither repeat a step nor take an extra one, unless
the epoch ends first.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from . import spans
from .cadence import finish_together
from .ledger import LedgerState
from .spans import Spans
from .speed import Speed, Timing

# BatchNorm cannot train on fewer samples.
LEAST_SLICE = 2
# A global batch grows by this share of its size to pay off a debt, or up to the second near the epoch's end.
USUAL_GROWTH = 0.25
MOST_GROWTH = 0.5
# New sizes must make a step this much faster, since a device may tune or compile its kernels anew for each.
LEAST_GAIN = 1.02


@dataclass(frozen=True, slots=True)
class Slice:
    """Names a rank's samples in one global batch. Their loss is multiplied by `scale` for the backward pass.

    Where a batch is too small for all ranks, the scale is 0, and the samples are borrowed from another rank's slice.
    """

    samples: Spans
    scale: float


# A rank's part of one optimizer step: a slice of each batch that the step accumulates.
SlicedStep = tuple[Slice, ...]


def own_samples(steps: Iterable[SlicedStep]) -> Spans:
    return spans.merged(span for step in steps for part in step if part.scale for span in part.samples)


@dataclass(frozen=True, slots=True)
class GlobalBatches:
    """Describes an epoch's global batches, each of which holds the samples of all of DDP's ranks for one batch.

    `runs` has pairs of a count and a size, in order. A tick is `accumulate` global batches, and stands for `nominal` of
    the `positions` in the epoch's list.
    """

    runs: tuple[tuple[int, int], ...]
    accumulate: int
    nominal: int
    positions: int

    @property
    def count(self) -> int:
        return sum(count for count, _ in self.runs)

    @property
    def ticks(self) -> int:
        return math.ceil(self.count / self.accumulate)

    @property
    def full_size(self) -> int:
        return max(size for _, size in self.runs)

    def first_sample(self, batch: int) -> int:
        first = 0
        for count, size in self.runs:
            first += min(count, batch) * size
            batch -= min(count, batch)
        return first

    def ticks_begun(self, state: LedgerState) -> int:
        return math.ceil(state.cursor / self.nominal)

    def after(self, state: LedgerState, tick: int, committed: Spans) -> LedgerState:
        """The state once a rank's steps up to `tick` are in the model, with these samples.

        While the end of the epoch is in debt, its last position does not count as done.
        """
        begun = self.ticks_begun(state)
        reached = max(begun, tick)
        added = (self.first_sample(begun * self.accumulate), self.first_sample(reached * self.accumulate))
        owed = spans.without([*state.owed, added], committed)
        cursor = min(self.positions, reached * self.nominal)
        return replace(state, done=min(cursor, self.positions - bool(owed)), cursor=cursor, owed=owed)


class SliceSizes:
    """Finds the slices with which all ranks take equally long for a step.

    On a GPU a step's time is not proportional to its samples. Measuring again after each change gets there anyway.
    """

    def __init__(self, ratios: Sequence[float] | None) -> None:
        self._ratios = dict(enumerate(ratios or ()))
        self._speeds: dict[int, Speed] = {}
        self._adopted: dict[int, float] = {}

    def observe(self, samples: Mapping[int, int], timings: Mapping[int, Timing]) -> None:
        for member, count in samples.items():
            if count:
                timing = timings[member]
                self._speeds.setdefault(member, Speed()).observe((timing.busy - timing.collectives) / count)

    def costs(self, members: Sequence[int], batch_size: int) -> dict[int, float]:
        """Return each member's cost per sample, in any unit, by which batches are to be cut."""
        latest = self._latest_costs(members)
        if self._adopted.keys() != latest.keys():
            self._adopted = latest

        def seconds(costs: Mapping[int, float]) -> float:
            sizes = finish_together(batch_size, costs, dict.fromkeys(members, min(1, batch_size // len(members))))
            return max(size * latest[member] for member, size in sizes.items())

        if self._adopted != latest and seconds(self._adopted) > LEAST_GAIN * seconds(latest):
            self._adopted = latest
        return self._adopted

    def _latest_costs(self, members: Sequence[int]) -> dict[int, float]:
        if self._ratios:
            usual = sum(self._ratios.values()) / len(self._ratios)
            return {member: 1 / self._ratios.get(member, usual) for member in members}
        # A rank's first window holds its warm-up.
        known = {member: speed.cost for member, speed in self._speeds.items() if speed.seen > 1 and member in members}
        slowest = max(known.values(), default=1.0)
        return {member: known.get(member, slowest) for member in members}


class SliceLedger:
    """Cuts global batches into slices, leases those to one set of `members`, and tracks the debt of lost samples.

    With `mixed`, all members have the same mass, and a slice's scale alone gives its share of the batch.
    """

    def __init__(
        self, batches: GlobalBatches, state: LedgerState, members: Sequence[int], sizes: SliceSizes, *, mixed: bool
    ) -> None:
        self.batches = batches
        self.sizes = sizes
        self.total = batches.positions
        self.members = tuple(members)
        self.mixed = mixed
        self._state = state
        self._debt = state.owed
        self._next_tick = batches.ticks_begun(state)
        self._leases: dict[int, list[tuple[int, SlicedStep]]] = {member: [] for member in members}

    @property
    def done(self) -> int:
        return self._state.done

    @property
    def last_tick(self) -> int:
        """The tick at which the epoch's samples end. A debt may put it beyond the clock's last."""
        debt = spans.size(self._debt)
        if self._next_tick < self.batches.ticks or not debt:
            return max(self._next_tick, self.batches.ticks)
        return self._next_tick + math.ceil(debt / (self.batches.full_size * self.batches.accumulate))

    def state(self) -> LedgerState:
        return self._state

    def lease(self, member: int) -> tuple[int, ...]:
        """The ticks of the member's next steps."""
        return tuple(tick for tick, _ in self._leases.get(member, ()))

    def slices(self, member: int) -> tuple[SlicedStep, ...]:
        return tuple(step for _, step in self._leases.get(member, ()))

    def samples(self, member: int, steps: int) -> Spans:
        """The samples in the member's next `steps` steps."""
        return own_samples(step for _, step in self._leases.get(member, [])[:steps])

    def cut_until(self, tick: int) -> None:
        """Lease slices for the ticks before `tick`. Those cut earlier stay as they are: a rank may be loading them."""
        costs = self.sizes.costs(list(self._leases), self.batches.full_size)
        while self._next_tick < min(tick, self.last_tick):
            parts = [self._cut(batch, costs) for batch in self._take_batches(self._next_tick)]
            for member, step in self._with_scales(parts).items():
                self._leases[member].append((self._next_tick, step))
            self._next_tick += 1

    def commit(self, member: int, steps: int, *, accepted: bool) -> None:
        """The samples of steps that are not accepted become a debt."""
        if not steps:
            return
        samples = self.samples(member, steps)
        lease = self._leases[member]
        last_tick, _ = lease[steps - 1]
        del lease[:steps]
        self._state = self.batches.after(self._state, last_tick + 1, samples if accepted else ())
        if not accepted:
            self._debt = spans.merged([*self._debt, *samples])

    def release(self, member: int) -> None:
        lease = self._leases.pop(member, [])
        self._debt = spans.merged([*self._debt, *own_samples(step for _, step in lease)])

    def _take_batches(self, tick: int) -> list[Spans]:
        batches = self.batches
        accumulate = self.batches.accumulate
        taken: list[Spans] = []
        if tick >= batches.ticks:
            while self._debt and len(taken) < accumulate:
                taken.append(self._take_from_debt(batches.full_size))
            return taken
        for batch in range(tick * accumulate, min((tick + 1) * accumulate, batches.count)):
            own = (batches.first_sample(batch), batches.first_sample(batch + 1))
            needed = spans.size(self._debt) / (batches.count - batch)
            growth = min(max(needed, USUAL_GROWTH * batches.full_size), MOST_GROWTH * batches.full_size)
            taken.append((own, *self._take_from_debt(math.ceil(growth))))
        return taken

    def _take_from_debt(self, count: int) -> Spans:
        """Take up to `count` samples from the debt, or one more if that one would be left alone."""
        taken, self._debt = spans.split(self._debt, count + (spans.size(self._debt) == count + 1))
        return taken

    def _cut(self, batch: Spans, costs: Mapping[int, float]) -> dict[int, Slice]:
        """Cut a batch into slices, each with its share of the batch as its scale.

        No slice is a lone sample, unless DDP's own batches are.
        """
        size = spans.size(batch)
        least = min(LEAST_SLICE, size, max(1, self.batches.full_size // self.batches.nominal))
        served = sorted(costs, key=costs.__getitem__)[: size // least]
        sizes = finish_together(size, {m: costs[m] for m in costs if m in served}, dict.fromkeys(served, least))
        slices = dict.fromkeys(costs, Slice(spans.split(batch, LEAST_SLICE)[0], 0.0))
        for member, count in sizes.items():
            samples, batch = spans.split(batch, count)
            slices[member] = Slice(samples, count / size)
        return slices

    def _with_scales(self, parts: Sequence[Mapping[int, Slice]]) -> dict[int, SlicedStep]:
        """A slice's scale times its rank's weight in the average is its share of the batch, as under DDP."""
        steps = {member: [part[member] for part in parts] for member in parts[0]}
        counts = {member: spans.size(own_samples([tuple(step)])) for member, step in steps.items()}
        total = sum(counts.values())
        scaled = {}
        for member, step in steps.items():
            weight = 1 / len(steps) if self.mixed else counts[member] / total
            scaled[member] = tuple(Slice(part.samples, part.scale and part.scale / weight) for part in step)
        return scaled
