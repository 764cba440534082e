"""Describes where the cohort stands in an epoch, in the form that every checkpoint stores.

A tick is one of DDP's optimizer steps: `nominal` positions of the ledger.
"""

import base64
import io
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch

from ..core.coordinator import LIST
from ..core.pacing.ledger import LedgerState
from ..core.protocol.messages import Struct
from ..core.values import JsonObject
from ..core.version import CHECKPOINT_FORMAT, check_format
from ..rank.cohort import Record

KEY = "elche"
ANCHORS = "anchors"
# An offset in a stream, and what its stateful loaders' `state_dict` gave there.
Anchor = tuple[int, list[dict[str, Any]]]


class Basis(Record):
    """Holds what a run keeps from its start: its seeds, and the `nominal` world size that the clock is set by."""

    nominal: int = 1
    seed: int = 0
    sampler_seed: int = 0


class Extent(Struct):
    """Gives an epoch's length in the cohort's `steps`, in DDP's `batches` and in `ticks`.

    All three are infinite for an unsized stream.
    """

    steps: float
    batches: float
    ticks: float
    dealt: bool


@dataclass
class Progress:
    """Records how far the cohort has got in an epoch: its ledger, its clock, its data and its pacing."""

    nominal: int
    seed: int
    sampler_seed: int
    epoch: int = 0
    # The driver's counters at the epoch's start.
    first_step: int = 0
    first_batch: int = 0
    first_logged: int = 0
    accumulate: int = 1
    ledger: LedgerState = field(default_factory=LedgerState)
    tick: int = 0
    # How far the schedulers, the validations (in DDP's batches) and the epoch itself have been taken.
    scheduled: int = 0
    validated: int = 0
    finished: bool = False
    # The cohort's calls by hand of optimizers and schedulers, what the clock made of them, and by how many steps each
    # scheduler is ahead of the clock.
    tallies: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    ahead: tuple[int, ...] = ()
    # Under manual optimization: the optimizers' steps in a tick, or 0 if unknown, and the batches for each of them.
    rate: float = 0.0
    hand_accumulation: int = 1
    # Why the script needs equal dealing, if it has shown that, and whether the ranks are dealt DDP's batches.
    sign: str = ""
    in_step: bool = False
    # The data: what it is, the hash of the epoch's list, the samplers' generators, and who reads each stream.
    dataset: dict[str, str] = field(default_factory=dict)
    digest: str = ""
    generators: tuple[list[int], ...] = ()
    readers: tuple[int, ...] = ()
    anchors: tuple[tuple[Anchor, ...], ...] = ()
    # A few samples' fingerprints, and the random generators' states when loaders that reload were last asked for.
    samples: dict[str, str] = field(default_factory=dict)
    loader_rng: str = ""
    # Of pooled batches: the clock's length in DDP's batches, and whether the ranks divided the samples among them.
    batches: int = 0
    divided: bool = False
    # The epoch's list, if it cannot be drawn again. It is large, so copies of the progress go without it.
    drawn: dict[str, object] | None = field(default=None, init=False, repr=False)
    # Pacing.
    window: int = 0
    costs: tuple[float, ...] = ()

    @property
    def step(self) -> int:
        """The step that the run has reached, if each tick is one step."""
        return self.first_step + self.tick

    @property
    def logged_step(self) -> int:
        """The ticks since the run's start, by which loggers and schedulers count."""
        return self.first_logged + self.tick

    @property
    def basis(self) -> Basis:
        return Basis(self.nominal, self.seed, self.sampler_seed)

    def to_dict(self) -> dict[str, object]:
        """Plain types only, so that `torch.load(weights_only=True)` takes it."""
        return {"version": CHECKPOINT_FORMAT, **asdict(replace(self)), "drawn": None if self.finished else self.drawn}

    @classmethod
    def from_dict(cls, stored: JsonObject) -> "Progress":
        check_format(stored.get("version"), CHECKPOINT_FORMAT, "The El Che state in this checkpoint")
        values = {each.name: stored[each.name] for each in fields(cls) if each.init and each.name in stored}
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        progress = cls(**{**values, "ledger": _ledger_of(stored)})
        progress.drawn = stored.get("drawn")
        return progress


def _ledger_of(stored: JsonObject) -> LedgerState:
    ledger = stored["ledger"]
    if consumed := stored.get("consumed"):  # Each rank's place in its stream, in releases up to 0.2.0.
        return LedgerState(ledger["done"], len(consumed), tuple(range(len(consumed))), tuple(enumerate(consumed)))
    offsets = tuple((position, offset) for position, offset in ledger.get("offsets", ()))
    owed = tuple((start, stop) for start, stop in ledger.get("owed", ()))
    return LedgerState(ledger["done"], ledger["cursor"], tuple(ledger["open"]), offsets, ledger.get("samples", 0), owed)


def encode(value: object) -> str:
    """Turn a value into text, which the coordinator can put into a recovery file."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def decode(text: str, *, trusted: bool = False) -> Any:
    """Only a `trusted` text may hold other types than `torch.load(weights_only=True)` takes."""
    return torch.load(io.BytesIO(base64.b64decode(text)), "cpu", weights_only=not trusted)


def recovered_list(stored: Mapping[str, object]) -> dict[str, object] | None:
    """The epoch's list of batches from a recovery file, or None if the file does not have it.

    The coordinator keeps the last list that it was given, which may be that of another epoch.
    """
    if not isinstance(text := stored.get(LIST), str):
        return None
    lists: dict[object, dict[str, object]] = decode(text)
    return lists.get(stored["digest"])


@dataclass
class FitState:
    """Holds what a checkpoint needs to know of the latest `fit`, also after that fit has returned."""

    basis: Basis = field(default_factory=Basis)
    # Which of the script's fits it is, from 1; of which run; and whether `--resume` chose its checkpoint.
    number: int = 0
    # Which fit of the run it is. That differs from its number if a resumed script has skipped some.
    fit: int = 0
    run: str = ""
    is_own: bool = False
    # Whether a later fit of the script has a state that waits for it.
    runs_again: bool = False
    # The run that wrote the checkpoint which the fit began with.
    resumed_run: str = ""
    # This rank's `micro_batch` in the running call.
    micro_batch: int | None = None
    progress: Progress | None = None
    outer_state: dict[str, object] = field(default_factory=dict)
    # While a validation runs: the count of DDP's batches at which it falls.
    validating: int | None = None
    at_boundary: bool = False
    # Once the fit has been stopped: the restart record that its checkpoints get.
    restart: dict[str, Any] | None = None
    # While the fit runs: returns to the last committed average, in order to save it.
    fall_back: Callable[[], None] | None = None
