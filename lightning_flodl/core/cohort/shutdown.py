"""ShutdownWithSave: every rank halts, one of them saves, and all are told where the checkpoint is."""

from __future__ import annotations

from ..protocol.messages import Abort, Released, Save
from .commands import Note, Recover
from .membership import Roster

# Rank 0 is the natural saver, so the others wait this long for it to halt.
LEADER_SECONDS = 2.0
# A rank that has not halted by now is stuck in user code.
HALT_SECONDS = 15.0


class Shutdown:
    def __init__(self, reason: str, text: str, roster: Roster, now: float) -> None:
        self.reason = reason
        self.text = text
        self.released = False
        self.saver: int | None = None
        self._roster = roster
        self._since = now
        self._halted: dict[int, bool] = {}
        roster.tell(roster.active, Abort(reason, text))
        roster.commands.append(Note("abort", text))

    def halted(self, member: int, can_save: bool) -> None:
        self._halted[member] = can_save

    def saved(self, member: int, path: str | None) -> None:
        if member != self.saver:
            return
        self.saver, self._halted[member] = None, False
        if path is not None:
            self.released = True
            self._roster.tell(self._roster.active, Released(path))
            self._roster.commands.append(Note("saved", f"{self._roster.name(member)} saved {path}"))

    def stuck(self, now: float) -> list[int]:
        late = now - self._since > HALT_SECONDS
        return [member for member in self._roster.active if member not in self._halted] if late else []

    def advance(self, now: float) -> None:
        roster = self._roster
        if self.released or self.saver in roster.active:
            return
        able = [member for member in roster.active if self._halted.get(member)]
        all_halted = all(member in self._halted for member in roster.active)
        if able and (able[0] == roster.active[0] or all_halted or now - self._since > LEADER_SECONDS):
            self.saver = able[0]
            roster.tell([self.saver], Save())
        elif all_halted:
            self.released = True
            roster.commands.append(Recover(self.reason, self.text, tuple(roster.active)))
