"""Runs validation, test and prediction on a rank: on DDP's shards, or shared by speed where no code can notice."""

import math
import time
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from ...core.options import Settings
from ...core.protocol.messages import PATIENT, STEPPING, ValidationCost
from ...core.training.phase import Phase
from ...engine.lifecycle.journal import Journal
from ...engine.loaders import dataloaders
from ...engine.progress import FitState
from ...rank.cohort import RankLost, Record
from ..lightning import callers, metrics
from ..lightning.callbacks import Callbacks
from ..lightning.eval_loop import EvalLoop
from ..patches.script.watch import Watch
from ..sync.collectives import Collectives
from .shares import Shares

_PROBE_BATCHES = 3
_T = TypeVar("_T")


class EvaluationStart(Record):
    """Tells the other ranks, as an evaluation starts, how fast this one is and whether it has found shards to matter.

    `cost` is its seconds for an evaluation batch and `step_cost` for a training step, or 0 if unknown.
    """

    cost: float
    step_cost: float
    observed: bool
    noticed: bool


class Evaluation:
    """Runs the evaluations of one Trainer call on a rank, and decides for each whether it is shared out by speed.

    It is the driver of `lightning.eval_loop`. Once a validation has been `observed`, `noticed` says whether the user's
    code depends on DDP's shards.
    """

    _shares: Shares

    def __init__(
        self, callbacks: Callbacks, collectives: Collectives, state: FitState, settings: Settings, journal: Journal
    ) -> None:
        self.is_skipped = False
        self._callbacks = callbacks
        self._collectives = collectives
        self._state = state
        self._settings = settings
        self._trainer = callbacks.trainer
        self._cohort = collectives.cohort
        self._journal = journal
        self._observed = False
        self._noticed = False
        self._shared = False
        self._watch: Watch | None = None
        self._batches = 0
        self._cost = 0.0
        self._last_cost = 0.0
        self._first_done = 0.0

    def data_loaded(self, loop: EvalLoop) -> None:
        loop.sharded_for = () if self._cohort.alone else self._cohort.view.members
        loop.ddp_batches = list(loop.batches)

    def run(self, loop: EvalLoop, stock: Callable[[], _T]) -> _T | list[_T]:
        if self._cohort.joining or self.is_skipped:
            return []
        trainer = self._trainer
        is_early = trainer.state.fn == "fit" and not self._observed
        with self._journal.doing("prediction" if loop.predicts else "test" if trainer.testing else "validation"):
            outputs = self._run(loop, stock)
        if is_early:
            self._tell_cost(loop)
        if not (loop.predicts or trainer.sanity_checking):
            self._journal.evaluated(cast(list[dict[str, object]], outputs))
        return outputs

    def _tell_cost(self, loop: EvalLoop) -> None:
        """The estimate of the time left goes by this until a fit has had two validations."""
        batches = sum(loop.ddp_batches) * self._cohort.size
        if self._last_cost and batches < math.inf:
            is_shared = bool(self._settings.pacing.share_evaluation) or self._may_share_unasked()
            timed = self._batches - 1
            cost = ValidationCost(seconds=self._last_cost, timed=timed, batches=int(batches), is_shared=is_shared)
            self._journal.validation_costs(cost)

    def _may_share_unasked(self) -> bool:
        """Whether the choice is ours, and nothing so far speaks against sharing."""
        is_open = self._settings.pacing.share_evaluation is None and self._trainer.state.fn == "fit"
        return is_open and not (self._settings.sync or self._noticed)

    def _run(self, loop: EvalLoop, stock: Callable[[], _T]) -> _T:
        cohort = self._cohort
        costs = self._state.progress.costs if self._state.progress else ()
        self._noticed |= not cohort.noted.isdisjoint((Phase.EQUAL_BATCHES, Phase.EQUAL_HOOKS))
        step_cost = costs[cohort.rank] if len(costs) == cohort.size else 0.0
        own = EvaluationStart(self._cost, step_cost, self._observed, self._noticed)
        ranks = cohort.exchange("the ranks' speeds before an evaluation", own, regroup=True).values()
        self._costs = next(filter(all, ([each.cost for each in ranks], [each.step_cost for each in ranks])), [])
        self._observed = any(each.observed for each in ranks)
        self._noticed = any(each.noticed for each in ranks)
        if loop.sharded_for != cohort.view.members:
            loop.drop_data()
        try:
            with cohort.during(cohort.phase):
                return stock()
        finally:
            self._collectives.weight = 1
            self._collectives.strict = False
            if watch := self._watch:
                self._noticed = self._noticed or watch.noticed
                self._watch = None
                watch.close()
            if loop.swapped:
                self._callbacks.swap_averages_back()

    def share_out(self, loop: EvalLoop) -> None:
        cohort = self._cohort
        trainer = self._trainer
        asked = self._settings.pacing.share_evaluation
        self._shares = shares = Shares(loop, cohort)
        self._batches = 0
        self._shared = False
        cohort.phase = Phase.EQUAL_HOOKS
        undecided = self._may_share_unasked()
        if undecided and not self._observed:
            self._watch = Watch(self._callbacks, loop.combined.flattened, lambda: callers.running_hook(trainer))
        wanted = asked or (undecided and self._observed)
        # Predictions that are returned have no indices with them, so the caller may rely on DDP's order.
        returned = loop.predicts and trainer.predict_loop.return_predictions
        anonymous = returned and not self._callbacks.of("BasePredictionWriter")
        if not wanted or anonymous or trainer.sanity_checking or cohort.size == 1:
            return
        samples = shares.offer()
        to_probe = dataloaders.prefetch_depth(loop.combined.flattened[0]) + _PROBE_BATCHES
        offers = cohort.exchange("the samples to share out", (samples, to_probe)).values()
        if samples and [offered for offered, _ in offers] == [samples] * cohort.size:
            self._shared = True
            cohort.phase = self._phase_of_hooks(shared=True)
            shares.split(self._costs or [1.0] * cohort.size)
            if not self._costs:
                shares.probe(max(batches for _, batches in offers), self._agree_on_costs)

    def batch(self, step: Callable[[], None]) -> None:
        cohort = self._cohort
        self._collectives.strict = False
        cohort.link.pulse.beat(STEPPING if self._batches >= _PROBE_BATCHES else PATIENT)
        cohort.phase = Phase.SHARED_BATCHES if self._shared or self._shares.lost else Phase.EQUAL_BATCHES
        cohort.link.glance()
        if self._watch and not self._trainer.sanity_checking:  # What changes in the sanity check may be a cache.
            self._watch.batches_begin()
        step()
        self._batches += 1
        if self._batches == 1:
            self._first_done = self._now()

    def loader_ends(self, loop: EvalLoop) -> None:
        """The survivors run a lost rank's batches here, so that the hooks at the end have every sample."""
        cohort = self._cohort
        trainer = self._trainer
        shares = self._shares
        self._last_cost = self._measure()
        if self._batches >= _PROBE_BATCHES and not trainer.sanity_checking:
            self._cost = self._last_cost
        if self._watch and loop.results is not None:
            self._watch.batches_end()
            self._watch.noticed |= metrics.depends_on_shard(loop.results)
        while True:
            loop.run_further(shares.take_inherited(), self._state.micro_batch)
            ranks = cohort.exchange("the evaluation's logged values", metrics.epoch_values(loop.results), regroup=True)
            if trainer.sanity_checking or not shares.inherit(ranks, in_step=Phase.EQUAL_BATCHES in cohort.noted):
                break
        cohort.phase = self._phase_of_hooks(shared=self._shared)
        self._collectives.weight = self._batches if self._shared or shares.lost else 1
        self._collectives.strict = not trainer.sanity_checking
        if loop.results is not None:
            pooled = self._shared or not self._settings.sync
            metrics.settle(self._callbacks.flavor, trainer, loop.results, list(ranks.values()), pool_means=pooled)

    def metrics_are_final(self) -> None:
        cohort = self._cohort
        living = self._cohort.meet("after an evaluation's last hooks")
        if self._collectives.strict and (lost := [each for each in cohort.view.members if each not in living]):
            raise RankLost(f"{cohort.name(lost[0])} was lost in the hooks that end an evaluation, which run only once.")
        self._collectives.strict = False
        self._observed |= not self._trainer.sanity_checking
        if progress := self._state.progress:  # A checkpoint from here on need not repeat this validation.
            progress.validated = max(progress.validated, self._state.validating or 0)

    def _phase_of_hooks(self, *, shared: bool) -> Phase:
        asked = self._settings.pacing.share_evaluation
        return Phase.TOGETHER if asked else Phase.SHARED_HOOKS if shared else Phase.EQUAL_HOOKS

    def _agree_on_costs(self) -> list[float]:
        ranks = self._cohort.exchange("the times of an evaluation batch", self._measure())
        members = self._cohort.view.members
        costs = [ranks.get(member, 0.0) for member in members]
        return costs if all(costs) else [1.0] * len(costs)

    def _now(self) -> float:
        if (device := self._trainer.strategy.root_device).type == "cuda":
            torch.cuda.synchronize(device)
        return time.monotonic() - self._cohort.link.waited  # A collective in a batch would make all ranks look alike.

    def _measure(self) -> float:
        return (self._now() - self._first_done) / (self._batches - 1) if self._batches > 1 else 0.0
