"""The simulated hosts, network and time, and the checks."""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

from lightning_flodl.core.cohort import commands as c
from lightning_flodl.core.cohort.membership import Admission
from lightning_flodl.core.coordinator import Coordinator, Event, Lost, Received, Tick
from lightning_flodl.core.pacing.ledger import Ledger
from lightning_flodl.core.pacing.sources import SourceLedger
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.core.report import WindowReport
from tests.simulator import reading
from tests.simulator.rank import Place, Rank, staged
from tests.simulator.scenario import Scenario

_BEAT_SECONDS = 1.0


def check_ledger(ledger: Ledger) -> None:
    """Every position is in exactly one place."""
    state = ledger.state()
    assert len(set(state.open)) == len(state.open), "a position is held twice"
    assert state.done + len(state.open) == state.cursor <= ledger.total, "a position was lost"


def check_sources(ledger: SourceLedger) -> None:
    state, held = ledger.state(), [*ledger._returned, *itertools.chain.from_iterable(ledger._leases.values())]
    assert sorted(held) == [*state.open, *range(state.cursor, ledger._next)], "a source is held twice, or was lost"


class Simulation:
    """After `run`, `fired` counts the faults that found a victim, and `saved` is where a resume would begin."""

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
        self._costs = dict(enumerate(scenario.costs))
        self._silent: set[int] = set()
        self._rounds: dict[int, dict[int, list[int]]] = {}
        self._following: dict[int, tuple[m.Reduce | None, set[int]]] = {}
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
        for host in self._costs:
            self._arrive(host)
        for time, fault in self.scenario.faults:
            self.after(time, partial(self._inject, fault))
        self._beat()
        try:
            while not self.core.over:
                self.now, _, action = heapq.heappop(self._queue)
                assert self.now < 300 and len(self.reports) < 20000, "the run hangs"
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

    def from_host(self, host: int, message: Any) -> None:
        if host not in self._silent:
            self.after(self.scenario.latency, partial(self._handle, Received(host, message)))

    def end(self, rank: Rank, code: int) -> None:
        rank.alive = False
        self.from_host(rank.host, m.Exited(member=rank.member, cause="simulated", code=code))

    def _arrive(self, host: int) -> None:
        self._handle(
            Received(host, m.Hello(name=f"host{host}", devices=("cpu",) * len(self._costs[host]), local=host == 0))
        )

    def _beat(self) -> None:
        for host in self.core.roster.hosts:
            stalled = [r for r in self.ranks.values() if r.host == host and r.alive and r.stalled_at < self.now]
            self.from_host(host, m.Beat(pulses={r.member: (m.STEPPING, self.now - r.stalled_at) for r in stalled}))
        self._handle(Tick())
        self.after(_BEAT_SECONDS, self._beat)

    def _handle(self, event: Event) -> None:
        self._history.append(event)
        for command in self.core.handle(event, self.now):
            if isinstance(command, c.Send):
                self.after(self.scenario.latency, partial(self._on_host, command.host, command.message))
            elif isinstance(command, m.Configure):
                self.core.outbox.tell(self.core.roster.active, m.Configured(self.core.roster.view(), m.RunPlace()))
                self.after(0.0, partial(self._handle, Tick()))
            elif isinstance(command, c.Committed) and command.commit.outcome is not None:
                self._commit(command.commit.round, command.commit.outcome)
            elif isinstance(command, c.Recover):
                self.saved = self.place
                for member in self.core.roster.active:
                    self.after(0.0, partial(self.ranks[member].receive, m.Released(None)))
        job, roster = self.core.job, self.core.roster
        assert len(set(roster.active)) == len(roster.active) and roster.members.keys() >= set(roster.active)
        if job is not None and job.segment is not None:
            (check_sources if self.scenario.sources else check_ledger)(job.segment.ledger)

    def contribute(self, reduce: m.Reduce, members: Iterable[int]) -> None:
        """A relay or a rank carries out its part in a round."""
        for member in () if reduce.seed else reduce.weights.keys() & members:
            self._rounds.setdefault(reduce.round, {})[member] = self.ranks[member].samples_in_snapshot()
            self._weight[reduce.round] += reduce.weights[member].parameters

    def reported(self, rank: Rank) -> None:
        reduce, unreported = self._following.get(rank.host, (None, set()))
        unreported.discard(rank.member)
        if reduce and not unreported:
            self._on_host(rank.host, reduce)

    def _on_host(self, host: int, message: Any) -> None:
        if host in self._silent:
            return
        match message:
            case m.Seat(member=member, slot=slot):
                kind = reading.ReadingRank if self.scenario.sources else Rank
                self.ranks[member] = kind(self, message, host, self._costs[host][slot])
            case m.ToRanks(members, item):
                for member in members:
                    self.ranks[member].receive(item)
            case m.Commit(following=following):
                self._following[host] = (None if self.scenario.settings.nccl else following, set(message.plans))
                for member in message.plans:
                    self.ranks[member].receive(message)
            case m.Evict(member):
                self.ranks[member].alive = False
            case m.Reduce(round=number, weights=weights):
                self._following.pop(host, None)
                self.contribute(message, weights)
                spoiled = tuple(member for member in weights if self.ranks[member].poisoned and not message.seed)
                answer = m.Spoiled(number, spoiled) if spoiled else staged(message)
                self.after(self.scenario.reduce_seconds, partial(self.from_host, host, answer))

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
        assert model.total() == len(model) == ledger.done, "a position is in the model twice, or not at all"
        assert not model.keys() & set(ledger.open) and max(model, default=-1) < ledger.cursor, "the ledger is wrong"

    def _check_end(self) -> None:
        if self.core.phase == "done":
            everything = Counter(range(self.scenario.steps))
            assert all(model == everything for model in self._models.values()), "the run finished with work undone"
        else:
            assert self.fired and self.saved is not None, "the run failed without a fault, or without a save"

    def _inject(self, fault: str) -> None:
        living = [rank for rank in self.ranks.values() if rank.alive and rank.host not in self._silent]
        if not living:
            return
        rank = self.rng.choice(living)
        self.fired[fault] += 1
        if fault == "kill":
            self.end(rank, -9)
            if self.rng.random() < 0.5:
                self.from_host(rank.host, m.Vacancy(0))
        elif fault in ("host", "silence"):
            self._silent.add(rank.host)
            if fault == "host":
                self.after(2 * self.scenario.latency, partial(self._handle, Lost(rank.host, "simulated")))
        elif fault == "join":
            self._costs[host := len(self._costs)] = [0.01] * self.rng.randint(1, 2)
            self._arrive(host)
        elif fault == "leave":
            self.from_host(rank.host, m.Leave())
        elif fault == "stop":
            self._handle(m.Stop("stop", "simulated"))
        else:
            changes = {"nan": ("poisoned", True), "slow": ("cost", 4 * rank.cost), "pause": ("wants_pause", True)}
            setattr(rank, *changes.get(fault, ("stalled_at", self.now)))
