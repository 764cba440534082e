"""A simulated rank."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import messages as m
from ..layout import lay_out
from ..ledger import LedgerState
from ..mass import MeanProducts, mass_of
from ..speed import Timing

if TYPE_CHECKING:
    from .world import Simulation

_LAYOUT = lay_out((), momentum=False)
NO_PRODUCTS = MeanProducts(0.0, 0.0, 0.0)


@dataclass
class Place:
    epoch: int = 0
    tick: int = 0
    ledger: LedgerState = field(default_factory=LedgerState)


class Rank:
    """Follows the protocol as `plugin.epoch` and `plugin.windows` do."""

    def __init__(self, world: Simulation, seat: m.Seat, host: int, cost: float) -> None:
        self.world, self.member, self.host, self.cost = world, seat.member, host, cost
        self.alive, self.stalled_at, self.poisoned, self.wants_pause = True, math.inf, False, False
        self.place = Place()
        self.taken: list[int] = []
        self.snapshot: list[int] = []
        self._busy, self._closed, self._stepping = 0.0, 0, False
        self._plan: m.Plan | None = None
        self._reported = self._blocking = False
        self._lease: deque[int] = deque()
        self._inbox: deque[Any] = deque()
        self._send(m.Describe({}) if seat.joining else m.Configure(world.scenario.settings, ""))

    def receive(self, item: Any) -> None:
        if self.alive:
            self._inbox.append(item)
            self._read()

    def _send(self, item: Any) -> None:
        self.world.from_host(self.host, m.FromRanks(((self.member, item),)))

    def _read(self) -> None:
        while self._inbox and self.alive and not self._stepping:
            self._on(self._inbox.popleft())
        if self.alive and not self._stepping and self._plan is not None:
            self._work(self._plan)

    def _on(self, item: Any) -> None:
        world = self.world
        match item:
            case m.Configured():
                self._send(m.Describe({}))
                self._send(m.Seed(_LAYOUT, item.view.members[0]))
            case m.Gathered(fresh=fresh, view=view) if fresh and view:
                self._send(m.Seed(_LAYOUT, view.members[0]))
            case m.Gathered():
                self._begin()
            case m.Plan():
                self._adopt(item)
            case m.Close(window):
                self._closed = window
            case m.Reduce():
                world.after(world.scenario.reduce_seconds, lambda: self._send(m.Staged(item.round, {}, NO_PRODUCTS)))
            case m.Commit(outcome=None):
                self.place = Place(**vars(world.place))
                self._begin()
            case m.Commit(outcome=m.Outcome() as outcome):
                self._committed(outcome, item.plans[self.member])
            case m.Abort(alone=True) | m.Released():
                world.end(self, 1)
            case m.Abort():
                self._plan = None
                self._send(m.Halted(True))
            case m.Save():
                world.saved = self.place
                self._send(m.Saved("checkpoint"))

    def _begin(self) -> None:
        place, scenario, nominal = self.place, self.world.scenario, self.world.nominal
        if place.epoch == scenario.epochs:
            self._send(m.JobDone())
            self.world.end(self, 0)
            return
        ticks, every = -(-scenario.steps // nominal), scenario.stop_every
        stop = min(ticks, (place.tick // every + 1) * every) if every else ticks
        aligned, limit = scenario.settings.pacing.align_every is not None, min(scenario.steps, stop * nominal)
        options = {"depth": scenario.depth, "lockstep": scenario.settings.sync, "aligned": aligned, "everyone": aligned}
        self._stop = stop
        self._send(m.Begin(place.epoch, scenario.steps, place.ledger, limit, stop, nominal, place.tick, **options))  # type: ignore[arg-type]

    def _adopt(self, plan: m.Plan) -> None:
        assert list(plan.lease[: len(self.taken)]) == self.taken, "a step taken ahead was dealt to another rank"
        assert len(plan.lease) >= plan.steps + plan.ahead and plan.steps >= len(self.taken), "the plan is short"
        self._plan, self._reported, self._lease = plan, False, deque(plan.lease[len(self.taken) :])

    def _work(self, plan: m.Plan) -> None:
        closed = self._closed == plan.window
        if self._reported:
            if not self._blocking and len(self.taken) < plan.ahead and not closed:
                self._step(plan)
            return
        late = bool(self.taken) and (closed or 0 < plan.seconds < self._busy)
        if len(self.taken) < plan.steps and (plan.whole or not (plan.closing or self.wants_pause or late)):
            self._step(plan)
            return
        steps, self._reported = len(self.taken), True
        self._blocking = not plan.ahead or not steps or closed or self.wants_pause
        timing = Timing(self._busy, self._busy / max(1, steps))
        finite = not (self.poisoned and steps and self.world.scenario.settings.nccl)
        mass = mass_of(steps, 1.0)
        self._send(
            m.Report(
                plan.window,
                steps,
                mass,
                timing,
                self.place.tick,
                (),
                None,
                self._blocking,
                self.wants_pause,
                finite=finite,
            )
        )
        self.snapshot, self.taken, self._busy = self.taken, [], 0.0
        self._work(plan)

    def _step(self, plan: m.Plan) -> None:
        world = self.world
        seconds = self.cost * (1 + world.scenario.noise * world.rng.uniform(-1, 1))
        self._stepping = True

        def done() -> None:
            if self.alive and self.stalled_at == math.inf:
                self.taken.append(self._lease.popleft())
                self._busy, self._stepping = self._busy + seconds, False
                done_here = len(self.taken) + (len(self.snapshot) if self._reported else 0)
                shown = min((plan.start + plan.total * done_here // plan.steps) // world.nominal, self._stop - 1)
                self.place.tick = max(self.place.tick, self._stop if plan.final and done_here >= plan.steps else shown)
                self._read()

        world.after(seconds, done)

    def _committed(self, outcome: m.Outcome, plan: m.Plan | None) -> None:
        place = self.place
        if outcome.report.members.index(self.member) in outcome.report.rejected:
            self.taken, self._busy, self.poisoned = [], 0.0, False
        place.ledger, self._plan = outcome.ledger, None
        if plan is not None:
            place.tick = max(place.tick, outcome.tick)
            self._adopt(plan)
            return
        assert not self.taken, "a segment ended while a rank was ahead of the average"
        assert outcome.tick >= place.tick, "the clock went back"
        place.tick, self.wants_pause = outcome.tick, False
        if place.ledger.done == self.world.scenario.steps:
            self.place = Place(place.epoch + 1)
        self.world.place = self.place
        self._send(m.Gather("regroup", "", regroup=True, admit=True))
