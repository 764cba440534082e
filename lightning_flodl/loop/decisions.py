"""Gives every rank what rank 0's code has decided between two spans.

Many scripts evaluate on rank 0 alone, and then lower a learning rate or note a best loss there. Others evaluate on a
part of the data on each rank. Either way the ranks would go on with different rates, for the rest of the run.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, repeat

from torch import Tensor

from ..core.protocol.messages import Struct
from ..engine.checkpoint import values
from ..engine.checkpoint.types import StateDict
from .objects import MOST_BYTES, Objects

# A parameter group may also hold what suits one device, and an optimizer's own counts. Those stay with their rank.
_OPTIONS = ("lr", "initial_lr", "weight_decay", "momentum", "betas")


class Decisions(Struct):
    """Holds the options of each parameter group, the schedulers' states, and the entries of each dict that changed."""

    options: list[StateDict]
    schedulers: list[StateDict]
    entries: list[dict[Hashable, object]]


def _changed(now: Mapping[Hashable, object], before: Mapping[Hashable, object]) -> dict[Hashable, object]:
    """An entry that changes only inside spans, such as a running sum, is each rank's own."""
    small = {key: value for key, value in now.items() if values.size_of(value) <= MOST_BYTES}
    return {key: value for key, value in small.items() if key not in before or not values.are_same(value, before[key])}


def take(objects: Objects, dicts_before: Sequence[Mapping[Hashable, object]]) -> Decisions:
    """`dicts_before` are copies from the last span's end."""
    return Decisions(
        options=[{name: group[name] for name in _OPTIONS if name in group} for group in objects.groups],
        schedulers=objects.scheduler_states(),
        entries=list(map(_changed, objects.dicts, chain(dicts_before, repeat({})))),
    )


def adopt(objects: Objects, decisions: Decisions) -> None:
    for group, options in zip(objects.groups, decisions.options, strict=False):
        for name, value in options.items():
            if isinstance(own := group.get(name), Tensor):
                own.fill_(float(value))  # A compiled step holds on to this tensor.
            else:
                group[name] = value
    for scheduler, state in zip(objects.schedulers, decisions.schedulers, strict=False):
        scheduler.load_state_dict(scheduler.state_dict() | state)
    for own, entries in zip(objects.dicts, decisions.entries, strict=False):
        objects.update_dict(own, entries)
