"""What a probe has measured. Ranks hand it to the launcher as JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..options import Settings

NAME = "probe.json"
# The variable that names the probe's folder on the launcher's host, which is removed however the ranks end.
FOLDER = "FLODL_PROBE_FOLDER"


@dataclass(frozen=True, kw_only=True)
class Rank:
    """`step_seconds` is the mean of `timed` optimizer steps. A rank that has a `failure` did not get that far."""

    rank: int
    host: str
    device: str
    name: str
    step_seconds: float = 0.0
    timed: int = 0
    peak_bytes: int = 0
    capacity_bytes: int = 0
    micro_batch: int | None = None
    failure: str = ""


@dataclass(frozen=True)
class Link:
    """Between a host and the launcher's, in bytes per second and in seconds."""

    host: str
    up: float
    down: float
    round_trip: float


@dataclass(frozen=True, kw_only=True)
class Work:
    """The whole `fit`, as far as its length and its stops go. A step is one rank's, and a tick a step of DDP.

    `validation` is a share of the epoch, or as an int a number of ticks. Checkpoints come in `periods` of ticks.

    The rest is about data that cannot be dealt freely. `Shards` has a number of `sources`, each for one rank at a time.
    Where streams stay with their ranks, one of three holds: `streams` has the steps of each in an epoch; or they are
    taken to be `even`, and to end; or they are taken to last, although the `streams_may_end`. Streams that are not
    divided by the world size make a fit that `needs_all_ranks`, since each has data of its own.
    """

    epoch_steps: float = math.inf
    epochs: float = math.inf
    ticks: float = math.inf
    seconds: float = math.inf
    validation: float = 1.0
    periods: tuple[int, ...] = ()
    sources: int | None = None
    streams: tuple[int, ...] = ()
    even: bool = False
    streams_may_end: bool = False
    needs_all_ranks: bool = False

    @property
    def has_finite_streams(self) -> bool:
        return self.even or bool(self.streams)


@dataclass(frozen=True, kw_only=True)
class Overheads:
    """The seconds of a window's `reduce`, of the `rest` of its end, and of a `stop`, if there was one.

    They include the model only if it was `averaged`.
    """

    reduce: float
    rest: float
    stop: float | None
    averaged: bool


@dataclass(frozen=True, kw_only=True)
class Findings:
    """`links` lacks the launcher's own host. `step_samples` is None if batches have no fixed size.

    With `collectives`, a step makes such calls, and so needs a sync mode.
    """

    settings: Settings
    ranks: tuple[Rank, ...]
    links: tuple[Link, ...]
    work: Work
    overheads: Overheads
    model_bytes: int
    step_samples: int | None = None
    collectives: bool = False

    @property
    def able(self) -> tuple[Rank, ...]:
        return tuple(rank for rank in self.ranks if not rank.failure)

    @classmethod
    def from_dict(cls, given: Mapping[str, Any]) -> "Findings":
        parts = {
            "settings": Settings.parse(**given["settings"]),
            "ranks": tuple(Rank(**each) for each in given["ranks"]),
            "links": tuple(Link(**each) for each in given["links"]),
            "work": Work(**given["work"] | {key: tuple(given["work"][key]) for key in ("periods", "streams")}),
            "overheads": Overheads(**given["overheads"]),
        }
        return cls(**{**given, **parts})
