"""What Lightning's Tuner leaves on a Trainer while it searches."""

from .types import Trainer


def only_tunes(trainer: Trainer) -> bool:
    """The Tuner calls `fit`, ends it early and puts the model back."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
