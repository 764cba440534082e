"""Every message of the protocol. docs/protocol.md shows the order in which they flow.

A `member` is a rank's process: its number never changes and is never reused, while its rank does change.
"""

from dataclasses import dataclass, field
from typing import Any

from typing_extensions import dataclass_transform

from ..averaging.layout import Layout, Region, TensorSpec
from ..averaging.mass import MeanProducts, Products, Weight
from ..averaging.outer import Lead
from ..options import Averaging, OuterRule, Pacing, Resilience, Settings
from ..pacing.ledger import LedgerState, Reading
from ..pacing.slices import GlobalBatches, Slice, SlicedStep
from ..pacing.sources import Leased
from ..pacing.speed import Timing
from ..report import WindowReport

TYPES: list[type] = [
    *(Layout, Region, TensorSpec, Lead, LedgerState, MeanProducts, Products, Weight, Timing, WindowReport),
    *(GlobalBatches, Slice, Leased, Reading, Averaging, OuterRule, Pacing, Resilience, Settings),
]

Progress = dict[str, Any]  # What a recovery file holds beside the average, as JSON.

# What a rank is doing, as its agent reads it from the rank's pulse. It is PAUSED by its user or by a blocked terminal.
PATIENT, STEPPING, WAITING, PAUSED = 0, 1, 2, 3


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Struct:
    """Frozen and `kw_only` for the type checker alone: at run time either slows each of a window's many messages."""

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(cls)
        if cls.__module__ == __name__:
            TYPES.append(cls)


class Message(Struct):
    """What can be sent. Those with more than three fields are built by keyword."""


class Handle(Message):
    """Names shared memory or a file, whose descriptor has gone ahead by courier."""

    inode: int
    nbytes: int


class View(Message):
    """The cohort in rank order. `nodes` numbers the hosts."""

    members: tuple[int, ...]
    hosts: tuple[str, ...]
    nodes: tuple[int, ...]


# What keeps a line going. They are not counted among its messages.


class Dial(Message, kw_only=True):
    """The first on each connection. `token` names the line, of which the dialer has `received` so many messages."""

    token: bytes
    received: int
    is_new: bool
    is_near: bool


class Confirm(Message):
    received: int


class Hangup(Message):
    pass


# Between an agent and the coordinator.


class Hello(Message, kw_only=True):
    """`local` marks the coordinator's own host. Hosts rank by `order`, and then as they were admitted."""

    name: str
    devices: tuple[str, ...]
    local: bool = False
    order: int = 0
    courier: bytes = b""


class Admitted(Message):
    """`overrides` are the launcher's `--set` words."""

    host: int
    name: str
    run: str
    overrides: tuple[str, ...] = ()


class Holds(Message):
    """The newest state of this run that a host has saved without the coordinator. `fit` is 0 if it has none."""

    fit: int = 0
    step: int = 0


class Wanted(Message):
    """Asks a host to upload the state that it holds, as a copy with this name."""

    name: str


class DataHello(Message):
    """Opens a host's second connection, which carries chunks and bulk."""

    host: int


class Seat(Message, kw_only=True):
    """Start a rank in this slot. A `joining` rank starts up on its own.

    It passes over the script's Trainer calls before the one that is numbered `call`.
    """

    member: int
    slot: int
    view: View
    joining: bool = False
    call: int = 0


class Beat(Message):
    """From an agent, `pulses` maps each member to its activity and the seconds since it last made progress.

    With `moving`, a transfer to that host has gone on since its last heartbeat.
    """

    timeout: float = 0.0
    pulses: dict[int, tuple[int, float]] = field(default_factory=dict)
    moving: bool = False


class FromRanks(Message):
    items: tuple[tuple[int, Message], ...]


class ToRanks(Message):
    members: tuple[int, ...]
    item: Message


class Exited(Message, kw_only=True):
    """A rank's process is gone. `code` is None unless the agent is its parent; `position` is what it stepped."""

    member: int
    cause: str
    code: int | None = None
    position: int = -1
    attached: bool = True
    vital: bool = False


class Vacancy(Message):
    """The agent will start another rank in this slot."""

    slot: int


class Evict(Message):
    member: int


class Finish(Message):
    """At a run's end, `code` is what `launch` and `join` exit with."""

    ok: bool
    text: str = ""
    code: int = 0


# Between a rank and its agent.


class Attach(Message):
    slot: int
    pid: int
    pulse: Handle
    courier: bytes


class Welcome(Message, kw_only=True):
    """`vital`: the run cannot outlive this process. `address` is where this host reaches the coordinator, if far."""

    seat: Seat
    run: str
    local: bool
    vital: bool
    address: str


