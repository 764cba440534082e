"""The simulated network, time and faults, and the checks."""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import random
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

from lightning_flodl.core.agent import SAVE_SECONDS
from lightning_flodl.core.cohort import commands as c
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.cohort.survival import PATIENCE
from lightning_flodl.core.coordinator import Coordinator, Event, Lost, Received, Tick
from lightning_flodl.core.options import Resilience
from lightning_flodl.core.pacing.ledger import Ledger
from lightning_flodl.core.pacing.sources import SourceLedger
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.report import WindowReport
from tests.simulator import in_step, reading
from tests.simulator.host import Host
from tests.simulator.rank import Place, Rank
from tests.simulator.scenario import TRAPS, Scenario

_TICK_SECONDS = 1.0


def check_ledger(ledger: Ledger) -> None:
    """Every position is in exactly one place."""
    state = ledger.state()
    assert len(set(state.open)) == len(state.open), "a position is held twice"
    assert state.done + len(state.open) == state.cursor <= ledger.total, "a position was lost"


def check_sources(ledger: SourceLedger) -> None:
    state, held = ledger.state(), [*ledger._returned, *itertools.chain.from_iterable(ledger._leases.values())]
    assert sorted(held) == [*state.open, *range(state.cursor, ledger._next)], "a source is held twice, or was lost"


