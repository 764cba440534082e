"""A simulated rank."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lightning_flodl.core.agent import Sighting
from lightning_flodl.core.averaging.layout import lay_out
from lightning_flodl.core.averaging.mass import MeanProducts
from lightning_flodl.core.pacing.ledger import LedgerState, Reading
from lightning_flodl.core.pacing.speed import Timing
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.training import marks, window as w
from lightning_flodl.core.training.round_steps import GRAINS, Scale

if TYPE_CHECKING:
    from tests.simulator.host import Host
    from tests.simulator.world import Simulation

_LAYOUT = lay_out((), momentum=False)


def staged(reduce: m.Reduce) -> m.Staged:
    return m.Staged(round=reduce.round, ranks={}, mean=MeanProducts(0.0, 0.0, 0.0))


@dataclass
class Place:
    epoch: int = 0
    tick: int = 0
    ledger: LedgerState = field(default_factory=LedgerState)


class Rank:
    """Drives the same `Window` as a real rank. `traps` names the faults that it will run into when it gets there."""

    sized, exhausted = True, False

    def __init__(self, world: Simulation, seat: m.Seat, host: Host, cost: float) -> None:
        self.world, self.member, self.host, self.cost = world, seat.member, host, cost
        self.poisoned = False
        self.wants_pause = False
        self.traps: set[str] = set()
        self._exit_code: int | None = None
        self._beats = 0
        self._counted = (0, 0)
        self._stopped = False
        self._held_in: int | None = None  # While it does not run, the activity that its pulse last showed.
        self._put_off: list[Callable[[], None]] = []
        self.place = Place()
        self.taken: list[int] = []
        self.snapshot: list[int] = []
        self._busy, self._closed, self._stepping = 0.0, None, False
        self._grain = GRAINS[0]
        self._epoch, self._shown, self.shown = -1, 0, []
        self._window: w.Window | None = None
        self._prepared, self._blocked, self._free_at = False, 0.0, 0.0
        self._following: m.Reduce | None = None
        self._lease: deque[int] = deque()
        self._inbox: deque[Any] = deque()

    @property
    def alive(self) -> bool:
        return self._exit_code is None

    @property
    def runs(self) -> bool:
        return self.alive and self._held_in is None

    def sight(self) -> Sighting:
        """What the agent's shell would see."""
        if not self.alive:
            return Sighting(ending=("simulated", self._exit_code))
        if self.runs and not self._stepping:
            self._beats += 1  # A wait beats at every slice.
        return Sighting(stopped=self._stopped, beats=self._beats, activity=self._activity(), steps=self._counted)

    def exit(self, code: int, noticed_after: float = 0.0) -> None:
        if self.alive:
            self._exit_code = code
            self.world.after(noticed_after, self.host.tick)

    def hold(self, seconds: float, *, stopped: bool = False) -> None:
        """Keep it from running. Its process is either `stopped`, or seems to run."""
        self._held_in = self._activity()
        self._stopped = stopped
        if seconds < math.inf:
            self.world.after(seconds, self._wake)

    def prepare(self) -> None:
        if self.alive and not self._prepared:
            self._prepared = True
            self._send(m.Prepared())

    def receive(self, item: Any) -> None:
        if self.alive:
            self._inbox.append(item)
            self._read()

    def _send(self, item: Any) -> None:
        self._once_it_runs(lambda: self.host.from_rank(self.member, item))

    def _activity(self) -> int:
        if self._held_in is not None:
            return self._held_in
        return m.STEPPING if self._stepping else m.WAITING

    def _once_it_runs(self, action: Callable[[], None]) -> None:
        if self.runs:
            action()
        else:
            self._put_off.append(action)

    def _wake(self) -> None:
        self._held_in = None
        self._stopped = False
        actions, self._put_off = self._put_off, []
        for action in actions:
            self._once_it_runs(action)
        self._read()

    def _may_get_stuck(self, fault: str, activity: int) -> None:
        if self.runs and self.world.springs(fault, self.traps):
            self._held_in = activity

    def _read(self) -> None:
        while self._inbox and self.runs and not self._stepping:
            self._on(self._inbox.popleft())
        while self.runs and not self._stepping and self._window and self._window.state is not w.State.WAITING:
            self._drive(w.Ready(busy=self._busy, closed=self._closed, pause=self.wants_pause, exhausted=self.exhausted))
        if not self._stepping:
            self._may_get_stuck("stuck_waiting", m.WAITING)

    def _on(self, item: Any) -> None:
        world = self.world
        match item:
            case m.Welcome(seat=seat):
                self._send(m.Describe({}) if seat.joining else m.Configure(world.scenario.settings, ""))
            case m.Configured():
                self._send(m.Describe({}))
                self._send(m.Seed(_LAYOUT, item.view.members[0]))
            case m.Gathered(asking=asking) if asking:
                for member in asking if item.view.members[0] == self.member else ():
                    world.after(world.scenario.reduce_seconds, world.ranks[member].prepare)
                self._on(replace(item, asking=()))
            case m.Gathered(fresh=fresh, view=view) if fresh and view:
                self._send(m.Seed(_LAYOUT, view.members[0]))
            case m.Gathered():
                self._begin()
            case m.Plan():
                self._window = w.Window(self._begun, item, self.member, sized=self.sized)
            case m.Close():
                self._closed = item
            case m.Reduce():
                world.contribute(item, [self.member])
                if not world.springs("unfinished_round", self.traps):
                    world.after(world.scenario.reduce_seconds, lambda: self._send(staged(item)))
            case m.Commit(outcome=None):
                self.place = Place(**vars(world.place))
                self._begin()
            case m.Commit():
                self._blocked += world.now - self._free_at
                self._following = item.following if world.scenario.settings.nccl else None
                self._drive(item)
            case m.Abort(alone=True) | m.Released():
                self.exit(1)
            case m.Abort():
                self._window = None
                self._send(m.Halted(True))
                self._may_get_stuck("stuck_halted", m.WAITING)
            case m.Save():
                self._may_get_stuck("stuck_saving", m.PATIENT)
                self._once_it_runs(self._save)

    def _save(self) -> None:
        self.world.saved = self.place
        self._send(m.Saved("checkpoint"))

    def _begin(self) -> None:
        place, scenario, nominal = self.place, self.world.scenario, self.world.nominal
        if place.epoch == scenario.epochs:
            self._send(m.JobDone())
            self.exit(0)
            return
        steps, every = self._extent(), scenario.stop_every
        ticks = -(-steps // nominal) if self.sized else steps
        stop = min(ticks, (place.tick // every + 1) * every) if every else ticks
        aligned, limit = scenario.settings.pacing.align_every is not None, min(steps, stop * nominal)
        self._stop, self._shown = stop, self._shown if place.epoch == self._epoch else place.tick
        self._epoch, self._shown = place.epoch, marks.after_average(self._shown, self._marks(place.tick), place.tick)
        needs = {"lockstep": scenario.settings.sync, "aligned": aligned, "ends_epoch": stop == ticks}
        needs |= {"last_step": aligned or stop == ticks, "extrapolates": scenario.settings.extrapolates(adaptive=False)}
        self._begun = m.Begin(
            stretch=m.Stretch(epoch=place.epoch, total=scenario.steps, ledger=place.ledger, limit=limit),
            ticks=m.Ticks(nominal=nominal, tick=place.tick, stop=stop, global_step=place.tick),
            needs=m.Needs(prefetch=scenario.depth, counting=self._counting(), **needs),
            pace=m.Pace(),
        )
        self._begun = self._announce(self._begun)
        self._send(self._begun)

    def samples_in_snapshot(self) -> list[int]:
        return list(self.snapshot)

    def _extent(self) -> float:
        return self.world.scenario.steps

    def _announce(self, begin: m.Begin) -> m.Begin:
        return begin

    def _take_lease(self, lease: w.Lease) -> None:
        plan = self._window.plan
        assert list(plan.lease[: len(self.taken)]) == self.taken, "a step taken ahead went to another rank"
        assert len(plan.lease) >= plan.steps + plan.ahead, "the lease is short"
        assert plan.steps >= len(self.taken), "the plan is short"
        self._lease = deque(lease.positions)

    def _take(self) -> Any:
        return self._lease.popleft()

    def _hand_in(self) -> Reading | None:
        return None

    def _restart(self) -> None:
        pass

    def _is_complete(self, outcome: m.Outcome) -> bool:
        return self.place.ledger.done == self.world.scenario.steps

    def _drive(self, event: w.Event) -> None:
        for instruction in self._window.handle(event):
            match instruction:
                case w.Lease() as lease:
                    self._grain = lease.grain
                    self._take_lease(lease)
                case w.Step() as step:
                    self._step(step)
                case w.Show(tick, is_exact):
                    self.place.tick = tick if is_exact else max(self.place.tick, tick)
                case w.Snapshot(steps):
                    assert steps == len(self.taken)
                    self._timing, self._reading = Timing(self._busy, self._busy / max(1, steps)), self._hand_in()
                    self._timing.blocked, self._blocked = self._blocked, 0.0
                    self.snapshot, self.taken, self._busy = self.taken, [], 0.0
                case m.WindowEnd() as window_end:
                    finite = not (self.poisoned and window_end.steps and self.world.scenario.settings.nccl)
                    report = m.Report(window_end=window_end, timing=self._timing, finite=finite, reading=self._reading)
                    self._send(replace(report, counting=self._counting()))
                    if self._following:
                        self._on(self._following)
                case w.Adopt(_, how, outcome):
                    self.place.ledger = outcome.ledger
                    self._shown = marks.after_average(self._shown, self._marks(outcome.tick), outcome.tick)
                    if how is w.How.RESTART:
                        self.taken, self._busy, self.poisoned = [], 0.0, False
                        self._restart()
                case m.Outcome() as outcome:
                    self._end_segment(outcome)

    def _marks(self, until: int) -> list[int]:
        noted = marks.upcoming(self.world.scenario.marks, self._shown, self._stop)
        return marks.with_round_steps(noted, Scale(), self._grain, self._shown, max(until, self._shown) + 2, self._stop)

    def _counting(self) -> m.Counting:
        noted = marks.upcoming(self.world.scenario.marks, self._shown, self._stop)
        return m.Counting(shown=self._shown, marks=tuple(mark for mark in noted if mark > self._shown))

    def _step_seconds(self) -> float:
        return self.cost

    def _step(self, step: w.Step) -> None:
        world = self.world
        seconds = self._step_seconds() * (1 + world.scenario.noise * world.rng.uniform(-1, 1))
        self._stepping = True
        self._beats += 1
        self._may_get_stuck("stuck_stepping", m.STEPPING)

        def done() -> None:
            self.taken.append(self._take())
            is_ahead = self._window.state is w.State.AHEAD
            self._counted = (self._window.plan.terms.window, len(self.taken) + is_ahead * len(self.snapshot))
            self._busy, self._stepping, self._free_at = self._busy + seconds, False, world.now
            to_show = self._marks(max(step.tick, step.end))
            before, self._shown = self._shown, marks.after_step(self._shown, to_show, step, self._stop)
            self.shown.append((before, self._shown, step.tick))
            self._drive(w.Stepped(self.exhausted))
            self._read()

        world.after(seconds, lambda: self._once_it_runs(done))

    def _end_segment(self, outcome: m.Outcome) -> None:
        assert not self.taken, "a segment ended while a rank was ahead of the average"
        assert outcome.tick == self.place.tick, "the clock went back"
        self._window, self.wants_pause = None, False
        if self._is_complete(outcome):
            self.place = Place(self.place.epoch + 1)
        self.world.place = self.place
        self._may_get_stuck("stuck_between_segments", m.PATIENT)
        self._send(m.Gather(tag="regroup", site="", regroup=True, admit=True))
