"""Defines the restart record: what a resume needs, besides the model, to end as an unbroken run does."""

import logging
import math
from dataclasses import asdict, dataclass, field, fields
from typing import cast

from torch import Tensor

from ...core.version import CHECKPOINT_FORMAT, check_format
from ...engine.checkpoint import values
from ...engine.checkpoint.types import StateDict
from ...engine.model.followers import Stateful
from ...engine.progress import decode, encode
from ..lightning.callbacks import Callbacks
from . import schedule

KEY = "restart"
# The most that a callback's state may take in a record that goes to the coordinator.
MOST_BYTES = 2**20
DATAMODULE = "the datamodule"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Boundary:
    """Describes what Lightning does between two segments: checkpoints by steps, a validation, plateau schedulers.

    The segment runs until the tick `stop`, or has been ended earlier and so `reached` its boundary. Callbacks that wait
    for a step are `due` there. The rest of the epoch may be `skipped`, and a validation `forced`.
    """

    stop: float = math.inf
    reached: bool = False
    due: bool = False
    skipped: bool = False
    forced: bool = False


@dataclass
class Restart:
    """Holds the state of a fit's callbacks, metrics and schedulers, with which a resume runs its hooks again.

    The fit has yet to pass the `boundary`, if there is one. Its epoch is `closed` once the last hook of it has run.

    `states` has each callback's `state_dict`, but for those that were `too_large`. `epoch_so_far` has what each rank
    has gathered in the epoch.
    """

    boundary: Boundary | None
    closed: bool
    verdicts: list[dict[str, object]]
    metrics: dict[str, Tensor]
    frozen: list[str]
    epoch_so_far: list[StateDict]
    states: dict[str, StateDict] = field(default_factory=dict)
    schedule: str = ""
    progress: StateDict = field(default_factory=dict)
    too_large: list[str] = field(default_factory=list)
    kept_schedulers: dict[str, StateDict] = field(default_factory=dict)

    @classmethod
    def of(cls, callbacks: Callbacks, boundary: Boundary | None, epoch_so_far: list[StateDict]) -> "Restart":
        """Record the Trainer as it is now. The record's `states` are the live ones, and not copies."""
        parameters = callbacks.trainer.lightning_module.named_parameters()
        return cls(
            boundary=boundary,
            closed=False,
            verdicts=values.copied(callbacks.verdicts()),
            metrics=values.copied(callbacks.shown_metrics()),
            frozen=[name for name, parameter in parameters if not parameter.requires_grad],
            epoch_so_far=epoch_so_far,
            states={name: state for name, owner in owners(callbacks).items() if (state := owner.state_dict())},
            schedule=schedule.encode(callbacks.trainer),
            kept_schedulers={
                name: cast(StateDict, values.plain(each.state_dict()))
                for name, each in callbacks.kept_schedulers.items()
            },
        )

    def apply(self, callbacks: Callbacks) -> None:
        """Bring the Trainer back to this record."""
        trainer = callbacks.trainer
        load_states(callbacks, self.states)
        callbacks.load_unsaved_state(self.verdicts)
        device = trainer.strategy.root_device
        callbacks.shown_metrics().update({name: value.to(device) for name, value in self.metrics.items()})
        schedule.load(trainer, self.schedule)
        for name in self.kept_schedulers.keys() & callbacks.kept_schedulers.keys():
            scheduler = callbacks.kept_schedulers[name]
            scheduler.load_state_dict(scheduler.state_dict() | values.copied(self.kept_schedulers[name]))
        frozen = set(self.frozen)
        for name, parameter in trainer.lightning_module.named_parameters():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)

    def for_checkpoint(self) -> StateDict:
        """The record in plain types, less what Lightning's own keys in a checkpoint hold."""
        names = ("closed", "verdicts", "metrics", "frozen", "epoch_so_far", "kept_schedulers")
        stored = {name: getattr(self, name) for name in names}
        return stored | {"boundary": self.boundary and asdict(self.boundary)}

    def as_text(self) -> str:
        """The record as text for the coordinator. A callback's state that is large or unpicklable is only named."""
        states = {name: _pickled(state) for name, state in self.states.items()}
        stored = self.for_checkpoint() | {
            "version": CHECKPOINT_FORMAT,
            "schedule": self.schedule,
            "progress": self.progress,
            "states": {name: text for name, text in states.items() if text},
            "too_large": [name for name, text in states.items() if not text],
        }
        return encode(stored)

    @classmethod
    def from_dict(cls, stored: StateDict) -> "Restart":
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known["boundary"] = stored["boundary"] and Boundary(**stored["boundary"])
        return cls(**known)

    @classmethod
    def from_text(cls, text: str, *, trusted: bool) -> "Restart":
        """Unless the text is `trusted`, callbacks' states are read as `weights_only=True` reads a checkpoint."""
        stored = decode(text)
        check_format(stored.get("version"), CHECKPOINT_FORMAT, "The restart record of this state")
        states = {name: decode(each, trusted=trusted) for name, each in stored["states"].items()}
        return cls.from_dict(stored | {"states": states})


def owners(callbacks: Callbacks) -> dict[str, Stateful]:
    """The callbacks and the datamodule, by the keys that their states have in a record."""
    found: dict[str, Stateful] = {callback.state_key: callback for callback in callbacks.trainer.callbacks}
    datamodule = getattr(callbacks.trainer, "datamodule", None)
    return found if datamodule is None else found | {DATAMODULE: datamodule}


def load_states(callbacks: Callbacks, states: dict[str, StateDict]) -> None:
    """Load the states into the callbacks and the datamodule, except where one has its state already."""
    for name, owner in owners(callbacks).items():
        if name not in states or callbacks.is_a(owner, "Timer"):  # A Timer's time has gone by all the same.
            continue
        if not values.are_same(owner.state_dict(), states[name]):
            owner.load_state_dict(values.copied(states[name]))


def _pickled(state: object) -> str:
    if values.size_of(state) > MOST_BYTES:
        return ""
    try:
        text = encode(values.copied(state))
    except Exception as error:  # A run that saves no checkpoint does not need states that can be pickled.
        log.debug("flodl: a callback's state cannot be pickled: %s", error)
        return ""
    return text if len(text) < 2 * MOST_BYTES else ""
