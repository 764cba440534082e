"""A rank's side of a segment: step through each window, hand in a snapshot, and take the average."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core.protocol.messages import PATIENT, STEPPING, Begin, Commit, Outcome, Plan, Report, Standing
from ..rank.timer import WindowTimer
from .clock import Clock
from .sources import Dealt, Stream

if TYPE_CHECKING:
    from .run import Run

# A rank's first steps may compile, or start workers.
FIRST_STEPS = 3


@dataclass
class Wishes:
    """Why this rank wants the segment to end early. The cohort acts on them when it has."""

    saves: list[tuple[Any, ...]]
    skip_epoch: bool = False


class Windows:
    """Usually the average follows a window's last batch, hooks and all.

    In lockstep, and in the last window before an aligned stop, it comes right after the optimizer's step instead,
    so that `on_train_batch_end` sees what it sees under DDP.
    """

    def __init__(self, run: Run, clock: Clock, source: Dealt | Stream) -> None:
        self.wishes = Wishes([])
        self.batches = 0
        self.stepped_in_epoch = False
        self.active = False
        self.settled = False
        self.averaged_early = False
        self._run, self._clock, self._source = run, clock, source
        self._loop, self._link, self._reducer = run.loop, run.cohort.link, run.model.reducer
        self._timer = WindowTimer(self._reducer.device)
        self._steps = self._offset = 0
        self._commit: Commit | None = None
        self._talks = self._logs_due = False
        self._due_at = math.inf

    @property
    def lockstep(self) -> bool:
        return self.active and self._plan.terms.lockstep

    def run(self, begin: Begin, due_at: float) -> Outcome:
        """`due_at` is when, on the monotonic clock, something wants the segment to end."""
        run, loop = self._run, self._loop
        self._begin, self._due_at, self._worked, self.averaged_early = begin, due_at, False, False
        loop.accumulating, loop.after_step = self._source.accumulating, self._after_step
        self._link.send(begin)
        plan: Plan | None = self._link.wait(Plan)
        with ExitStack() as stack:
            stack.enter_context(run.callbacks.held_back(self._clock.batches))
            if self._clock.hand is not None:
                stack.enter_context(self._clock.hand.catching_schedulers())
            loop.count_locally(self.batches)
            loop.stepping = self.active = True
            while plan is not None:
                commit = self._window(plan)
                plan = commit.plans[run.cohort.member]
        # Left set when an exception passes: the model is then not the average, and whoever saves must know.
        loop.stepping = self.active = self.settled = False
        run.cohort.policy = None
        assert commit.outcome is not None
        return commit.outcome

    def _window(self, plan: Plan) -> Commit:
        self._plan, self._commit, self._offset, self.settled = plan, None, 0, False
        self._early = self._begin.needs.lockstep or (self._begin.needs.aligned and plan.terms.final)
        self._run.cohort.policy = self._on_collective
        self._source.lease(plan.lease[self._steps :])
        while self._commit is None and self._goes_on():
            self._step()
        if self._commit is None:
            self._average()
        assert self._commit is not None
        return self._commit

    def _on_collective(self, name: str) -> None:
        if self._plan.terms.lockstep:
            self._talks = True
        elif not self.settled:
            raise RuntimeError(
                f"{name} was called inside a window, where ranks take different numbers of steps, so no other rank "
                'will answer it. Use mode="cpu_sync" or "nccl_sync", where it works, or move it to `on_window_end` or '
                "to an epoch's end. (A torchmetrics `compute()` makes such a call, and so does `dist_sync_on_step`.)"
            )

    def _wants_pause(self) -> bool:
        return (
            bool(self.wishes.saves)
            or self.wishes.skip_epoch
            or (self._run.trainer.should_stop and self._loop.can_stop_early)
            or (self._worked and time.monotonic() >= self._due_at)
            or self._reducer.tensors.outgrown
        )

    def _goes_on(self) -> bool:
        plan = self._plan
        if self._steps >= plan.steps or self._source.dry or self.wishes.skip_epoch:
            return False
        self._link.glance()
        if plan.terms.whole or (plan.terms.lockstep and self._talks):
            return True
        if plan.terms.closing or self._wants_pause():
            return False
        late = plan.terms.seconds and self._timer.elapsed() > plan.terms.seconds
        return not (self._steps and (late or self._link.closed_window == plan.terms.window))

    def _tick_after_step(self) -> int:
        """Where the cohort will be when this step is done, if all ranks keep their pace."""
        plan, begin = self._plan, self._begin
        done = self._offset + self._steps + 1
        if not (self._source.sized or plan.terms.lockstep):
            # The other streams may end at any moment, and the clock could not take back what they never stepped.
            tick = (plan.terms.start + done) // begin.ticks.nominal
        elif plan.terms.final and done >= plan.steps:
            return int(begin.ticks.stop)
        else:
            tick = (plan.terms.start + plan.terms.total * done // max(1, plan.steps)) // begin.ticks.nominal
        # An aligned step shows once: as the last of its segment, and never again in the next.
        return int(min(max(tick, begin.ticks.tick + begin.needs.aligned), begin.ticks.stop - 1))

    def _step(self) -> None:
        loop, source, clock, timer = self._loop, self._source, self._clock, self._timer
        self._next_tick = self._tick_after_step()
        self._logs_due |= clock.expect(self._next_tick)
        loop.log_now |= self._run.trainer.should_stop
        source.begin_step(last=self._next_tick == clock.extent.ticks)
        self._link.pulse.beat(STEPPING if self._run.steps_taken >= FIRST_STEPS else PATIENT, source.position)
        self._run.position, self._manual_steps, self._fetched = source.position, loop.manual_steps, source.fetch_seconds
        timer.step_begins()
        loop.first_of_step = True
        try:
            while loop.first_of_step or source.accumulating():
                source.begin_batch()
                loop.advance(source.fetcher)
                loop.first_of_step = False
                self.batches += 1
        except StopIteration:
            if loop.skipped:
                self.wishes.skip_epoch = True
            elif not source.dry:
                raise RuntimeError(
                    "A training hook raised StopIteration, which would end the epoch silently."
                ) from None
        self._run.position = -1
        if self._commit is None:
            timer.step_ended()

    def _after_step(self) -> None:
        """Lightning calls this between the optimizer's step and `on_train_batch_end`."""
        clock, plan = self._clock, self._plan
        self._steps += 1
        self._run.steps_taken += 1
        self._worked = self.stepped_in_epoch = True
        self._timer.fetch += self._source.fetch_seconds - self._fetched
        if clock.hand is not None:
            clock.hand.open[0] += self._loop.manual_steps - self._manual_steps
            clock.hand.steps += 1
        if self._early and (self._steps >= plan.steps or self._source.dry):
            self._timer.step_ended()
            self.averaged_early = True
            self._average()
        else:
            clock.advance(self._next_tick)

    def _average(self) -> None:
        plan, reducer, timer, clock = self._plan, self._reducer, self._timer, self._clock
        timer.suspend()
        steps, dry, tick, loss = self._steps, self._source.dry, clock.progress.tick, self._loss()
        tallies = clock.hand.hand_in() if clock.hand is not None else ()
        started = time.perf_counter()
        if steps:
            reducer.snapshot()
        pause = self._wants_pause()
        blocking = not plan.ahead or not steps or dry or pause or self._link.closed_window == plan.terms.window
        timer.copy += time.perf_counter() - started
        self._timer, self._steps, self._offset = WindowTimer(reducer.device), 0, steps

        def report() -> None:
            standing = Standing(
                window=plan.terms.window,
                steps=steps,
                tick=tick,
                blocking=blocking,
                pause=pause,
                exhausted=dry,
                calls_collectives=self._talks,
            )
            value, finite = None if loss is None else float(loss), reducer.finite or not steps
            self._link.send(Report(standing=standing, timing=timer.read(), tallies=tallies, loss=value, finite=finite))

        self._take(self._wait(report) if blocking else self._run_ahead(report))

    def _loss(self) -> Any:
        outputs = self._loop.outputs
        loss = outputs.get("loss") if isinstance(outputs, Mapping) and self._steps else None
        if loss is None or getattr(loss, "numel", int)() != 1:
            return None
        return loss * (self._clock.progress.accumulate if self._clock.hand is None else 1)

    def _wait(self, report: Callable[[], None] | None) -> Commit:
        if report is not None:
            self._reducer.ready(block=True)
            report()
        started = time.perf_counter()
        commit = self._reducer.wait()
        self._timer.blocked += time.perf_counter() - started
        return commit

    def _run_ahead(self, report: Callable[[], None] | None) -> Commit:
        plan, link = self._plan, self._link
        while True:
            if report is not None and self._reducer.ready(block=False):
                report()
                report = None
            commit = link.poll()
            held = self._source.dry or link.closed_window == plan.terms.window or self._wants_pause()
            if isinstance(commit, Commit) or held or self._steps >= plan.ahead:
                self._timer.suspend()
                return commit if isinstance(commit, Commit) else self._wait(report)
            self._step()

    def _take(self, commit: Commit) -> None:
        run, reducer, clock, cohort = self._run, self._reducer, self._clock, self._run.cohort
        outcome = commit.outcome
        assert outcome is not None
        started = time.perf_counter()
        reducer.accept(commit)
        progress, report = clock.progress, outcome.report
        progress.ledger, progress.tallies = outcome.ledger, outcome.tallies
        progress.window, progress.costs = report.window_size, report.step_seconds
        if outcome.view is not None:
            cohort.adopt(outcome.view)
        if cohort.rank in report.rejected:
            reducer.load()
            run.forget_optimizer_state()
            self._steps, self._timer = 0, WindowTimer(reducer.device)
            if clock.hand is not None:
                clock.hand.hand_in()
        elif self._steps:
            reducer.merge(run.settings.averaging.easgd_alpha)
        elif len(report.steps) > 1 or not report.steps[0]:  # A rank on its own is the average already.
            reducer.load()
        self._timer.copy += time.perf_counter() - started
        self._commit = commit
        clock.advance(outcome.tick)
        cohort.policy = None
        run.window_ended(report, log=self._logs_due)
        self._logs_due = False
        self.settled = self.averaged_early and (self._plan.terms.lockstep or (outcome.ended and all(report.steps)))
        cohort.policy = self._on_collective
