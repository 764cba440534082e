"""Keeps the list of a run's hosts and ranks, and the rule that says when enough have come to start."""

from collections.abc import Iterable
from dataclasses import dataclass, field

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


@dataclass
class Roster:
    """Lists the run's hosts and members, and the state that each member is in.

    `active` is the cohort in rank order, which started with `first_size` ranks. `busy` members are inside a Trainer
    call, and those with `requests` wait in a meeting.

    A member that comes late is `joining`. Meanwhile it is first `asking` for the optimizers' state, then `served` that
    state, and then `ready`. After that it is active, and `fresh` until it has the model.
    """

    hosts: dict[int, Host] = field(default_factory=dict)
    members: dict[int, Member] = field(default_factory=dict)
    active: list[int] = field(default_factory=list)
    joining: list[int] = field(default_factory=list)
    asking: set[int] = field(default_factory=set)
    served: set[int] = field(default_factory=set)
    ready: set[int] = field(default_factory=set)
    fresh: set[int] = field(default_factory=set)
    leaving: set[int] = field(default_factory=set)
    busy: set[int] = field(default_factory=set)
    requests: dict[int, Request] = field(default_factory=dict)
    first_size: int = 0
    _next_member: int = 0

    @property
    def slots(self) -> int:
        return sum(len(host.hello.devices) for host in self.hosts.values())

    def add_host(self, host: int, hello: Hello, now: float) -> Host:
        taken = {known.name for known in self.hosts.values()}
        name = "".join(each if each.isprintable() else "?" for each in hello.name)
        name = f"{name}-{host}" if name in taken else name
        self.hosts[host] = Host(host, name, hello, now, list(range(len(hello.devices))))
        return self.hosts[host]

    def add_member(self, host: Host) -> Member:
        member = self.members[self._next_member] = Member(self._next_member, host.id, host.vacant.pop(0))
        self._next_member += 1
        return member

    def admit(self, member: int) -> None:
        self.joining.remove(member)
        self.ready.remove(member)
        self.active.append(member)
        self.fresh.add(member)
        self.busy.add(member)

    def remove(self, member: int) -> bool:
        """Returns whether the member was in the cohort."""
        del self.members[member]
        self.requests.pop(member, None)
        for group in (self.asking, self.served, self.ready, self.fresh, self.leaving, self.busy):
            group.discard(member)
        was_active = member in self.active
        (self.active if was_active else self.joining).remove(member)
        return was_active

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
