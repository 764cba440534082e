"""Keeps account of data that are read front to back: how far each source is committed, and who reads on in it."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from .ledger import LedgerState, Reading

# A source changes hands if that ends the donor's work this much sooner. A begun one is read again up to its offset.
GAIN = 0.95
GAIN_IF_BEGUN = 0.8


@dataclass(frozen=True, slots=True)
class Leased:
    """Lists the sources that a rank is to read, each with its offset. With `last`, no source is left to lease.

    A rank that `repeats` steps its last batch again when it has no other, so that collectives find it.
    """

    offsets: tuple[tuple[int, int], ...]
    last: bool
    repeats: bool = False


class StreamLedger:
    """Tracks how far each stream is committed, where streams stay with their `readers` and cannot be moved.

    Offsets count batches, and are also kept for streams that have ended.
    """

    total = None

    def __init__(self, state: LedgerState, readers: Sequence[int] = ()) -> None:
        self._state = state
        self._readers = readers

    @property
    def done(self) -> int:
        return self._state.done

    def state(self) -> LedgerState:
        return self._state

    def lease(self, member: int) -> tuple[int, ...]:
        return ()

    def commit(self, member: int, steps: int, reading: Reading) -> None:
        self._state = self._state.after(steps, reading, keeps_ended=True)

    def release(self, member: int) -> None: ...

    def orphans(self, living: Collection[int]) -> list[int]:
        """The streams that have more to give, and no reader."""
        return [number for number in self._state.open if self._readers[number] not in living]


class SourceLedger(StreamLedger):
    """Leases the sources of `Shards` to ranks, and moves them between ranks so that all finish at about one time.

    With `steady`, sources are moved only when the last one is leased, and never one that is begun.
    """

    def __init__(self, sources: int, state: LedgerState) -> None:
        super().__init__(state)
        self.sources = sources
        self.steady = False
        self.wants: dict[int, int] = {}
        self.pinned: set[int] = set()
        self._next = state.cursor
        self._returned = sorted(state.open)
        self._leases: dict[int, list[int]] = {}
        self._lately: dict[int, int] = {}
        self._settled = False

    @property
    def drained(self) -> bool:
        return self._state.cursor == self.sources and not self._state.open

    def leased(self, member: int, *, repeats: bool = False) -> Leased:
        offsets = dict(self._state.offsets)
        own = tuple((source, offsets.get(source, 0)) for source in self._leases.get(member, ()))
        return Leased(own, not self._is_any_free(), repeats)

    def has_work(self, member: int) -> bool:
        return bool(self._leases.get(member))

    def commit(self, member: int, steps: int, reading: Reading) -> None:
        self._state = self._state.after(steps, reading, keeps_ended=False)
        ended = {source for source, _, ended in reading.reads if ended}
        self._leases[member] = [source for source in self._leases.get(member, ()) if source not in ended]
        self.wants[member] = reading.wants
        self._lately[member] = reading.samples

    def release(self, member: int) -> None:
        for source in self._leases.pop(member, ()):
            heapq.heappush(self._returned, source)
            self._settled = False

    def orphans(self, living: Collection[int]) -> list[int]:
        return []

    def deal(self, costs: Mapping[int, float], ahead: Collection[int]) -> None:
        """Lease free sources to the members in turn, the fastest first, and balance the leases once none is free.

        A member that steps `ahead` keeps its sources. It is `pinned` if one of them should have gone to another rank.
        """
        leases = {member: self._leases.setdefault(member, []) for member in sorted(costs, key=costs.__getitem__)}
        held = {source for member in ahead for source in leases.get(member, ())}
        short = [(len(lease), order, member) for order, (member, lease) in enumerate(leases.items())]
        heapq.heapify(short)
        while short and self._is_any_free():
            count, order, member = heapq.heappop(short)
            if count < max(1, self.wants.get(member, 1)):
                leases[member].append(heapq.heappop(self._returned) if self._returned else self._next)
                self._next += leases[member][-1] == self._next
                heapq.heappush(short, (count + 1, order, member))
        self.pinned = set()
        if not self._is_any_free() and not (self.steady and self._settled):
            self._settled = True
            self._balance(leases, costs, held)

    def _is_any_free(self) -> bool:
        return bool(self._returned) or self._next < self.sources

    def _balance(self, leases: Mapping[int, list[int]], costs: Mapping[int, float], held: Collection[int]) -> None:
        """Move sources from the ranks that would finish last to those that would be done with them sooner.

        Nobody knows how long a source is. Each is taken for the mean of those that have ended, or for longer.
        """
        state = self._state
        offsets = dict(self._state.offsets)
        ended = state.cursor - len(state.open)
        usual = (state.samples - sum(offsets.values())) / ended if ended else 2 * max(offsets.values(), default=0)

        def left(source: int) -> float:
            return max(usual - offsets.get(source, 0), usual / 20, (offsets.get(source, 0) - usual) / 2, 1)

        loads = {member: sum(map(left, lease)) for member, lease in leases.items()}
        donors = set(leases)
        while donors:
            donor = max(donors, key=lambda member: (loads[member] * costs[member], member))
            source = min(reversed(leases[donor]), key=lambda each: offsets.get(each, 0), default=None)
            if source is None:
                break
            begun = bool(offsets.get(source))
            size = left(source)
            takers = [m for m in leases if not begun or (not self.steady and loads[m] <= self._lately.get(m, 0))]
            taker = min(takers, key=lambda member: (loads[member] + size) * costs[member], default=donor)
            bound = (GAIN_IF_BEGUN if begun else GAIN) * loads[donor] * costs[donor]
            if (loads[taker] + size) * costs[taker] >= bound:
                donors.remove(donor)
            elif source in held:
                self.pinned.add(donor)
                donors.remove(donor)
            else:
                leases[donor].remove(source)
                leases[taker].append(source)
                loads[donor] = loads[donor] - size
                loads[taker] = loads[taker] + size
