"""Merges what the pieces of a batch log into the one `self.log` call that the whole batch would have made."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ....data.pieces import weighted_mean
from ...lightning import types as pl
from .piece_metrics import PieceMetrics


class Entry(NamedTuple):
    """One `self.log` call by a piece of `samples` samples. `guessed` is the size that Lightning would infer, or 0."""

    value: object
    options: dict[str, Any]
    samples: int
    guessed: int = 0


def reduction_of(options: Mapping[str, object]) -> str:
    return str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()


def weights_of(entries: Sequence[Entry]) -> tuple[list[int], int]:
    """Each piece's weight in a mean, and the batch's. A `batch_size` that ignores the piece is the batch's own."""
    sizes = [entry.samples for entry in entries]
    given = [entry.options["batch_size"] or entry.guessed or entry.samples for entry in entries]
    unrelated = len(set(sizes)) > 1 or given[0] in (1, sum(sizes)) or entries[0].guessed
    fixed = given != sizes and len(set(given)) == 1 and unrelated
    return (sizes, given[0]) if fixed else (given, sum(given))


class PieceLogs:
    """Stands in for a result collection's `log` while a batch's pieces run, and then passes the merged calls on."""

    def __init__(self, metrics: PieceMetrics) -> None:
        self.metrics = metrics
        self.entries: dict[tuple[str, str, int], list[Entry]] = defaultdict(list)
        self.begin_piece(0, int)

    def begin_piece(self, samples: int, guess: Callable[[], int]) -> None:
        """`guess` gives what Lightning takes for the piece's size."""
        self.guess = cache(guess)
        self.samples = samples
        self.calls = Counter[tuple[str, str]]()

    def log(self, fx: str, name: str, value: object, **options: object) -> None:
        self.calls[fx, name] += 1
        if isinstance(value, Metric) and options["on_step"]:
            self.metrics.logged_for_step(value)
        value = value.detach() if isinstance(value, Tensor) else value
        is_mean = (
            isinstance(value, Tensor) and options["on_epoch"] and reduction_of(options) not in ("sum", "max", "min")
        )
        guessed = self.guess() if is_mean and options["batch_size"] is None else 0
        self.entries[fx, name, self.calls[fx, name]].append(Entry(value, options, self.samples, guessed))

    def pass_on(self, results: pl.Results) -> None:
        for (fx, name, _), entries in self.entries.items():
            values = [entry.value for entry in entries if isinstance(entry.value, Tensor)]
            (value, options, *_) = entries[-1]
            weights, size = weights_of(entries)
            how = reduction_of(options)
            if isinstance(value, Tensor) and how in ("sum", "max", "min"):
                value = getattr(torch.stack(values), how)()
            elif isinstance(value, Tensor):  # A torchmetrics Metric has added the pieces up itself.
                value = weighted_mean(values, weights)
            results.log(fx, name, value, **options | {"batch_size": size})
            results.batch_size = size if entries[0].guessed else results.batch_size