class Simulation:
    """After `run`, `fired` counts the faults that found a victim, and `saved` is where a resume would begin.

    A run must end with every sample in the model once, or with a save. Until then, no more than ten stall timeouts
    and two heartbeat timeouts pass in which no window is committed, no rank comes or goes and no shutdown begins.
    After it, every agent and rank must end.
    """

    def __init__(self, scenario: Scenario, seed: int = 0) -> None:
        self.scenario, self.rng, self.now = scenario, random.Random(seed), 0.0
        self.nominal = sum(map(len, scenario.costs))
        self.core = Coordinator(Admission(self.nominal), "simulated", 0.0)
        self.reports: list[WindowReport] = []
        self.fired: Counter[str] = Counter()
        self.place = Place()
        self.saved: Place | None = None
        self.ranks: dict[int, Rank] = {}
        self._models: dict[int, Counter[int]] = {epoch: Counter() for epoch in range(scenario.epochs)}
        self._hosts: list[Host] = []
        self._state = (0, 0, "done", False)
        self._changed_at = 0.0
        self._rounds: dict[int, dict[int, list[int]]] = {}
        self._weight: Counter[int] = Counter()
        self._queue: list[tuple[float, int, Callable[[], Any]]] = []
        self._order = itertools.count()
        self._history: deque[Any] = deque(maxlen=30)

    def after(self, seconds: float, action: Callable[[], Any]) -> None:
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action))

    def run(self) -> Simulation:
        log, warnings = logging.getLogger("lightning_flodl"), BufferingHandler(math.inf)
        warnings.setLevel(logging.WARNING)
        log.addHandler(warnings)
        for costs in self.scenario.costs:
            self._arrive(costs)
        for time, fault in self.scenario.faults:
            self.after(time, partial(self._inject, fault))
        self._tick()
        try:
            while not self.core.over or any(host.is_up for host in self._hosts):
                self.now, _, action = heapq.heappop(self._queue)
                self._check_bound()
                action()
                assert not warnings.buffer, f"a warning was logged: {warnings.buffer[0].getMessage()}"
            self._check_end()
        except AssertionError as error:
            raise AssertionError("\n".join([f"{error}, after:", *map(repr, self._history)])) from error
        finally:
            log.removeHandler(warnings)
        return self

    @property
    def ending(self) -> str:
        shutdown = self.core.survival.shutdown
        return shutdown.reason if shutdown else "done"

    def from_host(self, host: int, message: m.Message) -> None:
        self.after(self.scenario.latency, partial(self._handle, Received(host, message)))

    def lose_line(self, host: int) -> None:
        self.after(2 * self.scenario.latency, partial(self._handle, Lost(host, "simulated")))

    def springs(self, fault: str, traps: set[str]) -> bool:
        """Whether this fault was laid among the `traps`. It then fires, once."""
        if fault not in traps:
            return False
        traps.remove(fault)
        self.fired[fault] += 1
        return True

    def _arrive(self, costs: list[float]) -> None:
        number = len(self._hosts)
        self._hosts.append(Host(self, number, costs))
        hello = m.Hello(name=f"host{number}", devices=("cpu",) * len(costs), local=number == 0)
        self._handle(Received(number, hello))

    def _tick(self) -> None:
        for host in self._hosts:
            host.tick()
        self._handle(Tick())
        self.after(_TICK_SECONDS, self._tick)

    def _check_bound(self) -> None:
        """No wait is without a bound. One that runs out removes a rank, or ends the run."""
        state = (len(self.reports), len(self.core.roster.members), self.ending, self.core.over)
        if state != self._state:
            self._state = state
            self._changed_at = self.now
        settings = self.scenario.settings
        if self.core.over:  # A host that was cut off early may never have been told the heartbeat timeout.
            bound = SAVE_SECONDS + 2 * Resilience().heartbeat_timeout
        else:
            bound = PATIENCE * settings.stall_timeout + 2 * settings.resilience.heartbeat_timeout
        assert self.now - self._changed_at < bound and len(self.reports) < 20000, "the run hangs"

    def _handle(self, event: Event) -> None:
        if not isinstance(getattr(event, "message", event), m.Beat | Tick):
            self._history.append(event)
        for command in self.core.handle(event, self.now):
            if isinstance(command, c.Send):
                self.after(self.scenario.latency, partial(self._hosts[command.host].receive, command.message))
            elif isinstance(command, c.Disconnect):
                self.after(self.scenario.latency, self._hosts[command.host].hang_up)
            elif isinstance(command, m.Configure):
                self.core.outbox.tell(self.core.roster.active, m.Configured(self.core.roster.view(), m.RunPlace()))
                self.after(0.0, partial(self._handle, Tick()))
            elif isinstance(command, c.Committed) and command.commit.outcome is not None:
                self._commit(command.commit.round, command.commit.outcome)
            elif isinstance(command, c.Recover):
                self.saved = self.place
                self.core.outbox.tell(self.core.roster.active, m.Released(None))
                self.after(0.0, partial(self._handle, Tick()))
        job, roster = self.core.job, self.core.roster
        assert len(set(roster.active)) == len(roster.active) and roster.members.keys() >= set(roster.active)
        if job is not None and job.segment is not None and not self.scenario.settings.slices:
            (check_sources if self.scenario.sources else check_ledger)(job.segment.ledger)

    def contribute(self, reduce: m.Reduce, members: Iterable[int]) -> None:
        """A relay or a rank carries out its part in a round."""
        for member in () if reduce.seed else reduce.weights.keys() & members:
            self._rounds.setdefault(reduce.round, {})[member] = self.ranks[member].samples_in_snapshot()
            self._weight[reduce.round] += reduce.weights[member].parameters

    def _commit(self, number: int, outcome: m.Outcome) -> None:
        self.reports.append(outcome.report)
        model, ledger = self._models[outcome.report.epoch], outcome.ledger
        if number:
            assert math.isclose(self._weight[number], 1.0), "the accepted weights do not sum to one"
            assert self._rounds[number].keys() <= set(outcome.report.members), "a lost rank is in the average"
            model.update(itertools.chain.from_iterable(self._rounds[number].values()))
        if self.scenario.sources:
            assert model == Counter(reading.committed(self.scenario.sources, ledger)), "the offsets are wrong"
            assert model.total() == ledger.samples, "the account is wrong"
            return
        if self.scenario.settings.slices:
            assert model == Counter(in_step.committed_samples(ledger)), "a sample is in the model twice, or not at all"
            return
        assert model.total() == len(model) == ledger.done, "a position is in the model twice, or not at all"
        assert not model.keys() & set(ledger.open) and max(model, default=-1) < ledger.cursor, "the ledger is wrong"

    def _check_end(self) -> None:
        if self.core.phase == "done":
            everything = Counter(range(self.scenario.steps * (in_step.BATCH if self.scenario.settings.slices else 1)))
            assert all(model == everything for model in self._models.values()), "the run finished with work undone"
        else:
            assert self.fired and self.saved is not None, "the run failed without a fault, or without a save"
        if self.ending == "stall":
            assert any(fault in TRAPS for fault in self.fired), "a stall was declared, and nothing was stuck"

    def _inject(self, fault: str) -> None:
        victims = [rank for rank in self.ranks.values() if rank.runs and rank.host.is_connected]
        if not victims or self.core.over:
            return
        settings = self.scenario.settings
        rank = victims[0] if fault == "stuck_saving" else self.rng.choice(victims)
        if fault in ("stop", "stuck_halted", "stuck_saving"):
            self._handle(m.Stop("stop", "simulated"))
        if fault == "unfinished_round" and not settings.nccl:
            rank.host.traps.add(fault)
            return
        if fault in TRAPS:
            rank.traps.add(fault)
            return
        self.fired[fault] += 1
        match fault:
            case "kill":
                rank.exit(-signal.SIGKILL, noticed_after=self.rng.uniform(0, 0.05))
            case "host":
                rank.host.end()
            case "silence":
                rank.host.is_connected = False
            case "join":
                self._arrive([0.01] * self.rng.randint(1, 2))
            case "leave":
                rank.host.leave()
            case "nan":
                rank.poisoned = True
            case "slow":
                rank.cost *= 4
            case "pause":
                rank.wants_pause = True
            case "freeze":
                rank.hold(math.inf, stopped=True)
            case "brief_freeze":
                rank.hold(settings.resilience.heartbeat_timeout - _TICK_SECONDS, stopped=True)
            case "brief_gil":
                rank.hold(settings.stall_timeout - _TICK_SECONDS)
