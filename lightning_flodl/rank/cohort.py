"""A rank's view of the cohort, and the exchange on which every collective is built."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.protocol.messages import Gather, Gathered, Seat, View
from .link import Link

_T = TypeVar("_T")
_LIBRARIES = (
    "lightning_flodl.",
    "lightning.",
    "pytorch_lightning.",
    "lightning_",
    "torch.",
    "torchmetrics.",
    "contextlib",
)
_MAX_REMEMBERED = 2**16


class RankLost(BaseException):
    """A rank died in a collective whose result needs its part. Every survivor raises this in the same call."""


def user_site() -> str:
    """The innermost line of the user's own code."""
    frame: Any = sys._getframe(1)  # noqa: SLF001
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Cohort:
    """While `isolated`, collectives are answered locally: a joining rank starts up so, and a halted one winds down.

    `policy` sees each of the user's collectives first, and may refuse it.
    """

    def __init__(self, link: Link, seat: Seat) -> None:
        self.link = link
        self.member = seat.member
        self.view = seat.view
        self.joining = self.isolated = seat.joining
        self.fresh: tuple[int, ...] = ()
        self.policy: Callable[[str], None] | None = None
        self.watchers: list[Callable[[], None]] = []
        self.remembered: dict[str, list[Any]] = pickle.loads(seat.broadcasts) if seat.broadcasts else {}
        self.remembering = False

    @property
    def rank(self) -> int:
        return self.view.members.index(self.member)

    @property
    def size(self) -> int:
        return len(self.view.members)

    @property
    def leads(self) -> bool:
        return self.view.members[0] == self.member

    def name(self, member: int) -> str:
        rank = self.view.members.index(member)
        return f"rank {rank} on {self.view.hosts[rank]}"

    def adopt(self, view: View) -> None:
        if view != self.view:
            self.view = view
            for watcher in self.watchers:
                watcher()

    def isolate(self, *, leading: bool) -> None:
        """From here on this rank acts alone, and writes files only if it is `leading`."""
        self.isolated, self.policy = True, None
        host = self.view.hosts[self.rank]
        if leading:
            self.adopt(View((self.member,), (host,), (0,)))
        elif self.leads:
            self.adopt(View((-1, self.member), (host, host), (0, 0)))

    def exchange(
        self, tag: str, value: _T, *, regroup: bool = False, admit: bool = False, site: str = ""
    ) -> dict[int, _T]:
        """Each living member's value, in rank order. With `regroup`, ranks are renumbered as well."""
        if self.isolated:
            return {self.member: value}
        self.link.send(Gather(tag, site, pickle.dumps(value), regroup or admit, admit))
        return self._received(self.link.wait(Gathered))

    def await_admission(self) -> None:
        self._received(self.link.wait(Gathered))
        self.joining = self.isolated = False

    def share(self, tag: str, make: Callable[[], _T]) -> _T:
        """The value that rank 0 makes, or the next rank if that one has died."""
        for source in self.view.members if not self.isolated else (self.member,):
            parts = self.exchange(tag, make() if source == self.member else None)
            if source in parts:
                return parts[source]  # type: ignore[return-value]
        raise AssertionError("this rank is not in its own view")

    def remember(self, key: str, value: _T, agree: Callable[[], _T]) -> _T:
        """Agree on a value. A joining rank gets what the cohort agreed on at the same point of its own start-up."""
        if self.joining:
            values = self.remembered.get(key, [value])
            return values.pop(0) if len(values) > 1 else values[0]
        agreed = agree()
        if self.remembering and len(pickle.dumps(agreed)) < _MAX_REMEMBERED:
            self.remembered.setdefault(key, []).append(agreed)
        return agreed

    def collect(self, name: str, value: _T, *, needs: int | None = -1) -> list[_T]:
        """One of the user's collectives: a value for each rank, or for each living one if no dead one is needed.

        `needs` is the one rank whose value matters, or -1 for all, or None if the living will do.
        """
        if self.policy is not None:
            self.policy(name)
        if self.isolated:
            return [value] * (1 if needs is None else self.size)
        site = user_site()
        parts = self.exchange(name, value, site=site)
        if needs is None:
            return list(parts.values())
        members = self.view.members
        for member in members if needs < 0 else members[needs : needs + 1]:
            if member not in parts:
                raise RankLost(f"{self.name(member)} was lost, and {name} at {site} cannot be finished without it.")
        return [parts.get(member, value) for member in members]

    def _received(self, gathered: Gathered) -> dict[int, Any]:
        if gathered.view is not None:
            self.fresh = gathered.fresh or self.fresh
            self.adopt(gathered.view)
        return {member: pickle.loads(data) for member, data in gathered.parts.items()}
