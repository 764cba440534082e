"""Defines the commands that the coordinator's state machine gives its I/O shell, and the outbox that collects them."""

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
    """Tells the shell to send a message to a host's agent."""

    host: int
    message: Message


class Disconnect(Struct):
    """Tells the shell to close its connections to a host."""

    host: int


class OpenRoot(Struct):
    """Tells the shell to prepare the root, which adds up the sums that these `hosts` send for one round.

    In a round that gives one rank's model to all, `holders` are the hosts that have that model already.
    """

    reduce: Reduce
    layout: Layout
    hosts: tuple[int, ...]
    holders: tuple[int, ...] = ()


class Committed(Struct):
    """Tells the shell that a round counts, so that it keeps the average and records the window, if there is one.

    `progress` is what a recovery file needs beside this round's average; None if there is nothing to recover.
    """

    commit: Commit
    layout: Layout
    progress: Progress | None
    causes: WindowCauses | None = None


class CloseRoot(Struct):
    """Tells the shell that no rank is in a Trainer call any more, so that it frees what the call needed."""


class Note(Struct):
    """Tells the shell of something that happened to the cohort, for the log and the run record.

    If a rank has died or left, `member` is its number. If it was the last on its host, `lost_host` is that host's name.
    """

    kind: str
    text: str
    rank: int = -1
    member: int | None = None
    lost_host: str = ""


class FileWork(Struct):
    """Passes on to the shell what a member has said about the files that a resume needs."""

    member: Member
    request: OnFile


class RecordWork(Struct):
    """Passes on to the shell what a member has sent for the run record, or its request for the fit's summary."""

    member: int
    request: ForRecord | SumUp


class Recover(Struct):
    """Tells the shell that no rank could save, so that it writes the last average and tells the cohort where it is."""

    reason: str
    text: str


# For a Configure, the shell chooses the run folder and tells the cohort.
Command = (
    Send | Disconnect | Configure | OpenRoot | CloseRoot | Committed | Note | Account | FileWork | RecordWork | Recover
)


class Outbox:
    """Collects commands from all parts of the coordinator, until the shell takes them."""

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
