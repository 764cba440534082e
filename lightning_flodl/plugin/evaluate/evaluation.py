"""Validation, test and prediction on a rank.

Samples are shared out by speed where that is sound. An evaluation that turns out to need DDP's equal shards, or that
loses a rank, starts again with its metrics put back.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Generic, TypeVar

import torch

from ...core.protocol.messages import PATIENT, STEPPING
from ...core.training.phase import Phase
from ...rank.cohort import Cohort, NeedsEqualShards, RankLost, Record
from ..clock.progress import FitState
from ..lightning import loaders, metrics
from ..lightning.callbacks import Callbacks
from ..lightning.eval_loop import EvalLoop
from ..lightning.overrides import Overrides
from ..loaders.sampler import sampler_of
from ..sync.collectives import Collectives
from .shares import Shareable

_PROBE_BATCHES = 3
_T = TypeVar("_T")


class EvaluationStart(Record):
    cost: float
    step_cost: float
    lockstep: bool


class EvaluationPoint(Record, Generic[_T]):
    """A rank that brings no value asks all to start again on DDP's shards."""

    values: list[_T]


class _StartAgain(BaseException):
    pass


def _list_rewinder(owners: Sequence[object]) -> Callable[[], None]:
    """Hooks often collect their outputs in lists, which a second start must not find half full."""
    values = [value for owner in owners for value in vars(owner).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    saved = [(value, value[:]) for value in values if type(value) is list]

    def rewind() -> None:
        for live, before in saved:
            live[:] = before

    return rewind


class Evaluation:
    def __init__(
        self, cohort: Cohort, callbacks: Callbacks, collectives: Collectives, state: FitState, *, lockstep: bool
    ) -> None:
        self._cohort, self._callbacks, self._collectives, self._state = cohort, callbacks, collectives, state
        self._trainer, self._lockstep = callbacks.trainer, lockstep
        self._shared, self._batches = False, 0
        self._cost = self._first_done = 0.0
        self._costs: list[float] = []

    def drive(self, overrides: Overrides, on_final: Callable[[], None]) -> None:
        trainer, self._on_final = self._trainer, on_final
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.fit_loop.epoch_loop.val_loop):
            EvalLoop(loop, overrides, self)
        EvalLoop(trainer.predict_loop, overrides, self)

    def data_loaded(self, loop: EvalLoop) -> None:
        loop.sharded_for, loop.ddp_batches = () if self._cohort.alone else self._cohort.view.members, list(loop.batches)

    def run(self, loop: EvalLoop, stock: Callable[[], _T]) -> _T | list[_T]:
        cohort, module = self._cohort, self._trainer.lightning_module
        if cohort.joining:
            return []
        rewinders = (metrics.metric_rewinder(module), _list_rewinder([module, *self._trainer.callbacks]))
        while True:
            self._begin(loop)
            try:
                with cohort.during(cohort.phase):
                    return stock()
            except RankLost:
                if not self._collectives.strict or loop.predicts:
                    raise
            except (NeedsEqualShards, _StartAgain) as needs:
                self._lockstep = True
                if isinstance(needs, NeedsEqualShards):
                    cohort.exchange(EvaluationPoint([]))
            finally:
                self._collectives.weight, self._collectives.strict = 1, False
                if loop.swapped:
                    self._callbacks.swap_averages_back()
                    loop.swapped = False
            loop.abandon()
            for rewind in rewinders:
                rewind()

    def _begin(self, loop: EvalLoop) -> None:
        cohort, costs = self._cohort, self._state.progress.costs if self._state.progress else ()
        lockstep = self._lockstep or not cohort.noted.isdisjoint((Phase.EQUAL_BATCHES, Phase.EQUAL_HOOKS))
        own = EvaluationStart(self._cost, costs[cohort.rank] if len(costs) == cohort.size else 0.0, lockstep)
        ranks = cohort.exchange(own, regroup=True).values()
        self._costs = next(filter(all, ([each.cost for each in ranks], [each.step_cost for each in ranks])), [])
        self._lockstep = any(each.lockstep for each in ranks)
        if loop.sharded_for != cohort.view.members:
            loop.drop_data()
        self._batches, self._shared, self._collectives.strict = 0, False, True

    def share_out(self, loop: EvalLoop) -> None:
        cohort, trainer = self._cohort, self._trainer
        for loader in loop.combined.flattened:
            if (sampler := sampler_of(loader)) is not None:
                sampler.assign(None)
        loop.set_batches(loop.ddp_batches)
        cohort.phase = Phase.EQUAL_HOOKS
        # Predictions that are returned have no indices with them, so the caller may rely on DDP's order.
        returned = loop.predicts and trainer.predict_loop.return_predictions
        anonymous = returned and not self._callbacks.of("BasePredictionWriter")
        if self._lockstep or anonymous or trainer.sanity_checking or cohort.size == 1 or not loop.sequential:
            return
        found = list(map(Shareable.of, loop.combined.flattened, loop.ddp_batches, repeat(cohort.size)))
        shares = [share for share in found if share is not None]
        lengths = self._meet([len(share.order) for share in shares] if len(shares) == len(found) else None)
        if lengths[0] is None or any(each != lengths[0] for each in lengths):
            return
        self._shared, cohort.phase = True, Phase.SHARED_HOOKS
        counts = self._assign(shares, self._costs or [1.0] * cohort.size)
        probe = loaders.prefetch_depth(loop.combined.flattened[0]) + _PROBE_BATCHES
        probe = max(self._meet(probe)) if not self._costs else 0
        if probe and len(shares[0].order) >= 4 * probe * shares[0].batch_size * cohort.size:
            first = shares[0]
            first.sampler.assign_lazily(lambda: self._probing(loop, shares, probe), len(first.sampler))
        loop.set_batches(counts)

    def _assign(self, shares: Sequence[Shareable], costs: Sequence[float]) -> list[float]:
        for share in shares:
            share.sampler.assign(share.part(self._cohort.rank, costs))
        return [share.batches(len(share.sampler)) for share in shares]

    def _probing(self, loop: EvalLoop, shares: list[Shareable], batches: int) -> Iterator[int]:
        """With no speeds known, every rank times a few batches, and the rest are shared out by that."""
        first, rank = shares[0], self._cohort.rank
        size = batches * first.batch_size
        yield from first.order[rank * size : (rank + 1) * size]
        costs = self._meet(self._measure())
        costs = costs if all(costs) else [1.0] * len(costs)
        rest = first.part(rank, costs, start=size * len(costs))
        loop.set_batches([batches + first.batches(len(rest)), *self._assign(shares[1:], costs)], running=True)
        yield from rest

    def batch(self, step: Callable[[], None]) -> None:
        link = self._cohort.link
        link.pulse.beat(STEPPING if self._batches >= _PROBE_BATCHES else PATIENT)
        self._cohort.phase = Phase.SHARED_BATCHES if self._shared else Phase.EQUAL_BATCHES
        link.glance()
        step()
        self._batches += 1
        if self._batches == 1:
            self._first_done = self._now()

    def loader_ends(self, loop: EvalLoop) -> None:
        in_batches = self._cohort.phase in (Phase.SHARED_BATCHES, Phase.EQUAL_BATCHES)
        if in_batches and self._batches >= _PROBE_BATCHES and not self._trainer.sanity_checking:
            self._cost = self._measure()
        self._cohort.phase = Phase.SHARED_HOOKS if self._shared else Phase.EQUAL_HOOKS
        self._collectives.weight = self._batches if self._shared else 1
        if loop.results is None:
            self._meet(None)
        else:
            ranks = self._meet(metrics.epoch_values(loop.results))
            metrics.settle(self._callbacks.flavor, self._trainer, loop.results, ranks, pool_means=self._shared)

    def metrics_are_final(self) -> None:
        self._meet(None)
        self._collectives.strict = False
        self._on_final()

    def _now(self) -> float:
        device = self._trainer.strategy.root_device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def _measure(self) -> float:
        return (self._now() - self._first_done) / (self._batches - 1) if self._batches > 1 else 0.0

    def _meet(self, value: _T) -> list[_T]:
        cohort = self._cohort
        parts = cohort.exchange(EvaluationPoint([value]))
        if not all(part.values for part in parts.values()):
            raise _StartAgain
        if len(parts) < cohort.size and not cohort.alone:
            lost = next(member for member in cohort.view.members if member not in parts)
            raise RankLost(f"{cohort.name(lost)} was lost with its share of the predictions. Run `predict` again.")
        return [part.values[0] for part in parts.values()]
