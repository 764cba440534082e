"""Validation, test and prediction on a rank.

Samples are shared out by speed where that is sound. An evaluation that turns out to need DDP's equal shards, or that
loses a rank, starts again with its metrics put back.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..core.protocol.messages import PATIENT, STEPPING
from ..rank.cohort import RankLost
from .eval_shares import Shareable
from .internals import loaders, metrics
from .internals.eval_loop import EvalLoop
from .sampler import sampler_of

if TYPE_CHECKING:
    from .run import Run

_PROBE_BATCHES = 3
# Outside the batches, these give the same result however the samples were shared out.
_ANY_SHARES = ("barrier", "broadcast", "a torchmetrics sync", "self.log")


class NeedsLockstep(BaseException):
    """The user's code makes a collective call that assumes equal shards. `told` if the other ranks know."""

    def __init__(self, *, told: bool) -> None:
        self.told = told


def _list_rewinder(owners: Sequence[Any]) -> Callable[[], None]:
    """Hooks often collect their outputs in lists, which a second start must not find half full."""
    values = [value for owner in owners for value in vars(owner).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    saved = [(value, value[:]) for value in values if type(value) is list]

    def rewind() -> None:
        for live, before in saved:
            live[:] = before

    return rewind


class Evaluation:
    def __init__(self, run: Run) -> None:
        self.on_final: Callable[[], None] = lambda: None
        self.shared = False
        self.batches = 0
        self._run, self._trainer, self._cohort = run, run.trainer, run.cohort
        self._lockstep = run.settings.sync
        self._in_batches = self._final = False
        self._cost = 0.0
        self._costs: list[float] = []
        self._first_done = 0.0
        trainer = run.trainer
        self._loops = [
            *(EvalLoop(each, run.patches, self) for each in (trainer.validate_loop, trainer.test_loop)),
            EvalLoop(trainer.fit_loop.epoch_loop.val_loop, run.patches, self),
            EvalLoop(trainer.predict_loop, run.patches, self, predicts=True),
        ]
        for loop in self._loops if run.strategy.root_device.type == "cpu" else ():
            loop.use_no_grad(run.patches)

    def cohort_key(self) -> object:
        return self._cohort.view.members

    def forget_shards(self) -> None:
        for loop in self._loops:
            loop.sharded_for = None

    def agree_on_lockstep(self) -> None:
        self._lockstep = any(self._cohort.exchange("how to evaluate", self._lockstep).values())

    def run(self, loop: EvalLoop) -> Any:
        cohort, trainer = self._cohort, self._trainer
        if cohort.joining:
            return []
        module = trainer.lightning_module
        rewinders = (metrics.metric_rewinder(module), _list_rewinder([module, *trainer.callbacks]))
        while True:
            self._begin(loop)
            try:
                return loop.stock_run()
            except RankLost:
                if self._final or loop.predicts:
                    raise
            except NeedsLockstep as needs:
                self._lockstep = True
                if not needs.told:
                    cohort.exchange("an evaluation", None)
            finally:
                cohort.policy, self.shared, self._in_batches = None, False, False
                if loop.swapped:
                    self._run.callbacks.swap_averages_back()
                    loop.swapped = False
            loop.abandon()
            for rewind in rewinders:
                rewind()

    def _begin(self, loop: EvalLoop) -> None:
        cohort = self._cohort
        states = cohort.exchange(
            "the start of an evaluation", (self._cost, self._run.step_cost, self._lockstep), regroup=True
        )
        own, training, lockstep = zip(*states.values(), strict=True)
        self._costs = list(own if all(own) else training if all(training) else ())
        self._lockstep = any(lockstep)
        if loop.sharded_for != self.cohort_key():
            loop.drop_data()
        self.batches, self._final = 0, False

    def share_out(self, loop: EvalLoop) -> None:
        cohort, trainer = self._cohort, self._trainer
        for loader in loop.loaders:
            if (sampler := sampler_of(loader)) is not None:
                sampler.assign(None)
        loop.set_batches(loop.ddp_batches)
        cohort.policy = self._on_collective
        # Predictions that are returned have no indices with them, so the caller may rely on DDP's order.
        anonymous = loop.returns_predictions and not self._run.callbacks.of("BasePredictionWriter")
        if self._lockstep or anonymous or trainer.sanity_checking or cohort.size == 1 or not loop.sequential:
            return
        found = [Shareable.of(each, n, cohort.size) for each, n in zip(loop.loaders, loop.ddp_batches, strict=True)]
        shares = [share for share in found if share is not None]
        lengths = self._meet([len(share.order) for share in shares] if len(shares) == len(found) else None)
        if lengths[0] is None or any(each != lengths[0] for each in lengths):
            return
        self.shared = True
        counts = self._assign(shares, self._costs or [1.0] * cohort.size)
        probe = loaders.prefetch_depth(loop.loaders[0]) + _PROBE_BATCHES
        probe = max(self._meet(probe)) if not self._costs else 0
        if probe and len(shares[0].order) >= 4 * probe * shares[0].batch_size * cohort.size:
            first = shares[0]
            first.sampler.assign_lazily(lambda: self._probing(loop, shares, probe), len(first.sampler))
        loop.set_batches(counts)

    def _assign(self, shares: Sequence[Shareable], costs: Sequence[float]) -> list[float]:
        for share in shares:
            share.sampler.assign(share.part(self._cohort.rank, costs))
        return [share.batches(len(share.sampler)) for share in shares]

    def _probing(self, loop: EvalLoop, shares: list[Shareable], batches: int) -> Iterator[Any]:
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
        link.pulse.beat(STEPPING if self.batches >= _PROBE_BATCHES else PATIENT)
        self._in_batches = True
        link.poll()
        step()
        self.batches += 1
        if self.batches == 1:
            self._first_done = self._now()

    def loader_ends(self, loop: EvalLoop) -> None:
        if self._in_batches and self.batches >= _PROBE_BATCHES and not self._trainer.sanity_checking:
            self._cost = self._measure()
        self._in_batches = False
        ranks = self._meet({} if loop.predicts else metrics.epoch_values(loop.results))
        if not loop.predicts:
            metrics.settle(self._run.flavor, self._trainer, loop.results, ranks, pool_means=self.shared)

    def metrics_are_final(self) -> None:
        self._meet(None)
        self._final = True
        self.on_final()

    @property
    def strict(self) -> bool:
        """Whether a metric must fail if a rank is missing, because starting again can still make it whole."""
        return self._cohort.policy == self._on_collective and not self._final

    @property
    def out_of_step(self) -> bool:
        return self.shared and self._in_batches

    def _now(self) -> float:
        device = self._run.strategy.root_device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def _measure(self) -> float:
        return (self._now() - self._first_done) / (self.batches - 1) if self.batches > 1 else 0.0

    def _meet(self, value: Any) -> list[Any]:
        cohort = self._cohort
        parts = cohort.exchange("an evaluation", [value])
        if not all(parts.values()):
            raise NeedsLockstep(told=True)
        if len(parts) < cohort.size and not cohort.isolated:
            lost = next(member for member in cohort.view.members if member not in parts)
            raise RankLost(f"{cohort.name(lost)} was lost with its share of the predictions. Run `predict` again.")
        return [part[0] for part in parts.values()]

    def _on_collective(self, name: str) -> None:
        if self._in_batches or name not in _ANY_SHARES:
            self._lockstep = True
            if self.shared:
                raise NeedsLockstep(told=False)
