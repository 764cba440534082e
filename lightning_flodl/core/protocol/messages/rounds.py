"""The messages of a round, which is one try at an average. Relays carry it out, or in the nccl modes ranks."""

from dataclasses import field

from ...averaging.layout import Layout
from ...averaging.mass import MeanProducts, Products, Weight
from ...averaging.outer import Lead
from ...options import OuterRule
from .base import Handle, Message
from .windows import Outcome, Plan


class Share(Message):
    """The memory of a rank's snapshots, and that of its `start` while it has one, from which its steps are measured.

    With no `slot`, the rank is done with that lane.
    """

    layout: Layout
    slot: Handle | None
    start: Handle | None = None
    lane: int = 0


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
