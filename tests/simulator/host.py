"""A simulated host: the real agent, with stand-ins for its shell and its relay."""

from __future__ import annotations

import signal
from functools import partial
from typing import TYPE_CHECKING

from lightning_flodl.core.agent import Act, Agent, Instruction, Signal, ToRank
from lightning_flodl.core.protocol import messages as m
from tests.simulator.in_step import EqualRank, SlicingRank
from tests.simulator.rank import Rank, staged
from tests.simulator.reading import ReadingRank

if TYPE_CHECKING:
    from tests.simulator.world import Simulation

_KINDS = {"equal": EqualRank, "samples": SlicingRank}


class Host:
    """While it `is_up` its agent runs, also if the network has gone silent. `traps` are faults laid for its relay."""

    def __init__(self, world: Simulation, number: int, costs: list[float]) -> None:
        self.is_up = True
        self.is_connected = True
        self.traps: set[str] = set()
        self._world = world
        self._number = number
        self._costs = costs
        self._agent: Agent | None = None
        self._is_leaving = False
        self._is_carrying_out = False

    def receive(self, message: m.Message) -> None:
        if not self.is_connected:
            return
        if isinstance(message, m.Admitted):
            children = [True] * len(self._costs)
            address = "far" if self._number else ""
            restarts = self._world.scenario.restarts
            self._agent = Agent(message, children, self._world.now, vital=False, address=address, restarts=restarts)
        else:
            self._agent.from_coordinator(message, self._world.now)
            self._carry_out()

    def from_rank(self, member: int, message: m.Message) -> None:
        if self.is_up:
            self._agent.from_rank(b"%d" % member, message)
            self._carry_out()

    def tick(self) -> None:
        if self.is_up and self._agent:
            sightings = {member: self._world.ranks[member].sight() for member in self._agent.ranks}
            self._agent.tick(sightings, self._world.now, leave=self._is_leaving, abandoned=self._is_leaving)
            self._carry_out()

    def leave(self) -> None:
        self._is_leaving = True
        self.tick()

    def hang_up(self) -> None:
        """The coordinator has closed the line."""
        if self.is_connected:
            self.is_connected = False
            self._agent.lose_coordinator("simulated", self._world.now)
            self._carry_out()

    def end(self) -> None:
        """The agent's process ends, and its ranks die with it."""
        if self.is_connected:
            self._world.lose_line(self._number)
        self.is_up = False
        self.is_connected = False
        for member in self._agent.ranks:
            self._world.ranks[member].exit(-signal.SIGKILL)

    def _send(self, message: m.Message) -> None:
        if self.is_connected:
            self._world.from_host(self._number, message)

    def _carry_out(self) -> None:
        if self._is_carrying_out:  # A rank has answered at once, and what follows from that waits its turn.
            return
        self._is_carrying_out = True
        while self._agent.instructions:
            self._obey(self._agent.instructions.popleft())
        self._is_carrying_out = False
        if self._agent.over:
            self.end()

    def _obey(self, instruction: Instruction) -> None:
        world = self._world
        match instruction:
            case ToRank(peer, message):
                world.ranks[int(peer)].receive(message)
            case m.Reduce():
                self._reduce(instruction)
            case m.Message():
                self._send(instruction)
            case Act(member, m.Seat(slot=slot) as seat):
                kind = ReadingRank if world.scenario.sources else _KINDS.get(world.scenario.settings.pacing.deal, Rank)
                world.ranks[member] = kind(world, seat, self, self._costs[slot])
                self.from_rank(member, m.Attach(slot, member, m.Handle(0, 0), b""))
            case Act(member, Signal.KILL):
                world.ranks[member].exit(-signal.SIGKILL)
            case Act(_, m.Exited() as exited):
                self._send(exited)

    def _reduce(self, reduce: m.Reduce) -> None:
        world = self._world
        if not reduce.weights.keys() <= self._agent.ranks.keys() or world.springs("unfinished_round", self.traps):
            return
        world.contribute(reduce, reduce.weights)
        spoiled = tuple(member for member in reduce.weights if world.ranks[member].poisoned and not reduce.seed)
        answer = m.Spoiled(reduce.round, spoiled) if spoiled else staged(reduce)
        world.after(world.scenario.reduce_seconds, partial(self._send, answer))
