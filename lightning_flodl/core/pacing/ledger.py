"""Keeps account of an epoch's batches: which are committed to the average, leased to a rank, or free.

It counts in positions of the epoch's list. A position stands for one optimizer step's batches.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

# A source or a stream, the offset that has been reached in it, and whether that is its end.
Read = tuple[int, int, bool]


@dataclass(frozen=True, slots=True)
class Reading:
    """Reports how far a rank has read in each of its sources in a window, and how many `samples` that gave.

    `wants` is the number of sources that the rank would like to hold.
    """

    reads: tuple[Read, ...] = ()
    samples: int = 0
    wants: int = 0


@dataclass(frozen=True, slots=True)
class LedgerState:
    """Records which of an epoch's data are committed, in a form that can be sent and saved.

    Every position below `cursor` is committed, except those in `open`. `done` counts the steps.

    Where data are read front to back, a position is a source or a stream, and `offsets` has those that are begun.
    Where batches are cut into slices, the samples that are `owed` lie below the cursor and are not committed.
    """

    done: int = 0
    cursor: int = 0
    open: tuple[int, ...] = ()
    offsets: tuple[tuple[int, int], ...] = ()
    samples: int = 0
    owed: tuple[tuple[int, int], ...] = ()

    def steps_in_column(self, column: int, columns: int) -> int:
        """How many of the steps that DDP gives to this rank are committed."""
        return len(range(column, self.cursor, columns)) - sum(position % columns == column for position in self.open)

    def including(self, positions: Sequence[int]) -> "LedgerState":
        """Return the state in which the steps at these positions are committed too."""
        return self.after(len(positions), Reading(tuple((position, 0, True) for position in positions)))

    def after(self, steps: int, reading: Reading, *, keeps_ended: bool = False) -> "LedgerState":
        cursor = max([self.cursor, *(position + 1 for position, _, _ in reading.reads)])
        unseen = {*self.open, *range(self.cursor, cursor)} - {position for position, _, ended in reading.reads if ended}
        offsets = dict(self.offsets) | {position: offset for position, offset, _ in reading.reads}
        kept = sorted(each for each in offsets.items() if each[1] and (keeps_ended or each[0] in unseen))
        return LedgerState(
            self.done + steps, cursor, tuple(sorted(unseen)), tuple(kept), self.samples + reading.samples
        )


class Ledger:
    """Leases the positions of an epoch's list to ranks, and takes back those that a rank does not commit."""

    def __init__(self, total: int, state: LedgerState) -> None:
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

    def deal_by_column(self, needs: Mapping[int, int], depth: int) -> None:
        """Lease each member the positions that DDP gives its rank, in order. `needs` has all of DDP's ranks.

        Only after the epoch was begun by speed may a rank's own positions run out, and it then gets others.
        """
        columns = len(needs)
        wanted = [need + depth - len(self._leases.setdefault(member, [])) for member, need in needs.items()]
        free: list[list[int]] = [[] for _ in needs]
        for position in sorted(self._returned):
            free[position % columns].append(position)
        missing = max(count - len(column) for count, column in zip(wanted, free, strict=True))
        end = min(self.total, self._cursor + max(0, missing) * columns)
        for position in range(self._cursor, end):
            free[position % columns].append(position)
        self._cursor = end
        for member, count, column in zip(needs, wanted, free, strict=True):
            self._leases[member] += column[: max(0, count)]
            del column[: max(0, count)]
        self._returned = sorted(chain.from_iterable(free))
        self.deal(needs, 0)

    def commit(self, member: int, steps: int, reading: Reading | None = None) -> None:
        self.done += steps
        del self._leases.get(member, [])[:steps]

    def release(self, member: int) -> None:
        """Free a member's uncommitted positions, to be dealt again first."""
        for position in self._leases.pop(member, ()):
            heapq.heappush(self._returned, position)

    def _take(self, count: int) -> list[int]:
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
