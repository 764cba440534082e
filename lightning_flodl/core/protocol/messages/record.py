"""What ranks tell the coordinator for the run's record."""

from .base import Message


class Account(Message, kw_only=True):
    """An epoch's samples, for the run record. `skipped` is None if a lost stream did not say how many it had."""

    epoch: int
    data: str
    samples: int
    skipped: int | None
    complete: bool


class Device(Message, kw_only=True):
    """For the run record: a rank's `device` as torch spells it, and its `peak` memory so far, in bytes."""

    device: str
    name: str
    peak: int
    capacity: int


class Doing(Message):
    """For the run record: from now on the cohort evaluates or saves, or with an empty `activity` does neither."""

    activity: str


class Evaluated(Message):
    """For the run record: the losses that the last evaluation logged."""

    values: dict[str, float]


ForRecord = Device | Doing | Evaluated


class SumUp(Message):
    """Asks for the text that ends a `fit`, which comes in an Answer."""