class Bye(Message):
    """The rank's script is over. `error` is the exception that ended it, if any."""

    error: str = ""


class Share(Message):
    """The memory of a rank's snapshots, and that of its `start` while it has one, from which its steps are measured.

    With no `slot`, the rank is done with that lane.
    """

    layout: Layout
    slot: Handle | None
    start: Handle | None = None
    lane: int = 0


# From a rank to the coordinator. Each `Request` is a meeting, which ends when every living rank has sent it.


class Identity(Message):
    """What a `fit` is, in words, so that a resume can tell it from the script's other fits.

    Another `kind` is another fit. The `traits` tell fits of one kind apart. So may the `hints`, but a user may also
    change those between two starts.
    """

    kind: dict[str, str] = field(default_factory=dict)
    traits: dict[str, str] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)


class Configure(Message):
    """Opens a job: one call of `fit`, `validate`, `test` or `predict`. `fit` numbers the script's fits from 1."""

    settings: Settings
    run_dir: str
    run_dir_chosen: bool = False
    fit: int = 0
    call: str = "fit"
    identity: Identity = field(default_factory=Identity)


class Gather(Message, kw_only=True):
    """With `regroup`, the answer brings a new view; with `admit`, also the ranks that wait to join."""

    tag: str
    site: str
    data: bytes = b""
    regroup: bool = False
    admit: bool = False


class Seed(Message):
    """Make `source`'s model the average. With `keeps_start`, its trained values are the average's already.

    `digest` is the fingerprint of this rank's own.
    """

    layout: Layout
    source: int
    keeps_start: bool = False
    digest: str = ""


class Pool(Message, kw_only=True):
    """Average the tensors of a `lane`, which is not the model's. This rank has no last average there if it `is_new`."""

    lane: int
    layout: Layout
    mass: float
    is_new: bool


class Stretch(Message, kw_only=True):
    """A segment's data: from `ledger` until that holds `limit` steps.

    They are a list of `total` steps, or so many `sources` of `Shards`, or else a stream for each of the `readers`.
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
    """A segment's clock: it runs from `tick` to `stop`, and a tick is `nominal` of the cohort's steps.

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
    """What a rank knows of how the script counts steps. Its clock has `shown` this tick, and waits for its `marks`.

    The script accumulates gradients by hand over `accumulation` batches, of which this rank has `begun` so many.
    With `asks_for_last`, it reads `is_last_batch`. A `sign` says why it needs every rank to take DDP's steps.
    """

    shown: int = 0
    marks: tuple[int, ...] = ()
    accumulation: int = 1
    begun: int = 0
    asks_for_last: bool = False
    sign: str = ""


