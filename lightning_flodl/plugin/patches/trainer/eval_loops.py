"""Our subclasses of the validation, test and prediction loops. They add the points at which the cohort steps in."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...lightning import types as pl
from ...lightning.eval_loop import Driver, EvalLoop
from .parts import InCall


class Driven(InCall, pl.EvaluationLoop):
    """The base of both subclasses: the driver runs the loop and shares out its batches."""

    driver: Driver
    steering: EvalLoop

    @property
    def inference_mode(self) -> bool:
        """Lightning does not use inference mode under gloo, and a script written for that may rely on it."""
        return bool(vars(self)["inference_mode"]) and self.trainer.strategy.root_device.type != "cpu"

    @inference_mode.setter
    def inference_mode(self, value: bool) -> None:
        vars(self)["inference_mode"] = value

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


class PredictionLoop(Driven, pl.PredictionLoop):  # type: ignore[misc,override]
    """Runs each batch through the driver, and tells it of the loop's end."""

    def _predict_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        first = self.parts.micro.take(batch, dataloader_idx)
        self.driver.batch(partial(super()._predict_step, first, batch_idx, dataloader_idx, dataloader_iter))

    def on_run_end(self) -> Any:
        self.driver.loader_ends(self.steering)
        return super().on_run_end()


class EvaluationLoop(Driven):
    """Runs each batch of a validation or a test through the driver, and tells it how far the loop is."""

    def _evaluation_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        self.steering.loader = dataloader_idx
        first = self.parts.micro.take(batch, dataloader_idx)
        self.driver.batch(partial(super()._evaluation_step, first, batch_idx, dataloader_idx, dataloader_iter))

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
