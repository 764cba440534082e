"""Adds the points at which the cohort steps in to Lightning's validation, test and prediction loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from inspect import signature
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol, TypeVar, cast

from ...engine.loaders.dataloaders import FedLoader, Indices
from ...engine.overrides import Overrides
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
    """Connects one of Lightning's evaluation or prediction loops to a driver, and lets that steer the loop.

    `loader` is the number of the running loader. While `swapped`, WeightAveraging's weights are in the module.
    """

    def __init__(self, loop: pl.EvaluationLoop | pl.PredictionLoop, overrides: Overrides, driver: Driver) -> None:
        self.loop = loop
        self.predicts = loop is loop.trainer.predict_loop
        self.swapped = False
        self.loader = 0
        self.results = loop._results
        self.sharded_for: tuple[int, ...] = ()
        self.ddp_batches: list[float] = []
        overrides.mix_in(loop, Driven, driver=driver, steering=self)
        overrides.mix_in(loop, DrivenPrediction if self.predicts else DrivenEvaluation)
        if loop.trainer.strategy.root_device.type == "cpu":
            # Lightning does not use inference mode under gloo, and a script written for that may rely on it.
            overrides.patch(loop, "inference_mode", False)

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
        self.loop._combined_loader = self.loop._data_fetcher = None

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


def hand_to(driver: Driver, trainer: pl.Trainer, overrides: Overrides) -> None:
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.fit_loop.epoch_loop.val_loop):
        EvalLoop(loop, overrides, driver)
    EvalLoop(trainer.predict_loop, overrides, driver)


class Given:
    """Declares the attributes that `Overrides.mix_in` gives to this module's mixins."""

    driver: Driver
    steering: EvalLoop


class Driven(Given, pl.EvaluationLoop):
    """A mixin for evaluation and prediction loops alike: the driver runs the loop and shares out its batches."""

    def run(self) -> Any:
        return self.driver.run(self.steering, super().run)

    def setup_data(self) -> None:
        before = self._combined_loader
        super().setup_data()
        if self._combined_loader is not before:
            self.driver.data_loaded(self.steering)

    def reset(self) -> None:
        self.steering.loader = 0
        self.steering.swapped = False
        self.driver.share_out(self.steering)
        super().reset()


class DrivenPrediction(Given, pl.PredictionLoop):
    """A mixin for the prediction loop that runs each batch through the driver, and tells it of the loop's end."""

    def _predict_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        self.driver.batch(partial(super()._predict_step, batch, batch_idx, dataloader_idx, dataloader_iter))

    def on_run_end(self) -> Any:
        self.driver.loader_ends(self.steering)
        return super().on_run_end()


class DrivenEvaluation(Given, pl.EvaluationLoop):
    """A mixin for a validation or test loop that runs each batch through the driver, and tells it how far it is."""

    def _evaluation_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        self.steering.loader = dataloader_idx
        self.driver.batch(partial(super()._evaluation_step, batch, batch_idx, dataloader_idx, dataloader_iter))

    def _store_dataloader_outputs(self) -> None:
        self.driver.loader_ends(self.steering)
        super()._store_dataloader_outputs()

    def _on_evaluation_epoch_start(self) -> None:
        super()._on_evaluation_epoch_start()
        self.steering.swapped = True

    def _on_evaluation_epoch_end(self) -> None:
        self.steering.swapped = False
        super()._on_evaluation_epoch_end()

    def _on_evaluation_end(self) -> None:
        self.driver.metrics_are_final()
        super()._on_evaluation_end()
