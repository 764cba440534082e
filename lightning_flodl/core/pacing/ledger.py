"""The sample ledger: which positions of an epoch's list are committed, leased or free.

A position stands for one optimizer step's batches.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice


@dataclass(frozen=True, slots=True)
class LedgerState:
    """Every position below `cursor` is committed, except those in `open`. Streams use `done` alone."""

    done: int = 0
    cursor: int = 0
    open: tuple[int, ...] = ()

    def including(self, positions: Sequence[int]) -> "LedgerState":
        """With these steps committed too. A step on a stream has the position -1."""
        cursor = max(self.cursor, max(positions, default=-1) + 1)
        unseen = {*self.open, *range(self.cursor, cursor)} - set(positions)
        return LedgerState(self.done + len(positions), cursor, tuple(sorted(unseen)))


class Ledger:
    """With `total=None` the data are streams: steps are counted, and there is nothing to lease."""

    def __init__(self, total: int | None, state: LedgerState) -> None:
        self.total = total
        self.done = state.done
        self._cursor = state.cursor
        self._returned = sorted(state.open)
        self._leases: dict[int, list[int]] = {}

    def state(self) -> LedgerState:
        return LedgerState(self.done, self._cursor, tuple(sorted(chain(self._returned, *self._leases.values()))))

    def lease(self, member: int) -> tuple[int, ...]:
        return tuple(self._leases.get(member, ()))

    def deal(self, needs: Mapping[int, int], depth: int) -> None:
        """Lease each member what it needs, and `depth` more to prefetch while they last.

        A lease changes only at its tail. Prefetch is dealt in turn, so that with one step per rank each rank
        gets the positions that DDP gives it.
        """
        if self.total is None:
            return
        leases = [(self._leases.setdefault(member, []), need) for member, need in needs.items()]
        free = iter(self._take(sum([need - len(lease) for lease, need in leases if need > len(lease)])))
        for lease, need in leases:
            if len(lease) < need:
                lease += islice(free, need - len(lease))
            if len(lease) < need:
                lease += self._revoke(need - len(lease), needs)
        for level in range(1, depth + 1):
            short = [lease for lease, need in leases if len(lease) < need + level]
            for lease, position in zip(short, self._take(len(short)), strict=False):
                lease.append(position)

    def commit(self, member: int, steps: int) -> None:
        self.done += steps
        if self.total is not None:
            del self._leases[member][:steps]

    def release(self, member: int) -> None:
        """Free a member's uncommitted positions, to be dealt again first."""
        for position in self._leases.pop(member, ()):
            heapq.heappush(self._returned, position)

    def _take(self, count: int) -> list[int]:
        assert self.total is not None
        taken: list[int] = []
        while self._returned and len(taken) < count:
            taken.append(heapq.heappop(self._returned))
        end = min(self.total, self._cursor + max(0, count - len(taken)))
        taken += range(self._cursor, end)
        self._cursor = end
        return taken

    def _revoke(self, count: int, needs: Mapping[int, int]) -> list[int]:
        taken: list[int] = []
        for member, lease in self._leases.items():
            while len(taken) < count and len(lease) > needs.get(member, 0):
                taken.append(lease.pop())
        assert len(taken) == count, "the plan asks for more steps than the epoch has left"
        return taken
