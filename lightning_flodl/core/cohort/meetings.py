"""Matches up the ranks' requests into meetings, which end when every living rank has come.

It also has the key-value store, for exchanges that need not wait for every rank.
"""

from collections.abc import Collection

from ..errors import CannotGoOn
from ..protocol.messages import Begin, Configure, Gather, Pool, Request, StoreOp
from .membership import Roster

# This and a Trainer call's number are the key in the store of what that call has left for ranks that join later.
CALL = "call "


def is_stopping_point(request: Request) -> bool:
    """Whether the ranks can stop here with nothing to repeat."""
    if isinstance(request, Gather):
        return request.admit or request.may_stop
    return isinstance(request, Begin)


def _doing(request: Request | None) -> str:
    if isinstance(request, Gather):
        return f"is in {request.tag}" + (f" at {request.site}" if request.site else "")
    if isinstance(request, Pool):
        return "averages an optimizer's step or a callback's state"
    if request is None:
        return "has finished its step"
    return "starts the next Trainer call" if isinstance(request, Configure) else "is back in the training loop"


def complete(roster: Roster, reported: Collection[int]) -> dict[int, Request]:
    """Take the requests in rank order, if every rank has made the same one. `reported` ranks wait for an average."""
    requests = roster.requests
    if len(requests.keys() | reported) < len(roster.active):
        return {}
    tags = {request.tag if isinstance(request, Gather) else type(request) for request in requests.values()}
    if len(requests) == len(roster.active) and len(tags) == 1:
        return {member: requests.pop(member) for member in roster.active}
    places: dict[str, int] = {}
    for member in roster.active:
        places.setdefault(_doing(requests.get(member)), member)
    lines = "".join(f"\n  {roster.name(member)} {doing}" for doing, member in places.items())
    raise CannotGoOn(
        "deadlock",
        f"The ranks wait for each other in different places:{lines}\n"
        "Every rank must make the same collective calls in the same order. Look for one that only rank 0 makes.",
    )


class Store:
    """Keeps the keys and values that ranks set, add to, get and take at the coordinator."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def apply(self, op: StoreOp) -> bytes | None:
        if op.op == "take":
            return self._values.pop(op.key, None)
        if op.op == "set":
            self._values[op.key] = op.value
            return b""
        if op.op == "add":
            self._values[op.key] = b"%d" % (int(self._values.get(op.key, b"0")) + int(op.value))
        return self._values.get(op.key)
