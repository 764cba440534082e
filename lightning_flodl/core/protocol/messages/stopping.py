"""The messages that end a run early, and have one rank save it."""

from .base import Message


class Stop(Message):
    """Asks the coordinator to save the run and end it."""

    reason: str
    text: str


class Fail(Message, kw_only=True):
    """Tells the coordinator that a rank or an agent has failed.

    With `machine`, only this rank is lost. Otherwise the run ends, for `reason`. The failure is `lasting` if a restart
    would meet it again, even though its `reason` usually points to a machine.
    """

    text: str
    machine: bool = False
    reason: str = "exception"
    position: int = -1
    lasting: bool = False


class Abort(Message, kw_only=True):
    """Tells a rank to halt.

    With `alone` no coordinator will answer, and `save` says whether this rank writes a checkpoint.
    """

    reason: str
    text: str
    alone: bool = False
    save: bool = False


class Halted(Message):
    """Answers Abort: the rank has halted, and says whether it could write a checkpoint."""

    can_save: bool


class Save(Message):
    """Tells one halted rank to write the checkpoint."""


class Saved(Message):
    """Answers Save with the checkpoint's path, or with None if the rank could not write it."""

    path: str | None


class Released(Message):
    """Tells the halted ranks that the shutdown is over, and where the checkpoint is, if there is one."""

    path: str | None
