"""Every message of the protocol. docs/protocol.md shows the order in which they flow.

A `member` is a rank's process: its number never changes and is never reused, while its rank does change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar

from typing_extensions import dataclass_transform

from .layout import Layout, Region, TensorSpec
from .ledger import LedgerState
from .mass import MeanProducts, Products, Weight
from .options import Averaging, OuterRule, Pacing, Resilience, Settings
from .report import WindowReport
from .speed import Timing

_T = TypeVar("_T")
TYPES: list[type] = [
    *(Layout, Region, TensorSpec, LedgerState, MeanProducts, Products, Weight, Timing, WindowReport),
    *(Averaging, OuterRule, Pacing, Resilience, Settings),
]

# What a rank is doing, as its agent reads it from the rank's pulse.
PATIENT, STEPPING, WAITING = 0, 1, 2


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def message(kind: type[_T]) -> type[_T]:
    """Frozen for the type checker alone: at run time that makes each of a window's many messages 9 times as dear."""
    made = dataclass(slots=True)(kind)
    TYPES.append(made)
    return made


@message
class Handle:
    """Shared memory, as another process on the host can open it."""

    pid: int
    fd: int
    nbytes: int
    inode: int


@message
class View:
    """The cohort in rank order. `nodes` numbers the hosts."""

    members: tuple[int, ...]
    hosts: tuple[str, ...]
    nodes: tuple[int, ...]


# Between an agent and the coordinator.


@message
class Hello:
    """`local` marks the coordinator's own host. Hosts rank by `order`, and then as they were admitted."""

    name: str
    devices: tuple[str, ...]
    local: bool = False
    order: int = 0
    release: str = ""


@message
class Admitted:
    host: int
    name: str
    run: str


@message
class DataHello:
    """Opens a host's second connection, which carries only chunks."""

    host: int


@message
class Seat:
    """Start a rank in this slot. A `joining` rank starts up on its own, with the cohort's start-up broadcasts."""

    member: int
    slot: int
    view: View
    joining: bool = False
    broadcasts: bytes = b""


@message
class Beat:
    """From an agent, `pulses` maps each member to its activity and the seconds since it last made progress."""

    timeout: float = 0.0
    pulses: dict[int, tuple[int, float]] = field(default_factory=dict)


@message
class FromRanks:
    items: tuple[tuple[int, Any], ...]


@message
class ToRanks:
    members: tuple[int, ...]
    item: Any


@message
class Exited:
    """A rank's process is gone. `code` is None unless the agent is its parent; `position` is what it stepped."""

    member: int
    cause: str
    code: int | None = None
    position: int = -1
    attached: bool = True
    vital: bool = False


@message
class Vacancy:
    """The agent will start another rank in this slot."""

    slot: int


@message
class Evict:
    member: int


@message
class Finish:
    ok: bool
    text: str = ""


# Between a rank and its agent.


@message
class Attach:
    slot: int
    pid: int
    pulse: Handle


@message
class Welcome:
    """`vital`: the run cannot outlive this process. `address` is where this host reaches the coordinator, if far."""

    seat: Seat
    run: str
    local: bool
    vital: bool
    address: str


@message
class Bye:
    """The rank's script is over. `error` is the exception that ended it, if any."""

    error: str = ""


@message
class Share:
    layout: Layout
    slot: Handle


# From a rank to the coordinator. The first four are meetings: each ends when every living rank has sent it.


@message
class Configure:
    """Opens a job: one call of `fit`, `validate`, `test` or `predict`."""

    settings: Settings
    run_dir: str
    run_dir_chosen: bool = False


@message
class Gather:
    """With `regroup`, the answer brings a new view; with `admit`, also the ranks that wait to join."""

    tag: str
    site: str
    data: bytes = b""
    regroup: bool = False
    admit: bool = False


@message
class Seed:
    """Make `source`'s model the average."""

    layout: Layout
    source: int


@message
class Begin:
    """Opens a segment: windows until the ledger holds `limit` steps, where the clock reads `stop` ticks.

    `total` is the length of the epoch's list, or None for streams. `progress` goes into a recovery file.
    With `everyone` no rank is idle in the last window, and with `aligned` none leaves it unfinished either.
    `span` is the share of the whole `fit` that is done at the segment's two ends.
    """

    epoch: int
    total: int | None
    ledger: LedgerState
    limit: float
    stop: float
    nominal: int
    tick: int = 0
    global_step: int = 0
    steps_per_tick: float = 1.0
    tallies: tuple[int, ...] = ()
    depth: int = 0
    lockstep: bool = False
    aligned: bool = False
    everyone: bool = False
    dry: bool = False
    window: int = 0
    costs: tuple[float, ...] = ()
    span: tuple[float, float] = (0.0, 0.0)
    progress: dict[str, Any] = field(default_factory=dict)


