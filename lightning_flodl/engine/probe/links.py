"""Times each host's link to the launcher. All hosts send at once, as in a reduce, since they may share a line."""

import os
import time
from statistics import median_low

import torch

from ...core.probe.findings import Link
from ...core.protocol.messages import Discard, Get
from ...rank import bulk
from ...rank.cohort import CohortHandle

# A transfer grows until it takes about this long one way.
SECONDS = 1.5
LEAST_BYTES = 2**14
MOST_BYTES = 2**25
GROWTH = 16
TRIES = 4
_PINGS = 5


def _round_trip(cohort: CohortHandle) -> float:
    started = time.perf_counter()
    cohort.link.store("get", "")
    return time.perf_counter() - started


def _fetch_seconds(cohort: CohortHandle, key: str) -> float:
    started = time.perf_counter()
    with bulk.fetch(cohort.link, Get(key)):
        return time.perf_counter() - started


def _time(cohort: CohortHandle, nbytes: int, round_trip: float, key: str) -> Link:
    """Times an upload and a download of `nbytes`.

    Only a fetch tells when an upload has arrived. So the first fetch times both ways, and a second the way down.
    """
    bulk.put(cohort.link, [key], torch.frombuffer(bytearray(os.urandom(nbytes)), dtype=torch.uint8))
    both = _fetch_seconds(cohort, key)
    cohort.meet("after the uploads")
    down = _fetch_seconds(cohort, key) - round_trip
    cohort.link.send(Discard(key))
    least = both / 20
    return Link(cohort.view.hosts[cohort.rank], nbytes / max(both - down, least), nbytes / max(down, least), round_trip)


def measure(cohort: CohortHandle, *, local: bool) -> tuple[Link, ...]:
    """Times the links. Every rank calls this, and the first rank of each host that is not `local` does the work."""
    nbytes = LEAST_BYTES
    works = not local and cohort.is_first_on_host
    round_trip = median_low(_round_trip(cohort) for _ in range(_PINGS)) if works else 0.0
    for number in range(TRIES):
        link = None
        is_settled = True  # No larger transfer is needed.
        if works:
            link = _time(cohort, nbytes, round_trip, f"probe {cohort.member} {number}")
            wanted = int(min(SECONDS * min(link.up, link.down), MOST_BYTES))
            is_settled = wanted < 2 * nbytes
            nbytes = max(LEAST_BYTES, min(wanted, GROWTH * nbytes))
        else:
            cohort.meet("after the uploads")
        links = cohort.exchange("the links' speeds", link).values()
        if all(cohort.exchange("the need for a larger transfer", is_settled).values()):
            break
    return tuple(filter(None, links))