class Needs(Message, kw_only=True):
    """With `last_step` the rank is not idle in the last window, and with `aligned` none leaves it unfinished either.

    Where that window `ends_epoch`, a rank that steps before it gets a step in it too, to tell as its last batch.
    With `even`, its data last only for an equal share of the steps. It `wants` to hold so many sources.
    With `exact`, its clock counts on the cohort having DDP's ranks.
    If it has an `own_tick`, all ranks take every tick, and this one goes on from there. With `mixed`, ranks that step
    on slices all have one mass. If it has a `quota`, it takes just so many steps in the segment.
    Its trained values are `mostly_tables` if embeddings hold more than half of them.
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
    """What the tuner starts from. `span` is the share of the whole `fit` that is done at the segment's two ends.

    `max_time` ends the fit in `seconds`, if it is set.
    """

    window: int = 0
    costs: tuple[float, ...] = ()
    span: tuple[float, float] = (0.0, 0.0)
    seconds: float | None = None


class Begin(Message, kw_only=True):
    """Opens a segment. `progress` goes into a recovery file."""

    stretch: Stretch
    ticks: Ticks
    needs: Needs
    pace: Pace
    progress: Progress = field(default_factory=dict)

    def share_of_fit(self, done: int) -> float:
        """How much of the whole `fit` is over once the ledger holds `done` steps."""
        (first, last), start = self.pace.span, self.stretch.ledger.done
        return first + (last - first) * (done - start) / max(1, self.stretch.limit - start)


Request = Configure | Gather | Seed | Pool | Begin


class Standing(Message, kw_only=True):
    """Where a rank stands when it hands in a window. Unless `blocking`, it goes on stepping.

    With `skip`, it takes no more steps in this epoch.
    """

    window: int
    steps: int
    tick: int = 0
    blocking: bool = True
    pause: bool = False
    skip: bool = False
    exhausted: bool = False
    calls_collectives: bool = False


class Bequest(Message, kw_only=True):
    """What a rank has logged and measured: its `latest` sums, and the `pieces` of its lists.

    The pieces add to its earlier ones, unless they start `anew`.
    """

    epoch: int
    latest: bytes
    pieces: tuple[bytes, ...]
    anew: bool = False


class Report(Message, kw_only=True):
    """A rank's window is over and its snapshot is ready. `bequest` is for the others, should the rank be lost.

    `ranges` are its part of a lead's bounds. It has `strayed` if it did not begin at the cohort's start, and
    `start` is the fingerprint of what it took that start to be. `flattening` is the seconds that it needed for that.
    """

    standing: Standing
    timing: Timing
    tallies: tuple[int, ...] = ()
    loss: float | None = None
    finite: bool = True
    counting: Counting = field(default_factory=Counting)
    bequest: Bequest | None = None
    ranges: tuple[float, ...] = ()
    strayed: bool = False
    start: int = 0
    flattening: float = 0.0
    reading: Reading | None = None


class Describe(Message):
    """What the cohort trains, in the script's `call`. From a joining rank it also asks for the optimizers' state."""

    signature: dict[str, str]
    call: int = 0


class Prepared(Message):
    """A joining rank has that state, and waits to be let in."""


class Stop(Message):
    reason: str
    text: str


class Leave(Message):
    pass


class Fail(Message, kw_only=True):
    """With `machine`, only this rank is lost. Otherwise the run ends, for `reason`.

    It is `lasting` if a restart would meet it again, though the reason is usually that of a machine.
    """

    text: str
    machine: bool = False
    reason: str = "exception"
    position: int = -1
    lasting: bool = False


class Halted(Message):
    can_save: bool


class Saved(Message):
    path: str | None


class JobDone(Message):
    pass


class Account(Message, kw_only=True):
    """An epoch's samples, for the run record. `skipped` is None if a lost stream did not say how many it had."""

    epoch: int
    data: str
    samples: int
    skipped: int | None
    complete: bool


class Device(Message, kw_only=True):
    """For the run record: a rank's `device` as torch spells it, and its `peak` memory so far, in bytes."""

    device: str
    name: str
    peak: int
    capacity: int


class Doing(Message):
    """For the run record: from now on the cohort evaluates or saves, or with an empty `activity` does neither."""

    activity: str


class Evaluated(Message):
    """For the run record: the losses that the last evaluation logged."""

    values: dict[str, float]


ForRecord = Device | Doing | Evaluated


class SumUp(Message):
    """Asks for the text that ends a `fit`, which comes in an Answer."""


class StoreOp(Message):
    """An operation on the key-value store behind `torch.distributed`: set, add, get or take."""

    op: str
    key: str
    value: bytes = b""


class Wrote(Message, kw_only=True):
    """`path` is as all ranks spell it, and `file` where that is on the writer's host, unless it is a URL.

    Unless `fit` is 0, that fit of the script can be resumed from this checkpoint.
    """

    path: str
    file: str
    fit: int = 0
    step: int = 0


class Dropped(Message):
    path: str


class Discard(Message):
    """Nobody will get what was put under this key any more."""

    key: str


class Restart(Message, kw_only=True):
    """Rank 0's `record` of what a resume needs beside the model, at a boundary between two segments.

    It goes with the checkpoints that are written at this `step`, and with `progress` into a recovery file. Once the
    boundary is `complete`, it only replaces the record of those checkpoints.
    """

    step: int
    record: str
    progress: Progress = field(default_factory=dict)
    complete: bool = False


class Logging(Message):
    """Where the fit's loggers write."""

    places: tuple[dict[str, str], ...]


OnFile = Wrote | Dropped | Discard | Restart | Logging


# Bulk. A rank hands a file to its agent, or asks it for one.

SENDER_LOST = "its sender's host is lost"


class Put(Message, kw_only=True):
    """Leave a file with the coordinator under these keys, or the `error` that kept it from being written.

    A `copy` is of the checkpoint whose path is the key. It goes into the run folder, and a Delivery says where.
    For any other file the Delivery comes at once.
    """

    keys: tuple[str, ...]
    number: int = 0
    file: Handle | None = None
    error: str = ""
    copy: bool = False
    shutdown: bool = False
    outlasts_job: bool = False


class Get(Message):
    key: str
    copy: bool = False
    number: int = 0


class Delivery(Message):
    """For the request with that `number`. `text` is the place of a copy, or the reason why there is no `file`."""

    number: int
    file: Handle | None
    text: str


class Upload(Message):
    transfer: int
    put: Put


