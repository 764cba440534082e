"""Follows how far each rank has come in the window that is under way, for `status` and the live page."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..protocol import messages as m
from . import commands as c


class Steps(NamedTuple):
    """Counts a rank's steps in one window: those that it has taken, and those that it was asked for."""

    taken: int
    planned: int


class WindowProgress:
    """Compares the plans that the coordinator sends with the steps that the agents' heartbeats tell of.

    Nothing is decided by it, and its counts may be as old as a heartbeat.
    """

    def __init__(self) -> None:
        self._plans: dict[int, m.Plan | None] = {}
        self._heard: dict[int, tuple[int, int]] = {}

    def note_plans(self, commands: Iterable[c.Command]) -> None:
        for command in commands:
            match command:
                case c.Committed(commit):
                    # A round for other tensors than the model may come in the middle of a window.
                    self._plans = self._plans if commit.lane else dict(commit.plans)
                case c.Send(_, m.ToRanks(members, m.Plan() as plan)):
                    self._plans.update(dict.fromkeys(members, plan))

    def hear(self, steps: Mapping[int, tuple[int, int]]) -> None:
        """Take a heartbeat's `steps`: each member's window, and its steps in that."""
        self._heard.update(steps)

    def of(self, members: Iterable[int]) -> dict[int, Steps]:
        """The steps of those members that have a part in the window."""
        progress = {}
        for member in members:
            if plan := self._plans.get(member):
                window, taken = self._heard.get(member, (0, 0))
                # In `cpu_async` a rank steps on after its part, and those steps belong to the next window.
                taken = min(taken, plan.steps) if window == plan.terms.window else 0
                progress[member] = Steps(taken, plan.steps)
        return progress
