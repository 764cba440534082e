"""Recognizes a `fit` that Lightning's Tuner runs, by what the Tuner leaves on the Trainer while it searches."""

from .types import Trainer


def only_tunes(trainer: Trainer) -> bool:
    """Whether this `fit` is only a search by the Tuner, which ends it early and puts the model back."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
