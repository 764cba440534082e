"""Runs a segment's windows on a rank, by driving the state machine in `core.training.window`.

It tells the machine what has happened, and carries out what the machine says.
"""

import math
import time
from collections.abc import Iterator

from torch import Tensor

from ...core.protocol import states
from ...core.protocol.messages import PATIENT, STEPPING, Begin, Commit, Outcome, Report, WindowEnd
from ...core.training import window as w
from ...core.training.phase import Phase
from ...rank.timer import WindowTimer
from ..loaders.sources import Source
from ..model.model import CohortModel
from .clock import Clock
from .driver import Backup, Driver

# A rank's first steps may compile, or start workers.
FIRST_STEPS = 3


class Windows:
    """Runs the windows of an epoch's segments: it yields steps, reports to the coordinator, and adopts each average.

    `window` is set while the model may differ from the average, by the steps at the positions `uncommitted`. All ranks'
    steps are in the average as far as the tick that is `committed`. `steps` counts this rank's in the epoch, and
    `outcome` is that of the last window.
    """

    outcome: Outcome
    _taken: tuple[WindowTimer, tuple[int, ...], Tensor | None, Backup | None]

    def __init__(self, model: CohortModel, source: Source, clock: Clock, driver: Driver) -> None:
        self.window: w.Window | None = None
        self.uncommitted: list[int] = []
        self.committed = 0
        self.steps = 0
        self.averaged_early = False
        self._model = model
        self._source = source
        self._clock = clock
        self._driver = driver
        self._reducer = model.reducer
        self._cohort = model.reducer.cohort
        self._link = model.reducer.cohort.link
        self._starts = model.starts
        self._timer = WindowTimer(model.reducer.device)
        self._device_lag = 0.0  # How far a GPU was behind the host at the last window's end.
        self._unsent: WindowEnd | None = None
        self._strayed = False
        self._shows_average = False
        self._behind = False
        self._due_at = math.inf
        self._position = 0
        self._waited_before = 0.0
        self._steps_before = 0
        self._handed_in = 0

    def run(self, begin: Begin) -> Iterator[w.Step]:
        """Run one segment. The caller takes each step that this yields, and calls `stepped` within it."""
        self._due_at = self._driver.due_at() if self._cohort.leads else math.inf
        self._steps_before = self.steps
        self.committed = begin.ticks.tick
        # Hooks get the average. In lockstep every step is one, and the start is all ranks' model too.
        self._shows_average = self._driver.looks_at_averages() and not begin.needs.lockstep
        self._link.send(begin)
        plan = self._link.wait(states.BEGINNING)
        window = self.window = w.Window(begin, plan, self._cohort.member, sized=self._source.sized)
        with self._starts.during_segment(), self._driver.stepping(self.stepped):
            self._strayed = not self._starts.go_ahead()
            while window.state is not w.State.ENDED:
                if (step := self._handle(window, self._next_event(window.state))) is not None:
                    yield from self._take(window, step)
        self.window = None
        self.averaged_early = window.averaged_early

    def stepped(self) -> None:
        """The optimizer has just stepped. In lockstep, the average comes before this returns."""
        window = self.window
        assert window is not None
        self.steps += 1
        self._model.steps += 1
        self.uncommitted.append(self._position)
        self._link.pulse.count_steps(window.plan.terms.window, len(self.uncommitted))
        self._source.stepped()
        self._timer.fetch += self._source.fetch_seconds
        self._timer.collectives += self._link.waited - self._waited_before
        self._handle(window, w.Stepped(self._source.exhausted))
        while window.state in (w.State.SNAPPED, w.State.WAITING):
            self._handle(window, self._next_event(window.state))

    def _take(self, window: w.Window, step: w.Step) -> Iterator[w.Step]:
        self._timer.step_begins()
        self._waited_before = self._link.waited
        activity = STEPPING if self._model.steps >= FIRST_STEPS else PATIENT
        self._position = self._source.begin_step()
        self._link.pulse.beat(activity, self._position)
        yield step
        self._link.pulse.beat(activity)
        self._timer.step_ended()
        if window.state is w.State.AVERAGED:
            self._driver.step_outlasted_window()

    def _next_event(self, state: w.State) -> w.Event:
        if state is w.State.STEPPING:
            self._link.glance()
        elif state is w.State.WAITING:
            self._timer.suspend()
            self._report(block=True)
            started = time.perf_counter()
            commit = self._reducer.wait()
            self._timer.blocked += time.perf_counter() - started
            return commit
        elif state is w.State.AHEAD:
            self._report(block=False)
            if (message := self._link.poll()) and states.AVERAGING.accepts(message):
                return message
        outgrown = self._model.outgrown
        overdue = self.steps > self._steps_before and time.monotonic() >= self._due_at
        stopping = self._driver.is_stopping()
        skip = self._driver.skips_epoch()
        can_pause = self._clock.can_pause
        return w.Ready(
            busy=self._timer.elapsed() + self._device_lag,
            closed=self._link.closed if can_pause else None,
            pause=skip or stopping or (can_pause and (overdue or outgrown or self._clock.wants_pause)),
            stopping=stopping,
            skip=skip,
            exhausted=self._source.exhausted,
            calls_collectives=Phase.LOCKSTEP in self._cohort.noted,
        )

    def _handle(self, window: w.Window, event: w.Event) -> w.Step | None:
        """Carry out what the machine answers. A step is always its last instruction, and is left to the caller."""
        for instruction in window.handle(event):
            match instruction:
                case w.Step() as step:
                    return step
                case w.Show(tick, is_exact):
                    if is_exact:
                        self._clock.go_back(tick)
                    self._clock.advance(tick)
                case w.Lease() as lease:
                    self._cohort.phase = window.phase
                    self._clock.set_grain(lease.grain)
                    self._source.lease(lease)
                case w.Snapshot(steps):
                    self._snapshot(window.plan.terms.window, steps)
                case WindowEnd() as window_end:
                    self._unsent = window_end
                case w.Adopt(commit, how, outcome):
                    self._adopt(commit, how, outcome)
                case Outcome():
                    self._cohort.phase = window.phase
        if isinstance(event, Commit):
            self._clock.averaged(self.outcome.tick)
            self._cohort.phase = Phase.TOGETHER
            # If the agent dies, so do the ranks that it started. Of the others, a host's first saves.
            self._link.saves_if_orphaned = self._cohort.is_first_on_host
            self._driver.window_ended(self.outcome.report)
            self._cohort.phase = window.phase
            self._strayed = self._behind and not self._starts.go_ahead()
        return None

    def _snapshot(self, window: int, steps: int) -> None:
        timer = self._timer
        timer.suspend()
        logged = self._driver.take_backup(window, stepped=steps > 0)
        self._taken = (timer, self._clock.hand_in(), self._driver.loss() if steps else None, logged)
        self._handed_in = steps
        self._reading = self._source.hand_in()
        started = time.perf_counter()
        if steps:
            self._model.snapshot(steps)
        timer.copy += time.perf_counter() - started
        self._timer = WindowTimer(self._reducer.device)

    def _report(self, *, block: bool) -> None:
        """The report goes once the device has finished the window's work and the snapshot."""
        if (window_end := self._unsent) is not None and self._reducer.ready(block=block):
            (timer, tallies, loss, logged) = self._taken
            self._unsent = None
            timing = timer.read()
            self._device_lag = max(0.0, timing.busy - timer.elapsed())
            report = Report(
                window_end=window_end,
                timing=timing,
                tallies=tallies,
                loss=None if loss is None else float(loss),
                finite=self._reducer.finite or not window_end.steps,
                counting=self._clock.counting(),
                backup=None if logged is None else logged.pack(self._clock.progress.epoch),
                ranges=self._reducer.ranges() if window_end.steps else (),
                strayed=self._strayed,
                start=self._reducer.start.fingerprint if self._reducer.start else 0,
                flattening=self._reducer.start.flattening_seconds if self._reducer.start else 0.0,
                reading=None if self._clock.extent.dealt else self._reading,
            )
            self._link.send(report)

    def _adopt(self, commit: Commit, how: w.How, outcome: Outcome) -> None:
        reducer = self._reducer
        progress = self._clock.progress
        self.outcome = outcome
        self._timer.suspend()
        started = time.perf_counter()
        self._starts.accept(commit, len(outcome.report.members))
        progress.ledger = outcome.ledger
        progress.tallies = outcome.tallies
        self.committed = outcome.tick
        progress.window = outcome.report.window_size
        progress.costs = outcome.report.step_seconds
        del self.uncommitted[: None if how is w.How.RESTART else self._handed_in]
        self._cohort.adopt(outcome.view or self._cohort.view)
        self._behind = self._shows_average and not outcome.ended and how in (w.How.LOAD, w.How.RESTART)
        if how is w.How.MERGE:
            self._starts.merge(commit.lead)
        elif how is not w.How.KEEP:
            goes_on = not (outcome.ended or self._behind)
            reducer.load(ahead=goes_on and self._starts.is_direct)
            if goes_on:
                self._starts.prepare()
        if how is w.How.RESTART:
            self._model.forget_optimizer_state()
            self._source.rewind(outcome.ledger)
            self._timer = WindowTimer(reducer.device)
            self._clock.hand_in()
        self._timer.copy += time.perf_counter() - started
