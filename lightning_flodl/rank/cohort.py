"""Gives a rank its view of the cohort (the ranks that train together), and the exchange behind every collective."""

import inspect
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeVar, cast

from ..core.protocol import states
from ..core.protocol.messages import Gather, Gathered, Seat, Struct, View
from ..core.training.phase import ALLOWED, Caller, Phase, Verdict
from . import unpickling
from .broadcasts import Broadcasts, NotKept, Replay
from .link import Link

EVERY_RANK = -1
# Where a call is made if no hook is known to be running.
NO_HOOK = "the script or a datamodule"
LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
# These are called whenever any thread reads the number of ranks, to learn whether the script shards its data by that.
SIZE_LISTENERS: list[Callable[[], None]] = []
_LIBRARIES = {
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_flodl"),
    *("torch", "torchmetrics", "contextlib"),
}
_IN_WINDOW = (
    "inside a window, where ranks take different numbers of steps, so no other rank will answer it. Use "
    'mode="cpu_sync" or "nccl_sync", where it works, or move it to `on_window_end` or to an epoch\'s end. '
    "(A torchmetrics `compute()` makes such a call, and so does `dist_sync_on_step`.)"
)
_IN_SHARES = "in an evaluation whose samples are shared out by speed. Use Pacing(share_evaluation=False)."


class Record(Struct):
    """The base class of the few values with several fields that ranks exchange. docs/protocol.md lists them."""


_T = TypeVar("_T")


class RankLost(BaseException):
    """Says that a rank died in a collective whose result needs its part. Every survivor raises it in the same call."""


@contextmanager
def listening(listener: Callable[[str], None] | None) -> Iterator[None]:
    """The listener hears the name of each of the user's collective calls first, and may refuse it."""
    token = LISTENER.set(listener)
    try:
        yield
    finally:
        LISTENER.reset(token)


