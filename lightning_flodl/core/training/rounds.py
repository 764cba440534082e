"""Opens rounds, each of which is one try at an average, and says what each host or each rank is to do in them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..averaging import mass
from ..averaging.layout import Layout
from ..cohort.commands import OpenRoot, Outbox, Send
from ..cohort.membership import Roster
from ..options import OuterRule, Settings
from ..protocol.messages import Reduce


@dataclass
class Round:
    """Tracks one try at an average, which counts wholly or not at all.

    If the cohort changes before its commit, a new round takes its place. `orders` has each host's part in it. In a
    round that gives one rank's model to all, `holders` are the hosts that have that model already.
    """

    reduce: Reduce
    layout: Layout
    masses: Mapping[int, float]
    awaited: set[int]
    orders: dict[int, Reduce]
    holders: tuple[int, ...] = ()
    ranks: dict[int, mass.Products] = field(default_factory=dict)
    mean: mass.MeanProducts = field(default_factory=lambda: mass.MeanProducts(0.0, 0.0, 0.0))


class Rounds:
    """Builds the rounds of one job, and sends out the orders for them.

    In the nccl modes, the ranks form a new process group for each `generation`.
    """

    def __init__(self, settings: Settings, roster: Roster, outbox: Outbox, numbers: Iterator[int]) -> None:
        self.generation = next(numbers)
        self._settings = settings
        self._roster = roster
        self._outbox = outbox
        self._numbers = numbers

    def of_window(self, layout: Layout, masses: Mapping[int, float], rule: OuterRule) -> Round:
        return self._open(layout, masses, replace(self._order(masses), rule=rule))

    def of_lane(self, layout: Layout, masses: Mapping[int, float], lane: int, *, anew: bool) -> Round:
        """Build a round for tensors other than the model's.

        A lane that starts `anew` travels as float32. It has no last average, so its step is too large to be rounded.
        """
        order = replace(self._order(masses), lane=lane, anew=anew, overlapped=False)
        return self._open(layout, masses, replace(order, wire_dtype="float32") if anew else order)

    def of_seed(self, layout: Layout, source: int, digests: Mapping[int, str], *, keeps_start: bool) -> Round:
        """Build a round that gives the model of `source` to all ranks.

        A host with a rank whose digest is the source's takes the model from that rank.
        """
        masses = {source: 1.0}
        seed = self._open(layout, masses, replace(self._order(masses), seed=True, keeps_start=keeps_start))
        hosts = self._roster.by_host(self._roster.active)
        if self._settings.nccl or len(hosts) == 1:
            return seed
        for host, members in hosts.items():
            alike = [member for member in members if digests[source] and digests[member] == digests[source]]
            if alike and source not in members:
                seed.orders[host] = replace(seed.reduce, weights=mass.weigh({alike[0]: 1.0}), has_seed=True)
        seed.holders = tuple(host for host, order in seed.orders.items() if order.weights)
        return seed

    def announce(self, opened: Round) -> None:
        self.open_root(opened)
        if self._settings.nccl:
            self._outbox.tell(self._roster.active, opened.reduce)
        else:
            self._outbox.put(*[Send(host, order) for host, order in opened.orders.items()])

    def open_root(self, opened: Round) -> None:
        if opened.reduce.hosts:
            self._outbox.put(OpenRoot(opened.reduce, opened.layout, tuple(opened.orders), opened.holders))

    def regroup(self) -> None:
        self.generation = next(self._numbers)

    def awaited_in(self, opened: Round) -> list[str]:
        """Names those whose part has not come."""
        roster = self._roster
        if self._settings.nccl:
            return [roster.name(member) for member in roster.active if member in opened.awaited]
        return [f"the average of host {host.name}" for host in roster.hosts.values() if host.id in opened.awaited]

    def _order(self, masses: Mapping[int, float]) -> Reduce:
        roster = self._roster
        settings = self._settings
        hosts = len(roster.by_host(roster.active))
        needs_root = not settings.nccl and not (hosts == 1 and roster.host_of(roster.active[0]).hello.local)
        return Reduce(
            round=next(self._numbers),
            weights=mass.weigh(masses),
            rule=OuterRule(),
            hosts=hosts if needs_root else 0,
            wire_dtype=settings.averaging.wire_dtype,
            overlapped=settings.asynchronous,
            group=tuple(roster.active) if settings.nccl else (),
            generation=self.generation,
        )

    def _open(self, layout: Layout, masses: Mapping[int, float], reduce: Reduce) -> Round:
        active = self._roster.active
        weights = reduce.weights
        hosts = self._roster.by_host(active)
        if self._settings.nccl:
            return Round(reduce, layout, masses, set(active), dict.fromkeys(hosts, reduce))
        orders = {
            host: replace(reduce, weights={member: weights[member] for member in members if member in weights})
            for host, members in hosts.items()
        }
        return Round(reduce, layout, masses, set(hosts), orders)
