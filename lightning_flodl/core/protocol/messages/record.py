"""Defines the messages in which ranks tell the coordinator what goes into the run's record."""

from .base import Message


class Account(Message, kw_only=True):
    """Reports how many samples an epoch has used, for the run record.

    `skipped` is None if a lost stream did not say how many it had.
    """

    epoch: int
    data: str
    samples: int
    skipped: int | None
    complete: bool


class Device(Message, kw_only=True):
    """Reports a rank's `device` as torch spells it, and its `peak` memory so far in bytes, for the run record."""

    device: str
    name: str
    peak: int
    capacity: int


class Doing(Message):
    """Tells the run record that the cohort now evaluates or saves, or with an empty `activity` does neither."""

    activity: str


class Evaluated(Message):
    """Reports the losses that the last evaluation logged, for the run record."""

    values: dict[str, float]


class WillValidate(Message):
    """Says that the fit validates after `every` so many steps of the cohort, which is None if steps do not tell."""

    every: float | None


class ValidationCost(Message, kw_only=True):
    """Reports a rank's mean `seconds` for a validation batch, from the `timed` batches of a fit's early validation.

    A validation has so many `batches` on all ranks together. If it `is_shared`, the later ones are shared out by speed.
    """

    seconds: float
    timed: int
    batches: int
    is_shared: bool


ForRecord = Device | Doing | Evaluated | WillValidate | ValidationCost


class SumUp(Message):
    """Asks for the text that ends a `fit`, which comes in an Answer."""