class Download(Message):
    transfer: int
    get: Get


class Part(Message, kw_only=True):
    transfer: int
    data: bytes
    last: bool
    error: str = ""


class Uploaded(Message):
    transfer: int
    place: str


# From the coordinator to ranks.


class RunPlace(Message, kw_only=True):
    """`run` is the name that it had before any resume, and `states_dir` what `--resume` takes for it.

    The record is in `folder`. A stop's file has `mark` in its name. `fit` is the run's number for the running fit,
    which stays the same if a later start skips earlier fits. The fit `continues` if an earlier start has begun it,
    and its loggers then wrote to `loggers`.
    """

    run: str = ""
    folder: str = ""
    states_dir: str = ""
    mark: str = ""
    fit: int = 0
    is_resumed: bool = False
    continues: bool = False
    loggers: tuple[dict[str, str], ...] = ()


class Configured(Message, kw_only=True):
    """A fit goes on from `resume`, if that is given: a file on the coordinator's host, or a URL.

    Rank 0 prints the `line`, unless it is empty.
    """

    view: View
    place: RunPlace
    resume: str = ""
    line: str = ""


class Gathered(Message):
    """`parts` lacks the members that died. `fresh` ones have just joined, and those that are `asking` will."""

    parts: dict[int, bytes]
    view: View | None = None
    fresh: tuple[int, ...] = ()
    asking: tuple[int, ...] = ()


class Terms(Message, kw_only=True):
    """What a window is for all ranks: `total` steps, from `start` in the ledger, cut off after `seconds` unless 0.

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
    """A rank's part in a window. `lease` starts with the positions to step, and goes on with those to prefetch.

    Where all ranks take every tick, this one begins the window at `own_tick`, and may have `slices` for its lease.
    Elsewhere it shows the round steps of its `grain`.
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
    """End this window after the current step, but not before the clock is at `tick`."""

    window: int
    tick: int = 0


class Outcome(Message, kw_only=True):
    """What all ranks learn from a window. `tick` is the furthest that any rank's clock has gone.

    Where all ranks take every tick, it is the last that all of them have taken.
    """

    report: WindowReport
    ledger: LedgerState
    tallies: tuple[int, ...]
    tick: int
    ended: bool
    drained: bool
    view: View | None


class Answer(Message):
    value: bytes | None = None


class Abort(Message, kw_only=True):
    """With `alone` no coordinator will answer, and `save` says whether this rank writes a checkpoint."""

    reason: str
    text: str
    alone: bool = False
    save: bool = False


class Save(Message):
    pass


class Released(Message):
    path: str | None


# A round. Relays carry it out in the cpu modes, and ranks in the nccl modes.


class Reduce(Message, kw_only=True):
    """With `seed`, the one weighted member's bytes become the average. `hosts` is empty if no root is needed.

    A seed that `keeps_start` changes no trained value. A host that `has_seed` is not sent it. A `lane` that starts
    `anew` takes its last average to be zero.
    """

    round: int
    weights: dict[int, Weight]
    rule: OuterRule
    seed: bool = False
    keeps_start: bool = False
    hosts: int = 0
    wire_dtype: str = "float32"
    overlapped: bool = False
    group: tuple[int, ...] = ()
    generation: int = 0
    has_seed: bool = False
    lane: int = 0
    anew: bool = False


class Chunk(Message):
    """A piece of a sum. Empty `data` stands for zeros."""

    round: int
    index: int
    data: bytes
    lane: int = 0


class Staged(Message, kw_only=True):
    """A relay has worked `seconds` on the round. For the rest of it, it waited for the link."""

    round: int
    ranks: dict[int, Products]
    mean: MeanProducts
    handle: Handle | None = None
    seconds: float = 0.0


class Spoiled(Message):
    """These members' values are not finite."""

    round: int
    members: tuple[int, ...]


class Broken(Message):
    """The process group failed in this round."""

    round: int
    text: str


class Commit(Message, kw_only=True):
    """Round 0 had no mass and changes nothing. `plans` names every member that it is for.

    The agent adds the memory that holds the `average`.
    The `following` round is carried out as soon as the ranks have reported on these plans, with no further word.
    On a `lane`, the members that were `left_out` keep their own values.
    """

    round: int
    scale: float = 1.0
    lead: Lead | None = None
    outcome: Outcome | None = None
    plans: dict[int, Plan | None] = field(default_factory=dict)
    average: Handle | None = None
    following: Reduce | None = None
    lane: int = 0
    left_out: tuple[int, ...] = ()


# From the command line to the coordinator, which answers with Finish.


class Control(Message):
    verb: str
