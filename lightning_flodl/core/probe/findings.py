"""Defines the records of what a probe has measured. Ranks hand them to the launcher as JSON."""

import math
from dataclasses import dataclass, field

from ..options import Settings
from ..values import JsonObject
from .loss import Loss

NAME = "probe.json"
# The variable that names the probe's folder on the launcher's host, which is removed however the ranks end.
FOLDER = "FLODL_PROBE_FOLDER"


@dataclass(frozen=True, kw_only=True)
class Rank:
    """Holds what the probe has measured of one rank: its speed, its memory, and the batch that it can hold.

    `step_seconds` is the mean of `timed` optimizer steps. A rank that has a `failure` did not get that far.

    A rank `needs_pieces` if its `micro_batch` is the probe's finding, and not the script's choice. `seconds_by_size`
    has a step's time by the samples in a batch, of which the device was seen to hold `largest_batch` at once.
    """

    rank: int
    host: str
    device: str
    name: str
    step_seconds: float = 0.0
    loading_seconds: float = 0.0
    timed: int = 0
    peak_bytes: int = 0
    capacity_bytes: int = 0
    micro_batch: int | None = None
    needs_pieces: bool = False
    seconds_by_size: tuple[tuple[int, float], ...] = ()
    largest_batch: int = 0
    failure: str = ""

    @classmethod
    def from_dict(cls, given: JsonObject) -> "Rank":
        parts: JsonObject = {"seconds_by_size": tuple(map(tuple, given["seconds_by_size"]))}
        return cls(**{**given, **parts})


@dataclass(frozen=True)
class Link:
    """Describes the network between a host and the launcher's host.

    `up` and `down` are in bytes per second, and `round_trip` is in seconds.
    """

    host: str
    up: float
    down: float
    round_trip: float


@dataclass(frozen=True, kw_only=True)
class Work:
    """Describes the whole `fit`, as far as its length and its stops go.

    A step is one rank's, and a tick is a step of DDP. `validation` is a share of the epoch, or as an int a number of
    ticks. Checkpoints come in `periods` of ticks.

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
    """Holds the seconds that the probed cohort spent outside its steps.

    They are those of a window's `reduce`, of the `rest` of its end, and of a `stop`, if there was one. They include the
    model's transfer only if it was `averaged`.
    """

    reduce: float
    rest: float
    stop: float | None
    averaged: bool


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Holds everything that a probe has measured or found out about a script and its machines.

    `links` lacks the launcher's own host. `step_samples` is None if batches have no fixed size.

    With `collectives`, a step makes such calls, and so needs a sync mode. With a `sign`, `deal="auto"` goes to
    `"equal"`. With an `obstacle`, `deal="samples"` cannot work. Both are clauses that say why. A step is `accumulate`
    batches.
    """

    settings: Settings
    ranks: tuple[Rank, ...]
    links: tuple[Link, ...]
    work: Work
    overheads: Overheads
    model_bytes: int
    step_samples: int | None = None
    collectives: bool = False
    sign: str = ""
    obstacle: str = ""
    loss: Loss = field(default_factory=Loss)
    accumulate: int = 1

    @property
    def batch_size(self) -> int:
        """The samples in a batch, or 0 if batches have no fixed size."""
        return (self.step_samples or 0) // self.accumulate

    @property
    def deal(self) -> str:
        """The way of dealing that the script's own settings come to."""
        return self.deal_under(self.settings)

    def deal_under(self, settings: Settings) -> str:
        """The way of dealing that these settings come to. Slices that cannot be cut are forecast as equal steps."""
        deal = settings.pacing.deal
        if deal == "auto":
            return "equal" if settings.sync or self.sign else "batches"
        return "equal" if deal == "samples" and (self.obstacle or not self.batch_size) else deal

    @property
    def able(self) -> tuple[Rank, ...]:
        return tuple(rank for rank in self.ranks if not rank.failure)

    @classmethod
    def from_dict(cls, given: JsonObject) -> "Findings":
        parts = {
            "settings": Settings.parse(**given["settings"]),
            "ranks": tuple(map(Rank.from_dict, given["ranks"])),
            "links": tuple(Link(**each) for each in given["links"]),
            "work": Work(**given["work"] | {key: tuple(given["work"][key]) for key in ("periods", "streams")}),
            "overheads": Overheads(**given["overheads"]),
            "loss": Loss(**given["loss"]),
        }
        return cls(**{**given, **parts})
