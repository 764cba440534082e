"""What the coordinator's state machine asks its shell to do, and the outbox in which its parts leave that."""

from collections.abc import Iterable

from ..averaging.layout import Layout
from ..protocol.messages import (
    Account,
    Commit,
    Configure,
    ForRecord,
    Message,
    OnFile,
    Progress,
    Reduce,
    Struct,
    SumUp,
    ToRanks,
)
from ..report import WindowCauses
from .membership import Member, Roster


class Send(Struct):
    host: int
    message: Message


class Disconnect(Struct):
    host: int


class OpenRoot(Struct):
    """`holders` are the hosts that have a seed already."""

    reduce: Reduce
    layout: Layout
    hosts: tuple[int, ...]
    holders: tuple[int, ...] = ()


class Committed(Struct):
    """`progress` is what a recovery file needs beside this round's average; None if there is nothing to recover."""

    commit: Commit
    layout: Layout
    progress: Progress | None
    causes: WindowCauses | None = None


class CloseRoot(Struct):
    """No rank is in a Trainer call any more."""


class Note(Struct):
    """Something that happened to the cohort, for the log and the run record."""

    kind: str
    text: str
    rank: int = -1


class FileWork(Struct):
    member: Member
    request: OnFile


class RecordWork(Struct):
    member: int
    request: ForRecord | SumUp


class Recover(Struct):
    """No rank could save: write the last average, and tell the cohort where it is."""

    reason: str
    text: str


# For a Configure, the shell chooses the run folder and tells the cohort.
Command = (
    Send | Disconnect | Configure | OpenRoot | CloseRoot | Committed | Note | Account | FileWork | RecordWork | Recover
)


class Outbox:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._commands: list[Command] = []

    def put(self, *commands: Command) -> None:
        self._commands += commands

    def tell(self, members: Iterable[int], item: Message) -> None:
        self.put(*[Send(host, ToRanks(tuple(group), item)) for host, group in self._roster.by_host(members).items()])

    def take(self) -> list[Command]:
        commands = self._commands
        self._commands = []
        return commands
