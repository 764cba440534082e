"""Gives all ranks rank 0's state of the objects that follow a rank's own steps, such as a moving average."""

import logging
import pickle
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ...rank import lanes
from ..checkpoint import values
from ..checkpoint.types import StateDict
from .model import CohortModel

log = logging.getLogger(__name__)


@runtime_checkable
class Stateful(Protocol):
    """An object that can give its state, and take one."""

    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict, /) -> object: ...


def share(followers: Mapping[str, Stateful], model: CohortModel) -> None:
    states = model.share(lanes.CALLBACKS, partial(_states_of, followers))
    # Rank 0 has its own states, unless the wire has rounded them.
    if not model.reducer.cohort.leads or model.settings.averaging.wire_dtype != "float32":
        for name in followers.keys() & states.keys():
            load(followers[name], states[name], model.reducer.device)


def _states_of(followers: Mapping[str, Stateful]) -> dict[str, object]:
    states: dict[str, object] = {}
    for name, follower in followers.items():
        state = follower.state_dict()
        try:
            pickle.dumps(tree_map_only(Tensor, lambda _: None, state))
        except Exception as error:  # No checkpoint could hold it either.
            log.debug("flodl: the state of %s cannot be pickled: %s", name, error)
        else:
            states[name] = values.copied(state)
    return states


def load(follower: Stateful, state: StateDict, device: torch.device) -> None:
    """Load a state into an object, and fill its tensors in place.

    `load_state_dict` alone is not enough: some callbacks only put aside what they load until a fit starts.
    """
    own = follower.state_dict()
    if values.are_same(own, state):
        return
    own_leaves, own_form = tree_flatten(own)
    leaves, form = tree_flatten(state)
    if form == own_form:
        state = tree_unflatten(map(_filled, own_leaves, leaves), form)
    elif any(isinstance(leaf, Tensor) and leaf.device == device for leaf in own_leaves):
        state = tree_map_only(Tensor, lambda tensor: tensor.to(device), state)
    follower.load_state_dict(state)


def _filled(own: object, value: object) -> object:
    if not (isinstance(own, Tensor) and isinstance(value, Tensor)):
        return value
    if own.shape == value.shape and own.dtype == value.dtype:
        with suppress(RuntimeError):  # It is expanded, or was made in inference mode.
            if not own.cpu().equal(value):
                own.detach().copy_(value)
            return own
    return value.to(own.device)
