"""The messages of a round, which is one try at an average. Relays carry it out, or in the nccl modes ranks."""

from dataclasses import field

from ...averaging.layout import Layout
from ...averaging.mass import MeanProducts, Products, Weight
from ...averaging.outer import Lead
from ...options import OuterRule
from .base import Handle, Message
from .windows import Outcome, Plan


class Share(Message):
    """Gives a rank's agent the shared memory from which the relay reads that rank's model.

    `slot` holds the rank's snapshots. While the rank has a `start`, its steps are measured from that. With no `slot`,
    the rank is done with that lane.
    """

    layout: Layout
    slot: Handle | None
    start: Handle | None = None
    lane: int = 0


class Seed(Message):
    """Asks for a round that makes `source`'s model the average, and so gives it to all ranks.

    With `keeps_start`, that model's trained values are the average's already. `digest` is the fingerprint of the
    sender's own model.
    """

    layout: Layout
    source: int
    keeps_start: bool = False
    digest: str = ""


class Pool(Message, kw_only=True):
    """Asks for a round that averages tensors other than the model's, on a `lane` of their own.

    With `is_new`, the sender has no last average on that lane.
    """

    lane: int
    layout: Layout
    mass: float
    is_new: bool


class Reduce(Message, kw_only=True):
    """Tells a host's relay, or in the nccl modes each rank, to carry out a round with these `weights`.

    With `seed`, the one weighted member's bytes become the average. A seed that `keeps_start` changes no trained value.
    A host that `has_seed` is not sent it.

    `hosts` counts the hosts that send to the root, and is 0 if no root is needed. A `lane` that starts `anew` takes its
    last average to be zero.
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
    """Carries a piece of a round's sum between a relay and the root. Empty `data` stands for zeros."""

    round: int
    index: int
    data: bytes
    lane: int = 0


class Staged(Message, kw_only=True):
    """Tells the coordinator that a host or a rank has a round's result ready, and waits for the Commit.

    A relay has worked `seconds` on the round. For the rest of the round, it waited for the link.
    """

    round: int
    ranks: dict[int, Products]
    mean: MeanProducts
    handle: Handle | None = None
    seconds: float = 0.0


class Spoiled(Message):
    """Tells the coordinator that a round has failed, because these members' values are not finite."""

    round: int
    members: tuple[int, ...]


class Broken(Message):
    """Tells the coordinator that the process group has failed in this round."""

    round: int
    text: str


class Commit(Message, kw_only=True):
    """Makes a round's result the new average, and brings each rank its next plan, if there is one.

    Round 0 had no mass and changes nothing. `plans` names every member that the message is for. The agent adds the
    memory that holds the `average`.

    The `following` round is carried out as soon as the ranks have reported on these plans, with no further word. On a
    `lane`, the members that were `left_out` keep their own values.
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
