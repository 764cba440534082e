"""The messages that each state accepts. Any other is logged, as a warning unless it may simply have come late."""

import logging
from typing import Generic, TypeGuard, TypeVar

from . import messages as m

log = logging.getLogger("lightning_flodl.protocol")
_M = TypeVar("_M", bound=m.Message)


class State(Generic[_M]):
    def __init__(self, name: str, *accepted: type[_M], late: tuple[type[m.Message], ...] = ()) -> None:
        self._name, self._accepted, self._late = name, accepted, late

    def accepts(self, message: object) -> TypeGuard[_M]:
        if isinstance(message, self._accepted):
            return True
        level = logging.DEBUG if isinstance(message, self._late) else logging.WARNING
        log.log(level, "%s did not expect %s, and ignores it", self._name, type(message).__name__)
        return False


# A rank. In every state it also accepts Close and Abort.
CONFIGURING = State("a rank that opens a Trainer call", m.Configured)
MEETING = State("a rank in a collective", m.Gathered)
ASKING = State("a rank that asks the coordinator", m.Answer)
BEGINNING = State("a rank that begins a segment", m.Plan)
STEPPING = State[m.Message]("a rank that steps")
AVERAGING = State("a rank that has handed in its snapshot", m.Commit)
REDUCING = State[m.Commit | m.Reduce]("a rank that reduces", m.Commit, m.Reduce)
IN_GROUP = State("a rank in its process group", m.Reduce)
FORMING_GROUP = State[m.Answer | m.Reduce]("a rank that forms its process group", m.Answer, m.Reduce)
FAILED = State[m.Message]("a rank that has failed", late=(m.Message,))
HALTED = State[m.Save | m.Released]("a rank that has halted", m.Save, m.Released, late=(m.Answer,))
