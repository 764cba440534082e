"""Keeps the list of a run's hosts and ranks, and the rule that says when enough have come to start."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from ..errors import UsageError
from ..protocol.messages import Hello, Request, Struct, View

START_RULES = ("auto", "manual", "hybrid")
OWN_HOST = ""  # Stands for the coordinator's host among the expected ones.


@dataclass(frozen=True)
class Admission:
    """Decides how long the coordinator waits for hosts to join, and when training starts.

    The `expected` hosts, those of a cluster file, are waited for as `target_ranks` are. Each host that is admitted gets
    the `overrides`, which are the words of `--set`.
    """

    min_ranks: int = 1
    target_ranks: int | None = None
    timeout: float = 300.0
    start: str = "auto"
    expected: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.target_ranks is not None and self.start == "manual":
            raise UsageError(
                f"--target-ranks {self.target_ranks} conflicts with --start manual, which never starts by itself. "
                "Leave it out, or use --start hybrid."
            )
        if self.target_ranks is not None and self.target_ranks < self.min_ranks:
            raise UsageError(
                f"--target-ranks {self.target_ranks} is below --min-ranks {self.min_ranks}: raise it, or leave it out."
            )

    def phase(self, ranks: int, names: Iterable[str], waited: float, asked: bool) -> str:
        """One of waiting, staging, forming and failed."""
        late = waited >= self.timeout
        if ranks < self.min_ranks:
            return "failed" if late else "waiting"
        if asked:
            return "forming"
        if self.start == "manual":
            return "staging"
        complete = set(self.expected) <= set(names)
        if self.target_ranks is None:
            reached = complete and self.start == "auto"
        else:
            reached = complete and ranks >= self.target_ranks
        if reached or late:
            return "forming"
        return "staging" if self.start == "hybrid" else "waiting"


@dataclass
class Host:
    """Holds what the coordinator knows of one machine.

    `vacant` slots wait for a seat: all of a late host's, or one whose rank is to be restarted.
    """

    id: int
    name: str
    hello: Hello
    heard: float
    vacant: list[int]


class Member(Struct):
    """Identifies one rank's process by a number that never changes, with its host and its slot there."""

    id: int
    host: int
    slot: int


class Stage(Enum):
    """How far a member has come. Those that the run begins with are TRAINING from the start."""

    STARTING = "runs the script up to the fit, alone"
    ASKING = "matches the cohort, and wants the optimizers' state"
    SERVED = "is being sent that state"
    READY = "has it, and waits to be admitted"
    FRESH = "is in the cohort, and has yet to get the model"
    TRAINING = "is in the cohort"
    GONE = "has finished, has left or is lost"


# The stages to which a member may move from each. One that has been SERVED is ASKING again if a rank is lost, since
# that may have been the sender.
MOVES = {
    Stage.STARTING: {Stage.ASKING, Stage.GONE},
    Stage.ASKING: {Stage.SERVED, Stage.READY, Stage.GONE},
    Stage.SERVED: {Stage.ASKING, Stage.READY, Stage.GONE},
    Stage.READY: {Stage.FRESH, Stage.GONE},
    Stage.FRESH: {Stage.TRAINING, Stage.GONE},
    Stage.TRAINING: {Stage.GONE},
    Stage.GONE: set(),
}
JOINING = (Stage.STARTING, Stage.ASKING, Stage.SERVED, Stage.READY)


@dataclass
class Roster:
    """Lists the run's hosts and members, and the stage that each member is at.

    `active` is the cohort in rank order, which started with `first_size` ranks. Of those, the `busy` members are inside
    a job, the `leaving` ones have been told to go, and those with `requests` wait in a meeting.
    """

    hosts: dict[int, Host] = field(default_factory=dict)
    members: dict[int, Member] = field(default_factory=dict)
    active: list[int] = field(default_factory=list)
    leaving: set[int] = field(default_factory=set)
    busy: set[int] = field(default_factory=set)
    requests: dict[int, Request] = field(default_factory=dict)
    first_size: int = 0
    _next_member: int = 0
    # The stages of the few members that are neither TRAINING nor GONE.
    _arriving: dict[int, Stage] = field(default_factory=dict)

    @property
    def slots(self) -> int:
        return sum(len(host.hello.devices) for host in self.hosts.values())

    def add_host(self, host: int, hello: Hello, now: float) -> Host:
        taken = {known.name for known in self.hosts.values()}
        name = "".join(each if each.isprintable() else "?" for each in hello.name)
        name = f"{name}-{host}" if name in taken else name
        self.hosts[host] = Host(host, name, hello, now, list(range(len(hello.devices))))
        return self.hosts[host]

    def add_member(self, host: Host, *, is_late: bool = False) -> Member:
        member = self.members[self._next_member] = Member(self._next_member, host.id, host.vacant.pop(0))
        self._next_member += 1
        if is_late:
            self._arriving[member.id] = Stage.STARTING
        else:
            self.active.append(member.id)
        return member

    def stage_of(self, member: int) -> Stage:
        return self._arriving.get(member, Stage.TRAINING if member in self.members else Stage.GONE)

    def at(self, *stages: Stage) -> list[int]:
        """The members that are at one of these stages on their way in, in the order of their arrival."""
        return [member for member, stage in self._arriving.items() if stage in stages]

    @property
    def joining(self) -> list[int]:
        return self.at(*JOINING)

    @property
    def fresh(self) -> set[int]:
        return set(self.at(Stage.FRESH))

    def move(self, member: int, stage: Stage) -> None:
        """Move a member on, if `MOVES` allows that. If not, the message that asks for it is a repeat or is late."""
        if stage not in MOVES[self.stage_of(member)]:
            return
        self._arriving[member] = stage
        if stage is Stage.FRESH:
            self.active.append(member)
            self.busy.add(member)
        if stage in (Stage.TRAINING, Stage.GONE):
            del self._arriving[member]
        if stage is Stage.GONE:
            self._forget(member)

    def move_all(self, before: Stage, after: Stage) -> list[int]:
        moved = self.at(before)
        for member in moved:
            self.move(member, after)
        return moved

    def _forget(self, member: int) -> None:
        del self.members[member]
        self.requests.pop(member, None)
        self.leaving.discard(member)
        self.busy.discard(member)
        if member in self.active:
            self.active.remove(member)

    def host_of(self, member: int) -> Host:
        return self.hosts[self.members[member].host]

    def on_host(self, host: int) -> list[int]:
        return [member.id for member in self.members.values() if member.host == host]

    def by_host(self, members: Iterable[int]) -> dict[int, list[int]]:
        grouped: dict[int, list[int]] = {}
        for member in members:
            grouped.setdefault(self.members[member].host, []).append(member)
        return grouped

    def view(self, joining: Iterable[int] = ()) -> View:
        members = (*self.active, *joining)
        nodes = {host: node for node, host in enumerate(self.by_host(members))}
        hosts = [self.host_of(member) for member in members]
        return View(members, tuple(host.name for host in hosts), tuple(nodes[host.id] for host in hosts))

    def name(self, member: int) -> str:
        who = f"rank {self.active.index(member)}" if member in self.active else "a joining rank"
        return f"{who} on {self.host_of(member).name}"
