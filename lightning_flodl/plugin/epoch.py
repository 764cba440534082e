"""One epoch on a rank: segments of windows, and between them what Lightning does in step under DDP."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..core.pacing.ledger import LedgerState
from ..core.protocol.messages import Begin, Needs, Outcome, Pace, Stretch, Ticks
from .clock import Clock
from .data import Extent
from .internals import metrics
from .progress import Progress
from .sources import Stream
from .stops import Stops
from .windows import Windows, Wishes

if TYPE_CHECKING:
    from .run import Run


class Epoch:
    def __init__(self, run: Run, progress: Progress, extent: Extent) -> None:
        assert run.data.source is not None
        self.progress = progress
        self.source = run.data.source
        self.clock = Clock(run.trainer, run.loop, run.callbacks, progress, extent)
        self.windows = Windows(run, self.clock, self.source)
        self._run, self._trainer, self._loop, self._cohort = run, run.trainer, run.loop, run.cohort
        self._stops = Stops(run.trainer, run.loop, run.callbacks, self.clock, run.settings.pacing.align_every)
        self._stop = math.inf
        self._limit = math.inf

    def run(self, *, admitted: bool) -> None:
        """A rank that has just been `admitted` enters where the others let it in."""
        if not admitted:
            self._finish_if_complete(drained=False)
            self.clock.present()
            self._validate(forced=False)
        while admitted or not self._over():
            if not admitted:
                self._run.handover.admit(self)
            admitted = False
            self._after_segment(self._segment())
        self._close()

    def save_now(self, *request: Any) -> None:
        """Save from a hook that every rank runs with one model."""
        self.clock.present(in_batch_end=True)
        self._run.stock_save(*request)
        self._loop.count_locally(self.windows.batches + 1)

    def fall_back(self) -> None:
        """Return to the last committed average, in order to save it."""
        progress, windows = self.progress, self.windows
        if windows.active:
            self._run.model.reducer.load()
            if progress.ledger.done < self._limit:
                progress.tick = int(min(progress.tick, self._stop - 1))
            windows.active = self._loop.stepping = False
        self.clock.advance(progress.tick)
        self.clock.present()

    def _at_max_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self.clock.global_step

    def _over(self) -> bool:
        self._run.agree_on_stopping()
        return self.progress.finished or self._at_max_steps() or self._stopping()

    def _stopping(self) -> bool:
        return self._trainer.should_stop and self._loop.can_stop_early

    def _segment(self) -> Outcome | None:
        run, progress, extent = self._run, self.progress, self.clock.extent
        stop = self._stop = self._stops.next_tick()
        self._limit = extent.steps if stop >= extent.ticks else min(stop * progress.nominal, extent.steps)
        if progress.ledger.done >= self._limit:  # The list is shorter than DDP's padded one.
            self.clock.advance(int(stop))
            return None
        aligned = run.settings.pacing.align_every is not None
        begin = Begin(
            stretch=Stretch(
                epoch=progress.epoch,
                total=int(extent.steps) if extent.dealt else None,
                ledger=progress.ledger,
                limit=self._limit,
            ),
            ticks=Ticks(
                nominal=progress.nominal,
                tick=progress.tick,
                stop=stop,
                global_step=self.clock.global_step,
                steps_per_tick=self.clock.steps_per_tick() or 1.0,
                tallies=progress.tallies,
            ),
            needs=Needs(
                prefetch=self.source.depth,
                lockstep=run.settings.sync or run.callbacks.need_lockstep,
                aligned=aligned,
                # Epoch-end hooks often assume that their rank has run a batch.
                everyone=aligned or (stop >= extent.ticks and not self.windows.stepped_in_epoch),
                exhausted=self.source.dry,
            ),
            pace=Pace(
                window=progress.window,
                costs=progress.costs,
                span=(self.clock.share_of_fit(progress.tick), self.clock.share_of_fit(stop)),
            ),
            progress=replace(progress, ledger=LedgerState()).to_dict(),
        )
        due_at = min(run.callbacks.due_at(), self._loop.validation_due_at or math.inf)
        return self.windows.run(begin, due_at if self._cohort.leads else math.inf)

    def _after_segment(self, outcome: Outcome | None) -> None:
        run, trainer, loop, clock, windows = self._run, self._trainer, self._loop, self.clock, self.windows
        wishes, windows.wishes = windows.wishes, Wishes([])
        due_at = loop.validation_due_at
        with loop.as_batch_end():
            own = metrics.step_values(trainer)
        consumed = self.source.consumed if isinstance(self.source, Stream) else 0
        timed_out = self._cohort.leads and due_at is not None and time.monotonic() >= due_at
        state = (wishes, trainer.should_stop, timed_out, self.progress.counts, own, consumed)
        ranks = self._cohort.exchange("the end of a segment", state, regroup=True)
        all_wishes, stops, timeouts, counts, values, places = zip(*ranks.values(), strict=True)
        trainer.should_stop = any(stops)
        if isinstance(self.source, Stream):
            self.progress.consumed = places
        if clock.hand is not None and any(counts):
            clock.raise_counts([max(column) for column in zip(*filter(None, counts), strict=False)])
        run.unify_after_segment(hooks_ran_since=windows.averaged_early)
        skipped = any(each.skip_epoch for each in all_wishes)
        self._finish_if_complete(drained=bool(outcome and outcome.drained), skipped=skipped)
        agreed = {name: value for each in reversed(values) for name, value in each.items()}
        clock.present(in_batch_end=True)
        with loop.as_batch_end(), metrics.agreed_step_values(trainer, agreed):
            run.callbacks.end_segment(loop.outputs, clock.batches() - 1)
        clock.present()
        for request in {str(save[0]): save for each in all_wishes for save in each.saves}.values():
            run.stock_save(*request)
        if not skipped:
            self._validate(forced=any(timeouts) or (self._stopping() and loop.validates_this_epoch))
        if self.progress.tick >= self._stop:
            with loop.as_batch_end():
                loop.step_schedulers("step", clock.batches(), plateau=True)

    def _finish_if_complete(self, *, drained: bool, skipped: bool = False) -> None:
        progress, clock = self.progress, self.clock
        if drained and progress.ledger.done < clock.extent.steps:
            clock.advance(int(min(-(-progress.ledger.done // progress.nominal), self._stop)))
        elif drained and progress.tick < clock.extent.ticks:
            drained = False  # The streams had their stated length, so the clock runs on to DDP's.
        if not progress.finished and (drained or skipped or progress.tick >= clock.extent.ticks):
            clock.finish_epoch()

    def _validate(self, *, forced: bool) -> None:
        while (batch := self._stops.validation_due(stopping=self._at_max_steps())) is not None or forced:
            forced = False
            self._run.evaluation.on_final = lambda batch=batch: self._validated(batch)  # type: ignore[misc]
            self._loop.validate()
            self._validated(batch)
            if self._stopping():
                break

    def _validated(self, batch: int | None) -> None:
        self.progress.validated = max(self.progress.validated, batch or 0)

    def _close(self) -> None:
        run, loop = self._run, self._loop
        self.source.end_epoch()
        loop.epoch_complete = self.progress.finished
        self.clock.present(closing=True)
        loop.global_step = None
        ranks = self._cohort.exchange("the epoch's metrics", metrics.epoch_values(loop.results), regroup=True)
        metrics.settle(run.flavor, self._trainer, loop.results, list(ranks.values()), pool_means=False)
