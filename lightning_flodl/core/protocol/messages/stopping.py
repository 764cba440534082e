"""The messages that end a run early, and have one rank save it."""

from .base import Message


class Stop(Message):
    reason: str
    text: str


class Fail(Message, kw_only=True):
    """With `machine`, only this rank is lost. Otherwise the run ends, for `reason`.

    It is `lasting` if a restart would meet it again, though the reason is usually that of a machine.
    """

    text: str
    machine: bool = False
    reason: str = "exception"
    position: int = -1
    lasting: bool = False


class Abort(Message, kw_only=True):
    """With `alone` no coordinator will answer, and `save` says whether this rank writes a checkpoint."""

    reason: str
    text: str
    alone: bool = False
    save: bool = False


class Halted(Message):
    can_save: bool


class Save(Message):
    pass


class Saved(Message):
    path: str | None


class Released(Message):
    path: str | None
