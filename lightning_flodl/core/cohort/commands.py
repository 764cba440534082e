"""What goes into the coordinator's state machine, and what it asks its shell to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..averaging.layout import Layout
from ..protocol.messages import Commit, Configure, Hello, Reduce
from ..report import WindowReport


@dataclass(slots=True)
class Arrived:
    host: int
    hello: Hello


@dataclass(slots=True)
class Received:
    host: int
    message: Any


@dataclass(slots=True)
class Lost:
    host: int
    cause: str


@dataclass(slots=True)
class Tick:
    pass


@dataclass(slots=True)
class StartAsked:
    pass


@dataclass(slots=True)
class StopAsked:
    reason: str
    text: str


Event = Arrived | Received | Lost | Tick | StartAsked | StopAsked


@dataclass(slots=True)
class Send:
    host: int
    message: Any


@dataclass(slots=True)
class Disconnect:
    host: int


@dataclass(slots=True)
class OpenJob:
    """Choose the run folder, and tell these members. `local`: rank 0 is on the coordinator's host."""

    configure: Configure
    local: bool
    members: tuple[int, ...]


@dataclass(slots=True)
class OpenRoot:
    reduce: Reduce
    layout: Layout
    hosts: tuple[int, ...]


@dataclass(slots=True)
class Committed:
    """`progress` is what a recovery file needs beside this round's average; None if there is nothing to recover."""

    commit: Commit
    layout: Layout
    progress: dict[str, Any] | None


@dataclass(slots=True)
class Record:
    report: WindowReport


@dataclass(slots=True)
class Note:
    """Something that happened to the cohort, for the log and the run record."""

    kind: str
    text: str
    rank: int = -1


@dataclass(slots=True)
class Recover:
    """No rank could save: write the last average, and tell these members where it is."""

    reason: str
    text: str
    members: tuple[int, ...]


Command = Send | Disconnect | OpenJob | OpenRoot | Committed | Record | Note | Recover
