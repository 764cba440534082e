"""What the pieces of a batch log, merged into the one call that the whole batch would have made."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.pieces import weighted_mean
from . import types as pl


class Entry(NamedTuple):
    value: Any
    options: dict[str, Any]
    samples: int


def weights_of(entries: Sequence[Entry]) -> tuple[list[int], int]:
    """Each piece's weight in a mean, and the batch's. A `batch_size` that ignores the piece is the batch's own."""
    sizes = [entry.samples for entry in entries]
    given = [entry.options["batch_size"] or entry.samples for entry in entries]
    fixed = given != sizes and len(set(given)) == 1 and (len(set(sizes)) > 1 or given[0] in (1, sum(sizes)))
    return (sizes, given[0]) if fixed else (given, sum(given))


class PieceLogs:
    """Stands in for a result collection's `log`."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, str, int], list[Entry]] = defaultdict(list)
        self.begin_piece(0)

    def begin_piece(self, samples: int) -> None:
        self.samples, self.calls = samples, Counter[tuple[str, str]]()

    def log(self, fx: str, name: str, value: object, **options: object) -> None:
        self.calls[fx, name] += 1
        value = value.detach() if isinstance(value, Tensor) else value
        self.entries[fx, name, self.calls[fx, name]].append(Entry(value, options, self.samples))

    def pass_on(self, results: pl.Results) -> None:
        for (fx, name, _), entries in self.entries.items():
            values, (value, options, _) = [entry.value for entry in entries], entries[-1]
            weights, size = weights_of(entries)
            how = str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()
            if isinstance(value, Tensor) and how in ("sum", "max", "min"):
                value = getattr(torch.stack(values), how)()
            elif isinstance(value, Tensor):  # A torchmetrics Metric has added the pieces up itself.
                value = weighted_mean(values, weights)
            results.log(fx, name, value, **options | {"batch_size": size})
