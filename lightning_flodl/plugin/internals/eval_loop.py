"""Lightning's validation, test and prediction loops, with the points at which the cohort steps in."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any, Protocol

from .patches import Patches


class Driver(Protocol):
    def run(self, loop: EvalLoop) -> Any: ...
    def share_out(self, loop: EvalLoop) -> None: ...
    def batch(self, step: Callable[[], None]) -> None: ...
    def loader_ends(self, loop: EvalLoop) -> None: ...
    def metrics_are_final(self) -> None: ...
    def cohort_key(self) -> object: ...


class EvalLoop:
    """`swapped` is true while WeightAveraging has put its weights into the module."""

    def __init__(self, loop: Any, patches: Patches, driver: Driver, *, predicts: bool = False) -> None:
        self.predicts = predicts
        self.swapped = False
        self.sharded_for: object = None
        self.ddp_batches: list[float] = []
        self._loop = loop

        def setup_data() -> None:
            before = loop._combined_loader
            stock_setup_data()
            if loop._combined_loader is not before:
                self.sharded_for, self.ddp_batches = driver.cohort_key(), list(self._batches)

        def reset() -> None:
            driver.share_out(self)
            stock_reset()

        def around(name: str, before: Callable[[], Any] = bool, after: Callable[[], Any] = bool) -> None:
            def run(*args: Any) -> Any:
                before()
                result = stock(*args)
                after()
                return result

            stock = patches.set(loop, name, run)

        self.stock_run = patches.set(loop, "run", lambda: driver.run(self))
        stock_setup_data = patches.set(loop, "setup_data", setup_data)
        stock_reset = patches.set(loop, "reset", reset)
        name = "_predict_step" if predicts else "_evaluation_step"
        step = patches.set(loop, name, lambda *args: driver.batch(lambda: step(*args)))
        if predicts:
            around("on_run_end", before=lambda: driver.loader_ends(self))
            return
        around("_store_dataloader_outputs", before=lambda: driver.loader_ends(self))
        around("_on_evaluation_epoch_start", after=lambda: setattr(self, "swapped", True))
        around("_on_evaluation_epoch_end", before=lambda: setattr(self, "swapped", False))
        around("_on_evaluation_end", before=driver.metrics_are_final)

    @property
    def _batches(self) -> list[float]:
        return self._loop.max_batches if self.predicts else self._loop._max_batches

    @property
    def loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened

    @property
    def sequential(self) -> bool:
        """Whether the loaders run one after the other, a batch per step."""
        trainer = self._loop.trainer
        stage = "predict" if self.predicts else "test" if trainer.testing else "validation"
        step = getattr(trainer.lightning_module, f"{stage}_step")
        return self._loop._combined_loader._mode == "sequential" and "dataloader_iter" not in signature(step).parameters

    @property
    def results(self) -> Any:
        return self._loop._results

    @property
    def returns_predictions(self) -> bool:
        return self.predicts and self._loop.return_predictions

    def use_no_grad(self, patches: Patches) -> None:
        """Lightning does not use inference mode under gloo, and a script written for that may rely on it."""
        patches.set(self._loop, "inference_mode", False)

    def set_batches(self, counts: list[float], *, running: bool = False) -> None:
        self._batches[:] = counts
        if running:
            self._loop._data_fetcher.length = sum(counts)
            self._loop._data_fetcher.done = False

    def drop_data(self) -> None:
        if self._loop._combined_loader is not None:
            self._loop._combined_loader.reset()
        self._loop._combined_loader = self._loop._data_fetcher = None

    def abandon(self) -> None:
        """Undo what a run that was cut short has left behind."""
        loop = self._loop
        if not self.predicts:
            loop.trainer._logger_connector.reset_results()
            loop._on_evaluation_model_train()
