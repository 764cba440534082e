"""Reads and sets the state of Lightning's validation, test and prediction loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from inspect import signature
from itertools import groupby
from operator import itemgetter
from typing import Protocol, TypeVar, cast

from ...engine.loaders.dataloaders import FedLoader, Indices
from . import types as pl

T = TypeVar("T")
Further = list[tuple[int, Indices]]  # Batches, each with the number of its loader.


class Driver(Protocol):
    """The object that an evaluation or prediction loop calls at each point where the cohort steps in."""

    def run(self, loop: EvalLoop, stock: Callable[[], T]) -> T | list[T]: ...
    def data_loaded(self, loop: EvalLoop) -> None: ...
    def share_out(self, loop: EvalLoop) -> None: ...
    def batch(self, step: Callable[[], None]) -> None: ...
    def loader_ends(self, loop: EvalLoop) -> None: ...
    def metrics_are_final(self) -> None: ...


class EvalLoop:
    """Lets the driver steer one of Lightning's evaluation or prediction loops.

    `loader` is the number of the running loader. While `swapped`, WeightAveraging's weights are in the module.
    """

    def __init__(self, loop: pl.EvaluationLoop | pl.PredictionLoop) -> None:
        self.loop = loop
        self.predicts = loop is loop.trainer.predict_loop
        self.swapped = False
        self.loader = 0
        self.results = loop._results
        self.sharded_for: tuple[int, ...] = ()
        self.ddp_batches: list[float] = []

    @property
    def batches(self) -> list[float]:
        return self.loop.max_batches if self.predicts else cast(pl.EvaluationLoop, self.loop)._max_batches

    @property
    def combined(self) -> pl.CombinedLoader:
        return cast(pl.CombinedLoader, self.loop._combined_loader)

    @property
    def sequential(self) -> bool:
        """Whether the loaders run one after the other, a batch per step."""
        trainer = self.loop.trainer
        stage = "predict" if self.predicts else "test" if trainer.testing else "validation"
        step = getattr(trainer.lightning_module, f"{stage}_step")
        return self.combined._mode == "sequential" and "dataloader_iter" not in signature(step).parameters

    def set_batches(self, counts: Sequence[float], *, running: bool = False) -> None:
        self.batches[:] = counts
        if running and (fetcher := self.loop._data_fetcher):
            fetcher.length = int(sum(counts))
            fetcher.done = False

    def drop_data(self) -> None:
        if self.loop._combined_loader is not None:
            self.loop._combined_loader.reset()
        self.loop._combined_loader = None
        self.loop._data_fetcher = None

    def run_further(self, batches: Further, micro_batch: int | None) -> None:
        """Run more batches of loaders that have ended."""
        loop = cast(pl.EvaluationLoop, self.loop)
        ended = self.loader
        for number, group in groupby(sorted(batches, key=itemgetter(0)), itemgetter(0)):
            with closing(FedLoader(self.combined.flattened[number], micro_batch)) as loader:
                loader.want(wanted := list(enumerate(indices for _, indices in group)))
                for _ in wanted:
                    self.batches[number] += 1
                    loop._evaluation_step(loader.take(), int(self.batches[number]) - 1, number, None)
        if self.loader != ended:
            self.loader = loop._results.dataloader_idx = ended