def user_site() -> str:
    """The innermost line of the user's own code, for an error to quote."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line}"
    return ""


class CohortHandle:
    """Tells one rank who the other ranks are, and exchanges small pickled values with them through the coordinator.

    `phase` decides which collectives are allowed, and `noted` has the phases in which one was made. The `fresh` members
    have just joined, and those that are `asking` will.

    While it is `remembering`, a rank keeps the `broadcasts` for later ranks. A joining rank gets them from `replay`.
    """

    def __init__(self, link: Link, seat: Seat) -> None:
        self.link = link
        self.member = seat.member
        self.view = seat.view
        self.joining = seat.joining
        self.phase = Phase.ALONE if seat.joining else Phase.TOGETHER
        self.noted: set[Phase] = set()
        self.fresh: tuple[int, ...] = ()
        self.asking: tuple[int, ...] = ()
        self.watchers: list[Callable[[], None]] = []
        self.broadcasts = Broadcasts()
        self.replay = Replay({})
        self.remembering = False
        self.running_hook: Callable[[], str] = lambda: NO_HOOK
        # A driver may refuse one of the user's collective calls here, or meet the other ranks ahead of it.
        self.before_collective: Callable[[str], None] = lambda _: None

    @property
    def rank(self) -> int:
        return self.view.members.index(self.member)

    @property
    def size(self) -> int:
        for listener in SIZE_LISTENERS:
            listener()
        return len(self.view.members)

    @property
    def leads(self) -> bool:
        return self.view.members[0] == self.member

    @property
    def is_first_on_host(self) -> bool:
        nodes = self.view.nodes
        return nodes.index(nodes[self.rank]) == self.rank

    @property
    def alone(self) -> bool:
        return self.phase is Phase.ALONE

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
        self.phase = Phase.ALONE
        host = self.view.hosts[self.rank]
        if leading:
            self.adopt(View((self.member,), (host,), (0,)))
        elif self.leads:
            self.adopt(View((-1, self.member), (host, host), (0, 0)))

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self.phase
        self.phase = phase
        try:
            yield
        finally:
            self.phase = before

    def meets(self, name: str, caller: Caller) -> bool:
        """Whether this call goes to the other ranks. Raises if the phase refuses it."""
        if caller is Caller.USER:
            self.before_collective(name)
        verdict = ALLOWED[self.phase, caller]
        if caller is Caller.USER and self.size > 1 and (listener := LISTENER.get()):
            listener(name)
        if verdict is Verdict.NOTE:
            self.noted.add(self.phase)
        elif verdict is Verdict.REFUSE:
            raise RuntimeError(f"{name} was called {_IN_WINDOW if self.phase is Phase.WINDOW else _IN_SHARES}")
        return verdict is not Verdict.LOCAL

    def meet(
        self, where: str, *, regroup: bool = False, admit: bool = False, may_stop: bool = False, site: str = ""
    ) -> tuple[int, ...]:
        """Wait until every living rank has come `where` this one is, and return those members in rank order.

        With `regroup`, ranks are renumbered here, and with `admit` new ones are taken in too. If no hook is half done
        at this point, the run `may_stop` there.
        """
        request = Gather(
            tag=f"the meeting {where}", site=site, regroup=regroup or admit, admit=admit, may_stop=may_stop
        )
        return tuple(self._gather(request, None))

    def exchange(self, about: str, value: _T, *, regroup: bool = False) -> dict[int, _T]:
        """Each living member's value, in rank order. Ranks that name other things as `about` are in a deadlock."""
        return self._gather(Gather(tag=f"the exchange of {about}", site="", regroup=regroup), value)

    def share(self, about: str, make: Callable[[], _T]) -> _T:
        """The value that rank 0 makes, or the next rank if that one has died."""
        for source in (self.member,) if self.alone else self.view.members:
            values = self.exchange(about, make() if source == self.member else None)
            if source in values:
                return cast(_T, values[source])
        raise AssertionError("this rank is not in its own view")

    def agree(self, about: str, value: _T) -> _T:
        """Rank 0's value, which a joining rank gets too."""
        return self.remember(about, value, lambda: self.share(about, lambda: value))

    def remember(self, key: str, own: _T, agree: Callable[[], _T]) -> _T:
        """Agree on a value of which every rank's `own` is good.

        A joining rank gets what the cohort agreed on at the same point, if the cohort came by there.
        """
        if not self.joining:
            return self._keep(key, agree())
        try:
            return cast(_T, self.replay.recall(key, repeat_last=True))
        except NotKept:
            return own

    def broadcast(self, name: str, source: int, run: Callable[[], _T]) -> _T:
        """The result of the user's call `name`, which `run` makes. A joining rank gets what the cohort got."""
        key = f"{name} in {self.running_hook()}"
        if not self.joining:
            return self._keep(key, run())
        try:
            return cast(_T, self.replay.recall(key))
        except NotKept as reason:
            if source == self.rank:
                return run()
            raise RuntimeError(
                f"This rank cannot join: it has no value for {key}, at {user_site()}, because {reason}. A joining "
                "rank gets what was broadcast between Trainer calls, in their set-up and teardown, and at an "
                "epoch's start. Move the call there, and make it on every host alike."
            ) from None

    def _keep(self, key: str, value: _T) -> _T:
        if self.remembering and not self.alone:
            self.broadcasts.keep(key, value)
        return value

    def collect(self, name: str, value: _T, caller: Caller = Caller.USER, needs: int | None = EVERY_RANK) -> list[_T]:
        """A collective call: a value for each rank. `needs` is the rank that must be alive, or None if any will do."""
        if not self.meets(name, caller):
            return [value] * (1 if needs is None else self.size)
        site = user_site()
        parts = self._gather(Gather(tag=name, site=site), value)
        members = self.view.members
        if needs is None:
            return list(parts.values())
        for member in members if needs == EVERY_RANK else members[needs : needs + 1]:
            if member not in parts:
                raise RankLost(f"{self.name(member)} was lost, and {name} at {site} cannot be finished without it.")
        return [parts.get(member, value) for member in members]

    def await_admission(self) -> None:
        self._await_others()
        self.joining = False
        self.phase = Phase.TOGETHER

    def _gather(self, request: Gather, value: _T) -> dict[int, _T]:
        if self.alone:
            return {self.member: value}
        self.link.send(replace(request, data=pickle.dumps(value)))
        return {member: cast(_T, unpickling.loads(data)) for member, data in self._await_others().parts.items()}

    def _await_others(self) -> Gathered:
        gathered = self.link.wait(states.MEETING)
        if gathered.view is not None:
            self.fresh = gathered.fresh or self.fresh
            self.asking = gathered.asking
            self.adopt(gathered.view)
        return gathered
