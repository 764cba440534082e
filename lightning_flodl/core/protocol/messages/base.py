"""Defines the base classes of all messages, and the list of the types that may be sent."""

from dataclasses import dataclass, field

from typing_extensions import dataclass_transform

from ...averaging.layout import Layout, Region, TensorSpec
from ...averaging.mass import MeanProducts, Products, Weight
from ...averaging.outer import Lead
from ...options import Averaging, OuterRule, Pacing, Resilience, Settings
from ...pacing.ledger import LedgerState, Reading
from ...pacing.slices import GlobalBatches, Slice
from ...pacing.sources import Leased
from ...pacing.speed import Timing
from ...report import WindowReport
from ...values import JsonObject

TYPES: list[type] = [
    *(Layout, Region, TensorSpec, Lead, LedgerState, MeanProducts, Products, Weight, Timing, WindowReport),
    *(GlobalBatches, Slice, Leased, Reading, Averaging, OuterRule, Pacing, Resilience, Settings),
]


Progress = JsonObject  # What a recovery file holds beside the average, as JSON.


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Struct:
    """Makes each subclass a dataclass, and adds those of this package to the types that may be sent.

    Subclasses are frozen and `kw_only` for the type checker alone: at run time, either would slow each of a window's
    many messages.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(cls)
        if cls.__module__.startswith(f"{__package__}."):
            TYPES.append(cls)


class Message(Struct):
    """Marks a dataclass as one that processes can send. Those with more than three fields are built by keyword."""


class Handle(Message):
    """Names shared memory or a file, whose descriptor has gone ahead over a Unix socket."""

    inode: int
    nbytes: int


class View(Message):
    """Lists the cohort's members in rank order, with the name of each one's host. `nodes` numbers those hosts."""

    members: tuple[int, ...]
    hosts: tuple[str, ...]
    nodes: tuple[int, ...]
