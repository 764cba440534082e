"""Implements `send` and `recv` of `torch.distributed` on the default group.

A message waits in the coordinator's store, so either side may come first.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import cast

import torch.distributed as dist
from torch import Tensor

from ..core.training.phase import Caller
from .store import CohortStore


class Mail:
    """Sends and receives the point-to-point messages of one process group.

    Routes are between members, which keep their numbers when ranks are renumbered.
    """

    def __init__(self, store: CohortStore, group: str) -> None:
        self.store = store
        self._group = group
        self._counts: Counter[tuple[int, int, int]] = Counter()

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> None:
        route = (self.store.cohort.member, self.store.cohort.view.members[rank], tag)
        self.store.ask("send", "set", self._key(route), pickle.dumps(tensors))
        self._counts[route] += 1

    def expect(self, rank: int | None, tag: int, fill: Callable[[list[Tensor]], object]) -> dist.Work:
        """Post a receive from a rank, or from any."""
        cohort = self.store.cohort
        cohort.meets("recv", Caller.USER)
        members = cohort.view.members
        sources = [each for each in members if each != cohort.member] if rank is None else [members[rank]]
        posted = None
        if rank is not None:  # Receives get their messages in the order of posting, whichever is waited for first.
            posted = self._key(route := (members[rank], cohort.member, tag))
            self._counts[route] += 1

        def look() -> int | None:
            for source in sources:
                route = (source, cohort.member, tag)
                if (data := self.store.ask("recv", "take", posted or self._key(route))) is not None:
                    self._counts[route] += posted is None
                    fill(pickle.loads(data))
                    return cohort.view.members.index(source)
            return None

        return Receipt(self.store, sources, look)

    def _key(self, route: tuple[int, int, int]) -> str:
        return f"message {self._counts[route]} of group {self._group} on route {route}"


class Receipt(dist.Work):
    """The `Work` handle of a posted receive, which looks in the store until the message is there."""

    def __init__(self, store: CohortStore, sources: Sequence[int], look: Callable[[], int | None]) -> None:
        super().__init__()
        self._store = store
        self._sources = sources
        self._look = look
        self._source: int | None = None

    def is_completed(self) -> bool:
        if self._source is None:
            self._source = self._look()
        return self._source is not None

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._store.poll("recv", lambda: self.is_completed() or None, self._sources, timeout)

    def source_rank(self) -> int:
        return cast(int, self._source)

    _source_rank = source_rank
