"""One try at an average: who takes part, and whether all of them have staged the result."""

from __future__ import annotations

from collections.abc import Mapping

from ..averaging.layout import Layout
from ..averaging.mass import MeanProducts, Products, Weight
from ..cohort.commands import OpenRoot, Send
from ..cohort.membership import Roster
from ..options import OuterRule, Settings
from ..protocol.messages import Reduce, Staged


class Round:
    """A round is all or nothing. If the cohort changes before it is committed, a new one takes its place."""

    def __init__(
        self,
        number: int,
        roster: Roster,
        settings: Settings,
        layout: Layout,
        weights: Mapping[int, Weight],
        *,
        seed: bool,
        generation: int,
    ) -> None:
        self.number = number
        self.seed = seed
        self.layout = layout
        self.rule = settings.outer if len(roster.active) > 1 and not seed else OuterRule()
        self.ranks: dict[int, Products] = {}
        self.mean = MeanProducts(0.0, 0.0, 0.0)
        hosts = roster.by_host(roster.active)
        self.awaited = set(roster.active if settings.nccl else hosts)
        rooted = not settings.nccl and not (len(hosts) == 1 and roster.host_of(roster.active[0]).hello.local)

        def order(members: list[int]) -> Reduce:
            return Reduce(
                number,
                {member: weights[member] for member in members if member in weights},
                self.rule,
                seed,
                hosts=len(hosts) if rooted else 0,
                wire_dtype=settings.averaging.wire_dtype,
                overlapped=settings.asynchronous,
                group=tuple(roster.active) if settings.nccl else (),
                generation=generation,
            )

        if settings.nccl:
            roster.tell(roster.active, order(roster.active))
            return
        if rooted:
            roster.commands.append(OpenRoot(order([]), layout, tuple(hosts)))
        roster.commands += [Send(host, order(members)) for host, members in hosts.items()]

    def staged(self, party: int, staged: Staged) -> None:
        """`party` is a member in the nccl modes, and a host in the others."""
        if staged.round == self.number and party in self.awaited:
            self.awaited.remove(party)
            self.ranks.update(staged.ranks)
            self.mean = staged.mean
