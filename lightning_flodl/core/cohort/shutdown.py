"""Ends a run early with a save: every rank halts, one of them saves, and all are told where the checkpoint is."""

from ..protocol.messages import Abort, Released, Save
from .commands import Note, Outbox, Recover
from .membership import Roster

# Rank 0 is the natural saver, so the others wait this long for it to halt.
LEADER_SECONDS = 2.0
# A rank that has not halted by now is stuck in user code. While no other could save, it gets a step's patience.
HALT_SECONDS = 15.0


class Shutdown:
    """Leads one early end of a run: it tells the ranks to halt, picks one to save, and then releases them.

    `can_save` has an entry for each member that has halted.
    """

    def __init__(self, reason: str, text: str, roster: Roster, outbox: Outbox, now: float, patience: float) -> None:
        self._patience = patience
        self.reason = reason
        self.text = text
        self.released = False
        self.saver: int | None = None
        self.can_save: dict[int, bool] = {}
        self._roster = roster
        self._outbox = outbox
        self._since = now
        outbox.tell(roster.active, Abort(reason=reason, text=text))
        outbox.put(Note("abort", text))

    def saved(self, saver: int, path: str | None) -> None:
        self.saver = None
        self.can_save[saver] = False
        if path is not None:
            self.released = True
            self._outbox.tell(self._roster.active, Released(path))
            self._outbox.put(Note("saved", f"{self._roster.name(saver)} saved {path}"))

    def stuck(self, now: float) -> list[int]:
        roster = self._roster
        waited = now - self._since
        needed = not self.released and not any(self.can_save.values()) and waited < self._patience
        late = [member for member in roster.active if member not in self.can_save and waited > HALT_SECONDS]
        return [member for member in late if not (needed and member in roster.busy)]

    def advance(self, now: float) -> None:
        roster = self._roster
        if self.released or self.saver in roster.active:
            return
        able = [member for member in roster.active if self.can_save.get(member)]
        all_halted = all(member in self.can_save for member in roster.active)
        if able and (able[0] == roster.active[0] or all_halted or now - self._since > LEADER_SECONDS):
            self.saver = able[0]
            self._outbox.tell([self.saver], Save())
        elif all_halted:
            self.released = True
            self._outbox.put(Recover(self.reason, self.text))
