"""Drives `core.training.window` on a real rank: tells it what has happened, and carries out what it says."""

import math
import time
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...core.protocol import states
from ...core.protocol.messages import Begin, Commit, Outcome, Report, Standing
from ...core.report import WindowReport
from ...core.training import window as w
from ...core.training.phase import Phase
from ...rank.timer import WindowTimer
from ..clock.clock import Clock
from ..lightning.connectors import SaveRequest
from ..sync.model import CohortModel
from .stepper import Stepper

Announce = Callable[[WindowReport, bool], None]


class Windows:
    """`window` is set while the model may differ from the average. `saves` wait for the segment's end."""

    _outcome: Outcome
    _taken: tuple[WindowTimer, tuple[int, ...], Tensor | None]

    def __init__(self, model: CohortModel, clock: Clock, stepper: Stepper, announce: Announce) -> None:
        self.window: w.Window | None = None
        self.saves: list[SaveRequest] = []
        self.averaged_early = False
        self._model, self._clock, self._stepper, self._announce = model, clock, stepper, announce
        self._reducer, self._cohort, self._link = model.reducer, model.reducer.cohort, model.reducer.cohort.link
        self._timer = WindowTimer(model.reducer.device)
        self._unsent: Standing | None = None
        self._due_at, self._steps_before = math.inf, 0

    def run(self, begin: Begin, due_at: float) -> Outcome:
        """One segment. `due_at` is when, on the monotonic clock, something wants it to end."""
        self._due_at, self._steps_before = due_at, self._stepper.steps
        self._link.send(begin)
        plan = self._link.wait(states.BEGINNING)
        window = self.window = w.Window(begin, plan, self._cohort.member, sized=self._stepper.source.sized)
        with self._stepper.stepping(partial(self._after_step, window)):
            while window.state is not w.State.ENDED:
                self._handle(window, self._next_event(window.state))
        self.window, self.averaged_early = None, window.averaged_early
        return self._outcome

    def _after_step(self, window: w.Window) -> None:
        self._timer.fetch += self._stepper.source.fetch_seconds
        self._handle(window, w.Stepped(self._stepper.source.exhausted))
        while window.state in (w.State.SNAPPED, w.State.WAITING):
            self._handle(window, self._next_event(window.state))

    def _next_event(self, state: w.State) -> w.Event:
        if state is w.State.STEPPING:
            self._link.glance()
        elif state is w.State.WAITING:
            self._timer.suspend()
            self._report(block=True)
            started, commit = time.perf_counter(), self._reducer.wait()
            self._timer.blocked += time.perf_counter() - started
            return commit
        elif state is w.State.AHEAD:
            self._report(block=False)
            if (message := self._link.poll()) and states.AVERAGING.accepts(message):
                return message
        stepper, outgrown = self._stepper, self._reducer.tensors.outgrown
        overdue = stepper.steps > self._steps_before and time.monotonic() >= self._due_at
        return w.Ready(
            busy=self._timer.elapsed(),
            closed=self._link.closed_window,
            pause=bool(self.saves) or stepper.skip or stepper.loop.stopping or overdue or outgrown,
            skip=stepper.skip,
            exhausted=stepper.source.exhausted,
            calls_collectives=Phase.LOCKSTEP in self._cohort.noted,
        )

    def _handle(self, window: w.Window, event: w.Event) -> None:
        for instruction in window.handle(event):
            match instruction:
                case w.Step(tick):
                    self._timer.step_begins()
                    self._stepper.step(tick)
                    self._timer.step_ended()
                case w.Show(tick):
                    self._clock.advance(tick)
                case w.Lease(positions):
                    self._cohort.phase = window.phase
                    self._stepper.source.lease(positions)
                case w.Snapshot(steps):
                    self._snapshot(steps)
                case Standing() as standing:
                    self._unsent = standing
                case w.Adopt(commit, how, outcome):
                    self._adopt(commit, how, outcome)
                case Outcome():
                    self._cohort.phase = window.phase
        if isinstance(event, Commit):
            self._cohort.phase = Phase.TOGETHER
            self._announce(self._outcome.report, self._stepper.logs_due)
            self._cohort.phase, self._stepper.logs_due = window.phase, False

    def _snapshot(self, steps: int) -> None:
        timer, hand = self._timer, self._clock.hand
        timer.suspend()
        self._taken = (timer, hand.hand_in() if hand else (), self._stepper.loss() if steps else None)
        started = time.perf_counter()
        if steps:
            self._reducer.snapshot()
        timer.copy += time.perf_counter() - started
        self._timer = WindowTimer(self._reducer.device)

    def _report(self, *, block: bool) -> None:
        """The report goes once the device has finished the window's work and the snapshot."""
        if (standing := self._unsent) is not None and self._reducer.ready(block=block):
            (timer, tallies, loss), self._unsent = self._taken, None
            value, finite = None if loss is None else float(loss), self._reducer.finite or not standing.steps
            self._link.send(Report(standing=standing, timing=timer.read(), tallies=tallies, loss=value, finite=finite))

    def _adopt(self, commit: Commit, how: w.How, outcome: Outcome) -> None:
        reducer, progress, self._outcome = self._reducer, self._clock.progress, outcome
        self._timer.suspend()
        started = time.perf_counter()
        reducer.accept(commit)
        progress.ledger, progress.tallies = outcome.ledger, outcome.tallies
        progress.window, progress.costs = outcome.report.window_size, outcome.report.step_seconds
        self._cohort.adopt(outcome.view or self._cohort.view)
        if how is w.How.MERGE:
            reducer.merge(self._model.settings.averaging.easgd_alpha)
        elif how is not w.How.KEEP:
            reducer.load()
        if how is w.How.RESTART:
            self._model.forget_optimizer_state()
            self._timer = WindowTimer(reducer.device)
            if self._clock.hand is not None:
                self._clock.hand.hand_in()
        self._timer.copy += time.perf_counter() - started
