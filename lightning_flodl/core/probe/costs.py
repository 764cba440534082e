"""Estimates what the end of a window costs a given cohort, from what it cost the cohort that was probed."""

from collections.abc import Sequence
from dataclasses import dataclass

from .findings import Findings, Link, Rank

# Of a float32 model's bytes. A quantized block of 64 values has a scale of two bytes.
WIRE_SHARES = {"float32": 1.0, "bfloat16": 1 / 2, "int8": 66 / 256, "int4": 34 / 256}
CHUNK_BYTES = 2**18
# Bytes of the model that one core folds, and that it quantizes at both ends of a link, in a second.
FOLD_RATE = 2e9
QUANTIZE_RATE = 4e8
# Round trips to the coordinator: from a window's reports to its commit, and in the meetings at a stop.
REDUCE_TRIPS = 2
STOP_TRIPS = 8


@dataclass(frozen=True)
class Costs:
    """Holds the seconds that averaging and stopping cost a cohort.

    `copy` is a rank's own copying of the model, `reduce` lasts from there to the next plan, and `stop` is the ranks'
    meeting between two segments.
    """

    copy: float
    reduce: float
    stop: float


def links_of(findings: Findings, ranks: Sequence[Rank]) -> list[Link]:
    """Return the links that these ranks need. Ranks that are all on one host are launched there, and need none."""
    hosts = {rank.host for rank in ranks}
    return [link for link in findings.links if link.host in hosts and len(hosts) > 1]


def crossing(links: Sequence[Link], nbytes: float, wire_dtype: str = "float32") -> float:
    """The seconds for a model to go up and come down. The root answers chunk by chunk, so both ways are busy."""
    share = WIRE_SHARES[wire_dtype]
    times = [nbytes / min(each.up, each.down) + min(nbytes, CHUNK_BYTES) / max(each.up, each.down) for each in links]
    return max(share * max(times), nbytes / QUANTIZE_RATE * wire_dtype.startswith("int")) if links else 0.0


def round_trip(links: Sequence[Link]) -> float:
    return max((link.round_trip for link in links), default=0.0)


def probed_links(findings: Findings) -> list[Link]:
    return [link for link in findings.links if any(rank.host == link.host for rank in findings.able)]


def of(findings: Findings, links: Sequence[Link], wire_dtype: str) -> Costs:
    """Estimate the costs of a cohort with these `links` and this `wire_dtype`.

    The part of the measured overheads that the probed links do not explain is taken to stay, whoever is left out.
    """
    seen = findings.overheads
    nbytes = findings.model_bytes
    probed = probed_links(findings)
    trip_then = round_trip(probed)
    trip = round_trip(links)
    reduce = max(0.0, seen.reduce - REDUCE_TRIPS * trip_then)
    then = crossing(probed, nbytes, findings.settings.averaging.wire_dtype)
    now = crossing(links, nbytes, wire_dtype)
    if not seen.averaged:
        reduce += nbytes / FOLD_RATE + now
    elif then > reduce:  # A fast link carries a reduce better than the files that it was timed with.
        reduce = now * reduce / then
    else:
        reduce += now - then
    stop = max(0.0, (seen.stop or 0.0) - STOP_TRIPS * trip_then) + STOP_TRIPS * trip
    return Costs(max(0.0, seen.rest - trip_then), reduce + (REDUCE_TRIPS + 1) * trip, stop)
