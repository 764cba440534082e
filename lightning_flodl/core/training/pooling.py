"""Averages tensors other than the model's, such as a callback's state, each kind on a lane of its own.

These averages commit no samples to the ledger.
"""

from collections.abc import Mapping

from ..cohort.commands import Committed, Outbox, Send
from ..cohort.membership import Roster
from ..errors import CannotGoOn
from ..protocol.messages import Commit, Pool, Spoiled, Staged
from .rounds import Round, Rounds


class Pooling:
    """Leads one average of tensors other than the model's, once every rank has asked for it with a `Pool`.

    `round` is the open try at that average. It is repeated if a rank is lost or its values are not finite.
    """

    def __init__(self, pools: Mapping[int, Pool], rounds: Rounds, roster: Roster, outbox: Outbox) -> None:
        self.round: Round | None = None
        self._first = next(iter(pools.values()))
        self._pools = pools
        self._left_out: set[int] = set()
        self._rounds = rounds
        self._roster = roster
        self._outbox = outbox
        for member, pool in pools.items():
            if (pool.lane, pool.layout) != (self._first.lane, self._first.layout):
                raise CannotGoOn(
                    "deadlock",
                    f"{roster.name(member)} and {roster.name(next(iter(pools)))} have come to average different "
                    "tensors. Every rank must step the same optimizers in the same order, and freeze the same weights.",
                )

    def take(self, sender: int, message: Staged | Spoiled) -> None:
        if isinstance(message, Spoiled):
            self._left_out.update(message.members)
            self.round = None
        elif self.round is not None:
            self.round.awaited.discard(sender)

    def advance(self) -> bool:
        """Open a round, or commit one that is complete. Returns whether the pooling is over."""
        if self.round is not None:
            if not self.round.awaited:
                self._commit(self.round.reduce.round)
            return not self.round.awaited
        active = self._roster.active
        masses = {member: 0.0 if member in self._left_out else self._pools[member].mass for member in active}
        if not any(masses.values()):
            self._commit(0)
            return True
        anew = any(self._pools[member].is_new for member in active)
        self.round = self._rounds.of_lane(self._first.layout, masses, self._first.lane, anew=anew)
        self._rounds.announce(self.round)
        return False

    def _commit(self, number: int) -> None:
        lane = self._first.lane
        left_out = tuple(sorted(self._left_out))
        for host, members in self._roster.by_host(self._roster.active).items():
            self._outbox.put(
                Send(host, Commit(round=number, lane=lane, left_out=left_out, plans=dict.fromkeys(members)))
            )
        self._outbox.put(Committed(Commit(round=number, lane=lane), self._first.layout, None))
