"""The messages by which a host and its ranks arrive, show that they are alive, and go."""

from dataclasses import field

from .base import Handle, Message, View

# What a rank is doing, as its agent reads it from the rank's pulse. It is PAUSED by its user or by a blocked terminal.
PATIENT = 0
STEPPING = 1
WAITING = 2
PAUSED = 3


class Hello(Message, kw_only=True):
    """Introduces a host and its devices to the coordinator.

    `local` marks the coordinator's own host. Hosts rank by `order`, and then as they were admitted.
    """

    name: str
    devices: tuple[str, ...]
    local: bool = False
    order: int = 0
    descriptor_socket: bytes = b""


class Admitted(Message):
    """Answers Hello with the host's number and name in the run. `overrides` are the launcher's `--set` words."""

    host: int
    name: str
    run: str
    overrides: tuple[str, ...] = ()


class Holds(Message):
    """Names the newest state of this run that a host has saved without the coordinator. `fit` is 0 if it has none."""

    fit: int = 0
    step: int = 0


class Wanted(Message):
    """Asks a host to upload the state that it holds, as a copy with this name."""

    name: str


class DataHello(Message):
    """Opens a host's second connection, which carries chunks and bulk."""

    host: int


class Seat(Message, kw_only=True):
    """Tells an agent to start a rank in this slot.

    A `joining` rank starts up on its own. It passes over the script's Trainer calls before the one that is numbered
    `call`.
    """

    member: int
    slot: int
    view: View
    joining: bool = False
    call: int = 0


class Beat(Message):
    """Shows that its sender is alive. Agents and the coordinator send it to each other.

    From an agent, `pulses` maps each member to its activity and the seconds since it last made progress. With `moving`,
    a transfer to that host has gone on since its last heartbeat. `steps` maps each member to the window of its last
    step, and the steps that it has taken in that window.
    """

    timeout: float = 0.0
    pulses: dict[int, tuple[int, float]] = field(default_factory=dict)
    moving: bool = False
    steps: dict[int, tuple[int, int]] = field(default_factory=dict)


class FromRanks(Message):
    """Carries messages from a host's ranks to the coordinator, each with the member that sent it."""

    items: tuple[tuple[int, Message], ...]


class ToRanks(Message):
    """Carries one message from the coordinator to these members of a host."""

    members: tuple[int, ...]
    item: Message


class Exited(Message, kw_only=True):
    """Tells the coordinator that a rank's process is gone.

    `code` is None unless the agent knows how the process ended, as it does for one that it has started. `position` is
    the step that the rank was at.
    """

    member: int
    cause: str
    code: int | None = None
    position: int = -1
    attached: bool = True
    vital: bool = False


class Vacancy(Message):
    """Tells the coordinator that the agent will start another rank in this slot."""

    slot: int


class Evict(Message):
    """Tells an agent to end this member's process, since the run has dropped it."""

    member: int


class Finish(Message):
    """Tells an agent that the run is over, or answers a Control.

    At a run's end, `code` is what `launch` and `join` exit with.
    """

    ok: bool
    text: str = ""
    code: int = 0


class Control(Message):
    """Brings the coordinator a command from the command line: "status", "start" or "stop"."""

    verb: str


class Attach(Message):
    """Introduces a rank's process to its agent, with the shared memory in which it shows its progress."""

    slot: int
    pid: int
    pulse: Handle
    descriptor_socket: bytes


class Welcome(Message, kw_only=True):
    """Answers Attach with the rank's seat in the run.

    With `vital`, the run cannot outlive this process. `address` is where this host reaches the coordinator, and is
    empty on the coordinator's own host.
    """

    seat: Seat
    run: str
    local: bool
    vital: bool
    address: str


class Bye(Message):
    """Tells the agent that a rank's script is over. `error` is the exception that ended it, if any."""

    error: str = ""


class Describe(Message):
    """Tells the coordinator what a rank trains in the script's `call`, so that a joining rank can be checked.

    From a joining rank it also asks for the optimizers' state.
    """

    signature: dict[str, str]
    call: int = 0


class Prepared(Message):
    """Says that a joining rank has the optimizers' state, and waits to be let in."""


class Leave(Message):
    """Asks that a rank, or all ranks of a host, may hand in their work and leave the run."""