@message
class Report:
    """A rank's window is over and its snapshot is ready. Unless `blocking`, it goes on stepping."""

    window: int
    steps: int
    mass: float
    timing: Timing
    tick: int = 0
    tallies: tuple[int, ...] = ()
    loss: float | None = None
    blocking: bool = True
    pause: bool = False
    dry: bool = False
    talks: bool = False
    finite: bool = True


@message
class Describe:
    """What the cohort trains. From a joining rank it also says that the rank is ready."""

    signature: dict[str, str]
    broadcasts: bytes = b""


@message
class Stop:
    reason: str
    text: str


@message
class Leave:
    pass


@message
class Fail:
    """With `machine`, only this rank is lost. Otherwise the run ends, for `reason`."""

    text: str
    machine: bool = False
    reason: str = "exception"
    position: int = -1


@message
class Halted:
    can_save: bool


@message
class Saved:
    path: str | None


@message
class JobDone:
    pass


@message
class StoreOp:
    """An operation on the key-value store behind `torch.distributed`: set, add, get or take."""

    op: str
    key: str
    value: bytes = b""


@message
class Keep:
    """A piece of a checkpoint for the coordinator's run folder. A negative offset removes the copy."""

    name: str
    offset: int
    data: bytes
    last: bool
    shutdown: bool = False


# From the coordinator to ranks.


@message
class Configured:
    view: View
    run_dir: str


@message
class Gathered:
    """`parts` lacks the members that died. `fresh` ones have just joined."""

    parts: dict[int, bytes]
    view: View | None = None
    fresh: tuple[int, ...] = ()


@message
class Plan:
    """A rank's window. `lease` starts with the positions to step, and goes on with those to prefetch.

    The cohort takes `total` steps, from `start` in the ledger. In a `lockstep` window every rank takes one step, so
    collectives work; a `shadow` step is taken only to keep that so, and has no mass. A `closing` window ends at once,
    and a `whole` one does not end early for any reason.
    """

    window: int
    steps: int
    lease: tuple[int, ...]
    start: int
    total: int
    final: bool
    seconds: float = 0.0
    ahead: int = 0
    lockstep: bool = False
    shadow: bool = False
    closing: bool = False
    whole: bool = False


@message
class Close:
    """End this window after the current step."""

    window: int


@message
class Outcome:
    """What all ranks learn from a window. `tick` is the furthest that any rank's clock has gone."""

    report: WindowReport
    ledger: LedgerState
    tallies: tuple[int, ...]
    tick: int
    ended: bool
    drained: bool
    view: View | None


@message
class Answer:
    value: bytes | None = None


@message
class Abort:
    """With `alone` no coordinator will answer, and `save` says whether this rank writes a checkpoint."""

    reason: str
    text: str
    alone: bool = False
    save: bool = False


@message
class Save:
    pass


@message
class Released:
    path: str | None


# A round. Relays carry it out in the cpu modes, and ranks in the nccl modes.


@message
class Reduce:
    """With `seed`, the one weighted member's bytes become the average. `hosts` is empty if no root is needed."""

    round: int
    weights: dict[int, Weight]
    rule: OuterRule
    seed: bool = False
    hosts: int = 0
    wire_dtype: str = "float32"
    overlapped: bool = False
    group: tuple[int, ...] = ()
    generation: int = 0


@message
class Chunk:
    """A piece of a sum. Empty `data` stands for zeros."""

    round: int
    index: int
    data: bytes


@message
class Staged:
    round: int
    ranks: dict[int, Products]
    mean: MeanProducts
    handle: Handle | None = None


@message
class Spoiled:
    """These members' values are not finite."""

    round: int
    members: tuple[int, ...]


@message
class Broken:
    """The process group failed in this round."""

    round: int
    text: str


@message
class Commit:
    """Round 0 had no mass and changes nothing. `plans` names every member that it is for.

    The agent adds `average`, the memory that holds the result.
    """

    round: int
    scale: float = 1.0
    outcome: Outcome | None = None
    plans: dict[int, Plan | None] = field(default_factory=dict)
    average: Handle | None = None


# From the command line to the coordinator, which answers with Finish.


@message
class Control:
    verb: str
