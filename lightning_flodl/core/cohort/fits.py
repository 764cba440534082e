"""Recognizes the fits of a resumed run, so that a saved state goes only to the fit that saved it.

A count does not do: a script may skip the fits that it has finished, or take them in another order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..protocol.messages import Identity
from . import handshake


@dataclass
class Fit:
    """Describes one call of `fit` that the run has begun.

    `job` names its rows in the run record, and `loggers` says where its loggers write. Of a fit that the run folder
    does not describe, as in a folder of release 0.3.0, only the `number` is known.
    """

    number: int
    identity: Identity = field(default_factory=Identity)
    loggers: Sequence[dict[str, str]] = ()
    job: str = ""
    finished: bool = False


def differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [key for key in {**ours, **theirs} if not handshake.alike(key, ours.get(key), theirs.get(key))]


def differing_traits(ours: Identity, theirs: Identity) -> list[str]:
    """Name the traits that both have and that differ. A fit leaves out those that an earlier fit may have changed."""
    both = ours.traits.keys() & theirs.traits.keys()
    return [key for key in differing(ours.traits, theirs.traits) if key in both]


def recognize(known: Sequence[Fit], after: int, identity: Identity) -> Fit | None:
    """Find the known fit with this `identity`, if any. The script has already come to the one numbered `after`."""
    to_come = [fit for fit in known if fit.number > after]
    if to_come and not to_come[0].identity.kind:
        return to_come[0]
    of_its_kind = [fit for fit in known if fit.identity.kind and not differing(fit.identity.kind, identity.kind)]

    def distance(fit: Fit) -> tuple[int, int, int]:
        traits = differing_traits(fit.identity, identity)
        hints = differing(fit.identity.hints, identity.hints)
        return len(traits), len(hints), fit.number

    nearest = min((fit for fit in of_its_kind if fit.number > after), key=distance, default=None)
    if nearest is None:
        return None
    # A script skips only what it has finished. So an unfinished fit that is alone of its kind is this one.
    is_beyond_doubt = not nearest.finished and len(of_its_kind) == 1
    return nearest if is_beyond_doubt or not differing_traits(nearest.identity, identity) else None


def difference(saved: Identity, identity: Identity) -> str:
    """Lines that say how a fit differs from the one that saved a state."""
    ours = saved.kind | saved.traits
    theirs = identity.kind | identity.traits
    return handshake.differences(ours, theirs, "the saved one", "This fit", soft=False)
