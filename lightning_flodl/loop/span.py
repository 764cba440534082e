"""Defines what `Cohort.train` yields."""

from collections.abc import Iterator
from typing import Any, Protocol


class Whereabouts(Protocol):
    """What a span asks of the training that it belongs to."""

    @property
    def epoch(self) -> int: ...
    @property
    def ends_epoch(self) -> bool: ...
    @property
    def ends_step(self) -> bool: ...
    def loss_weight(self) -> float: ...


class Span:
    """A stretch of training, after which all ranks stand still with one model.

    Iterate over it to its end, for this rank's batches. A slow rank may get none, and no rank knows beforehand how many
    it will get, so a span has no length.
    """

    def __init__(self, whereabouts: Whereabouts, batches: Iterator[object]) -> None:
        self._whereabouts = whereabouts
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def with_batches(self, batches: Iterator[object]) -> "Span":
        return Span(self._whereabouts, batches)

    @property
    def epoch(self) -> int:
        """The epoch, counted from 0."""
        return self._whereabouts.epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether the epoch ends with this span. For `Shards`, that is known only after the span's last batch."""
        return self._whereabouts.ends_epoch

    @property
    def ends_step(self) -> bool:
        """Whether the optimizer should step after this batch. Without accumulation or `micro_batch`, it always does."""
        return self._whereabouts.ends_step

    @property
    def loss_weight(self) -> float:
        """The factor for this batch's loss. It is `1 / accumulate`, unless the batches of a step differ in size."""
        return self._whereabouts.loss_weight()
