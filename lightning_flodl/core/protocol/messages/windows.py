"""The messages that open a segment of training, plan each of its windows, and report on them."""

from dataclasses import field

from ...pacing.ledger import LedgerState, Reading
from ...pacing.slices import GlobalBatches, SlicedStep
from ...pacing.sources import Leased
from ...pacing.speed import Timing
from ...report import WindowReport
from .base import Message, Progress, View


class Stretch(Message, kw_only=True):
    """Describes the data that a segment trains on: from the state `ledger` on, until `limit` steps are committed.

    The data are a list of `total` steps, or so many `sources` of `Shards`, or else a stream for each of the `readers`.
    A list is cut into slices if it has `global_batches`.
    """

    epoch: int
    total: int | None
    ledger: LedgerState
    limit: float
    sources: int = 0
    readers: tuple[int, ...] = ()
    global_batches: GlobalBatches | None = None


class Ticks(Message, kw_only=True):
    """Describes a segment's clock, which runs from `tick` to `stop`. A tick is `nominal` of the cohort's steps.

    The run's `earlier` ticks came before this epoch. The first of the `tallies` counts the cohort's optimizer steps.
    Where those are `counted`, a rank's own give `global_step`.
    """

    nominal: int
    tick: int
    stop: float
    earlier: int = 0
    global_step: int = 0
    steps_per_tick: float = 1.0
    tallies: tuple[int, ...] = ()
    counted: bool = False


class Counting(Message, kw_only=True):
    """Reports what a rank knows of how the script counts steps.

    The rank's clock has `shown` this tick, and its hooks wait for the ticks in `marks`. The script accumulates
    gradients by hand over `accumulation` batches, of which this rank has `begun` so many. With `asks_for_last`, the
    script reads `is_last_batch`. A `sign` says why it needs every rank to take DDP's steps.
    """

    shown: int = 0
    marks: tuple[int, ...] = ()
    accumulation: int = 1
    begun: int = 0
    asks_for_last: bool = False
    sign: str = ""


class Needs(Message, kw_only=True):
    """Lists what one rank needs of the windows in a segment.

    With `last_step` the rank is not idle in the last window, and with `aligned` no rank leaves that window unfinished
    either. Where that window `ends_epoch`, a rank that steps before it gets a step in it too, to tell as its last
    batch.

    With `even`, the rank's data last only for an equal share of the steps. It `wants` to hold so many sources. If it
    has a `quota`, it takes just so many steps in the segment.

    With `exact`, the rank's clock counts on the cohort having DDP's ranks. If it has an `own_tick`, all ranks take
    every tick, and this one goes on from there.

    With `mixed`, ranks that step on slices all have the same mass. The trained values are `mostly_tables` if embeddings
    hold more than half of them.
    """

    prefetch: int = 0
    lockstep: bool = False
    aligned: bool = False
    last_step: bool = False
    ends_epoch: bool = False
    extrapolates: bool = False
    mostly_tables: bool = False
    exhausted: bool = False
    even: bool = False
    wants: int = 0
    counting: Counting = field(default_factory=Counting)
    exact: bool = False
    own_tick: int | None = None
    mixed: bool = False
    quota: int | None = None


class Pace(Message, kw_only=True):
    """Gives the coordinator a `window` and the ranks' `costs` to start from, and says how far the fit has come.

    `span` is the share of the whole `fit` that is done at the segment's two ends. If `max_time` is set, it ends the fit
    in `seconds`.
    """

    window: int = 0
    costs: tuple[float, ...] = ()
    span: tuple[float, float] = (0.0, 0.0)
    seconds: float | None = None


class Begin(Message, kw_only=True):
    """Asks the coordinator to open a segment: the windows up to the next stop. `progress` goes into a recovery file."""

    stretch: Stretch
    ticks: Ticks
    needs: Needs
    pace: Pace
    progress: Progress = field(default_factory=dict)

    def share_of_fit(self, done: int) -> float:
        """How much of the whole `fit` is over once the ledger holds `done` steps."""
        (first, last) = self.pace.span
        start = self.stretch.ledger.done
        return first + (last - first) * (done - start) / max(1, self.stretch.limit - start)


class Terms(Message, kw_only=True):
    """Holds the part of a window's plan that is the same for all ranks.

    The window has `total` steps, from `start` in the ledger, and is cut off after `seconds` unless that is 0.

    In a `lockstep` window every rank takes one step, so collectives work. A `closing` window ends at once, and a
    `whole` one does not end early for any reason.
    """

    window: int
    start: int
    total: int
    final: bool
    seconds: float = 0.0
    lockstep: bool = False
    closing: bool = False
    whole: bool = False


class Plan(Message, kw_only=True):
    """Tells a rank its part in a window: how many steps to take, and on which data.

    `lease` starts with the positions to step, and goes on with those to prefetch. Where all ranks take every tick, this
    one begins the window at `own_tick`, and may have `slices` for its lease. Elsewhere it shows the round steps of its
    `grain`.
    """

    terms: Terms
    steps: int
    lease: tuple[int, ...]
    ahead: int = 0
    sources: Leased | None = None
    grain: int = 0
    own_tick: int | None = None
    slices: tuple[SlicedStep, ...] = ()


class Close(Message):
    """Tells a rank to end this window after its current step, but not before its clock is at `tick`."""

    window: int
    tick: int = 0


class WindowEnd(Message, kw_only=True):
    """Says where a rank stands when it hands in a window.

    Unless `blocking`, the rank goes on stepping. With `skip`, it takes no more steps in this epoch.
    """

    window: int
    steps: int
    tick: int = 0
    blocking: bool = True
    pause: bool = False
    skip: bool = False
    exhausted: bool = False
    calls_collectives: bool = False


class MetricBackup(Message, kw_only=True):
    """Carries what a rank has logged and measured, so that the others have it if the rank is lost.

    It has the rank's `latest` sums, and the `pieces` of its lists. The pieces add to the earlier ones, unless they
    start `anew`.
    """

    epoch: int
    latest: bytes
    pieces: tuple[bytes, ...]
    anew: bool = False


class Report(Message, kw_only=True):
    """Tells the coordinator that a rank's window is over and its snapshot is ready.

    `backup` is for the others, should the rank be lost. `ranges` are the rank's part of a lead's bounds. It has
    `strayed` if it did not begin at the cohort's start. `start` is the fingerprint of what it took that start to be,
    and `flattening` the seconds that it needed to compute that start, if it flattened a step for it.
    """

    window_end: WindowEnd
    timing: Timing
    tallies: tuple[int, ...] = ()
    loss: float | None = None
    finite: bool = True
    counting: Counting = field(default_factory=Counting)
    backup: MetricBackup | None = None
    ranges: tuple[float, ...] = ()
    strayed: bool = False
    start: int = 0
    flattening: float = 0.0
    reading: Reading | None = None


class Outcome(Message, kw_only=True):
    """Tells all ranks the result of a window: what is committed, and whether the segment has ended.

    `tick` is the furthest that any rank's clock has gone. Where all ranks take every tick, it is the last that all of
    them have taken.
    """

    report: WindowReport
    ledger: LedgerState
    tallies: tuple[int, ...]
    tick: int
    ended: bool
    drained: bool
    view: View | None
