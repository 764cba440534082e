"""Copies the states of rank 0's callbacks to all ranks.

Such a state, a moving average for example, follows each rank's own steps, and so comes to differ between ranks.
"""

from ...engine.model import followers
from ...engine.model.model import CohortModel
from ..lightning.callbacks import Callbacks
from ..lightning.types import Callback


def keeping_state(callbacks: Callbacks) -> dict[str, Callback]:
    """The callbacks that have a `state_dict` of the user's own, by their state keys.

    Lightning's own callbacks decide on values that all ranks have, so their states are alike already.
    """
    return {each.state_key: each for each in callbacks.trainer.callbacks if callbacks.has_own(each, "state_dict")}


def share(callbacks: Callbacks, model: CohortModel) -> None:
    followers.share(keeping_state(callbacks), model)
