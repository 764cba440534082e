"""The messages by which a host and its ranks arrive, show that they are alive, and go."""

from dataclasses import field

from .base import Handle, Message, View

# What a rank is doing, as its agent reads it from the rank's pulse. It is PAUSED by its user or by a blocked terminal.
PATIENT = 0
STEPPING = 1
WAITING = 2
PAUSED = 3


class Hello(Message, kw_only=True):
    """`local` marks the coordinator's own host. Hosts rank by `order`, and then as they were admitted."""

    name: str
    devices: tuple[str, ...]
    local: bool = False
    order: int = 0
    descriptor_socket: bytes = b""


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


class Control(Message):
    verb: str


class Attach(Message):
    slot: int
    pid: int
    pulse: Handle
    descriptor_socket: bytes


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


class Describe(Message):
    """What the cohort trains, in the script's `call`. From a joining rank it also asks for the optimizers' state."""

    signature: dict[str, str]
    call: int = 0


class Prepared(Message):
    """A joining rank has that state, and waits to be let in."""


class Leave(Message):
    pass
