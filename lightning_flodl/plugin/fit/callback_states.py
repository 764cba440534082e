"""Copies the states of rank 0's callbacks to all ranks.

Such a state, a moving average for example, follows each rank's own steps, and so comes to differ between ranks.
"""

import logging
import pickle
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ...engine.checkpoint import values
from ...engine.checkpoint.types import StateDict
from ...engine.model.model import CohortModel
from ...rank import lanes
from ..lightning.callbacks import Callbacks
from ..lightning.types import Callback

log = logging.getLogger(__name__)


def keeping_state(callbacks: Callbacks) -> dict[str, Callback]:
    """The callbacks that have a `state_dict` of the user's own, by their state keys.

    Lightning's own callbacks decide on values that all ranks have, so their states are alike already.
    """
    return {each.state_key: each for each in callbacks.trainer.callbacks if callbacks.has_own(each, "state_dict")}


def share(callbacks: Callbacks, model: CohortModel) -> None:
    keepers = keeping_state(callbacks)
    states = model.share(lanes.CALLBACKS, partial(_states_of, keepers))
    # Rank 0 has its own states, unless the wire has rounded them.
    if not model.reducer.cohort.leads or model.settings.averaging.wire_dtype != "float32":
        for name in keepers.keys() & states.keys():
            _load(keepers[name], states[name], callbacks.trainer.strategy.root_device)


def _states_of(keepers: dict[str, Callback]) -> dict[str, object]:
    states: dict[str, object] = {}
    for name, callback in keepers.items():
        state = callback.state_dict()
        try:
            pickle.dumps(tree_map_only(Tensor, lambda _: None, state))
        except Exception as error:  # No checkpoint could hold it either.
            log.debug("flodl: the state of %s cannot be pickled: %s", name, error)
        else:
            states[name] = values.copied(state)
    return states


def _load(callback: Callback, state: StateDict, device: torch.device) -> None:
    """Load a state into a callback, and fill the callback's tensors in place.

    `load_state_dict` alone is not enough: some callbacks only put aside what they load until a fit starts.
    """
    own = callback.state_dict()
    if values.are_same(own, state):
        return
    own_leaves, own_form = tree_flatten(own)
    leaves, form = tree_flatten(state)
    if form == own_form:
        state = tree_unflatten(map(_filled, own_leaves, leaves), form)
    elif any(isinstance(leaf, Tensor) and leaf.device == device for leaf in own_leaves):
        state = tree_map_only(Tensor, lambda tensor: tensor.to(device), state)
    callback.load_state_dict(state)


def _filled(own: object, value: object) -> object:
    if not (isinstance(own, Tensor) and isinstance(value, Tensor)):
        return value
    if own.shape == value.shape and own.dtype == value.dtype:
        with suppress(RuntimeError):  # It is expanded, or was made in inference mode.
            if not own.cpu().equal(value):
                own.detach().copy_(value)
            return own
    return value.to(own.device)
