"""Lightning's fit loop, driven from outside: its own `advance` runs each batch, and we say what the counters show."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from .flavor import Flavor
from .patches import Patches


class Driver(Protocol):
    def run_epoch(self, fetcher: Any) -> None: ...
    def data_loaded(self) -> None: ...
    def epoch_begins(self) -> None: ...
    def agree_on_stopping(self) -> None: ...
    def agree_on_monitor(self, value: Any) -> Any: ...
    def resumes_in_epoch(self) -> bool: ...


@dataclass(frozen=True)
class Counters:
    """Where DDP would stand: `batches` and `steps` count within the epoch."""

    batches: int
    total_batches: int
    steps: int
    global_step: int
    logged: int
    last: bool


def _fill(tracker: Any, count: int, lag: int = 0) -> None:
    for name in vars(tracker):
        setattr(tracker, name, max(0, count - lag) if name == "completed" else count)


class TrainLoop:
    """The public fields steer the next batch. While `stepping`, Lightning's own decisions are switched off."""

    def __init__(self, trainer: Any, flavor: Flavor, patches: Patches, driver: Driver) -> None:
        self.global_step: int | None = None
        self.stepping = self.log_now = self.epoch_complete = False
        self.first_of_step = True
        self.accumulating: Callable[[], bool] = bool
        self.after_step: Callable[[], None] = lambda: None
        self.outputs: Any = None
        self._trainer, self._flavor = trainer, flavor
        self._fit = fit = trainer.fit_loop
        self._loop = loop = fit.epoch_loop
        self._batch_idx: int | None = None
        automatic = loop.automatic_optimization

        def update_schedulers(interval: str, update_plateau_schedulers: bool) -> None:
            if not self.stepping:
                loop._update_learning_rates(interval, update_plateau_schedulers)
            elif not self.accumulating() and not self.skipped:
                self.after_step()

        def setup_data() -> None:
            before = fit._combined_loader
            stock_setup_data()
            if fit._combined_loader is not before:
                driver.data_loaded()

        def reset() -> None:
            self.forget_restart()
            stock_reset()
            if driver.resumes_in_epoch():
                fit._restart_stage = flavor.get("loops.fit_loop:RestartStage").RESTARTED_MID_EPOCH

        def on_advance_start() -> None:
            driver.epoch_begins()
            stock_advance_start()

        def then_agree(stock: Callable[[], None]) -> Callable[[], None]:
            def run() -> None:
                stock()
                driver.agree_on_stopping()

            return run

        def keeping_outputs(stock: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any) -> Any:
                self.outputs = stock(*args)
                return self.outputs

            return run

        patches.set(loop, "run", driver.run_epoch)
        patches.set(loop, "_broadcast_sigterm_tensor", lambda: None)
        patches.set(loop, "_should_accumulate", lambda: self.stepping and self.accumulating())
        patches.set(loop, "_num_ready_batches_reached", lambda: self.epoch_complete and not self.stepping)
        patches.set(loop, "update_lr_schedulers", update_schedulers)
        monitored: Any = patches.set(loop, "_get_monitor_value", lambda key: driver.agree_on_monitor(monitored(key)))
        patches.shadow(loop, "global_step", lambda: self.global_step)
        patches.shadow(loop, "batch_idx", lambda: self._batch_idx)
        patches.shadow(trainer._logger_connector, "should_update_logs", lambda: self.log_now if self.stepping else None)
        # A short last step can come before a whole one, so `batch_idx` does not tell when gradients start anew.
        zero: Any = patches.set(automatic, "_make_zero_grad_fn", lambda _, opt: zero(int(not self.first_of_step), opt))
        for optimization in (automatic, loop.manual_optimization):
            patches.set(optimization, "run", keeping_outputs(optimization.run))
        stock_setup_data: Any = patches.set(fit, "setup_data", setup_data)
        stock_reset: Any = patches.set(fit, "reset", reset)
        stock_advance_start: Any = patches.set(fit, "on_advance_start", on_advance_start)
        for name in ("on_run_start", "on_advance_end"):
            patches.set(fit, name, then_agree(getattr(fit, name)))

    @property
    def combined_loader(self) -> Any:
        return self._fit._combined_loader

    @property
    def fetcher(self) -> Any:
        return self._fit._data_fetcher

    @property
    def results(self) -> Any:
        return self._loop._results

    @property
    def can_stop_early(self) -> bool:
        return self._fit._can_stop_early

    @property
    def validates_this_epoch(self) -> bool:
        return self._loop._should_check_val_epoch()

    @property
    def validation_due_at(self) -> float | None:
        interval = self._trainer._val_check_time_interval
        return None if interval is None or not self.validates_this_epoch else self._trainer._last_val_time + interval

    @property
    def validates_by_time(self) -> bool:
        return self._trainer._val_check_time_interval is not None

    @property
    def manual_steps(self) -> int:
        return self._loop.manual_optimization.optim_step_progress.total.completed

    @property
    def logged(self) -> int:
        return self._loop._batches_that_stepped

    @logged.setter
    def logged(self, step: int) -> None:
        self._loop._batches_that_stepped = step

    @property
    def reloaded_epoch(self) -> float:
        return self._fit._last_train_dl_reload_epoch

    @reloaded_epoch.setter
    def reloaded_epoch(self, epoch: float) -> None:
        self._fit._last_train_dl_reload_epoch = epoch

    @property
    def total_batches(self) -> int:
        return self._loop.batch_progress.total.processed

    def forget_restart(self) -> None:
        self._flavor.get("loops.loop:_Loop").restarting.fset(self._fit, False)
        for loop in (self._fit, self._loop, self._loop.val_loop):
            loop.on_iteration_done()

    def drop_data(self) -> None:
        """Have the next `setup_data` ask for the loaders again."""
        if self._fit._data_fetcher is not None:
            self._fit._data_fetcher.teardown()
        self._fit._combined_loader = self._fit._data_fetcher = None

    def set_epoch(self, epoch: int, *, within: bool) -> None:
        progress = self._fit.epoch_progress
        for tracker in (progress.total, progress.current):
            tracker.ready = tracker.started = epoch + within
            tracker.processed = tracker.completed = epoch

    def begin_epoch(self) -> None:
        self.epoch_complete = False
        self._loop.batch_progress.reset_on_run()
        self._loop.scheduler_progress.reset_on_run()
        self._loop.automatic_optimization.optim_progress.reset_on_run()
        self._loop.val_loop.batch_progress.total.reset()

    def count_locally(self, batches: int) -> None:
        _fill(self._loop.batch_progress.current, batches)

    def present(self, counters: Counters, *, in_batch_end: bool = False) -> None:
        """Write the cohort's clock into Lightning's own counters, which is what checkpoints store."""
        loop = self._loop
        _fill(loop.batch_progress.current, counters.batches, in_batch_end)
        _fill(loop.batch_progress.total, counters.total_batches, in_batch_end)
        loop.batch_progress.is_last_batch = counters.last
        _fill(self._steps.current, counters.steps)
        self.set_global_step(counters.global_step)
        self.logged = counters.logged

    def set_global_step(self, step: int) -> None:
        _fill(self._steps.total, step)

    @property
    def _steps(self) -> Any:
        if self._trainer.lightning_module.automatic_optimization:
            return self._loop.automatic_optimization.optim_progress.optimizer.step
        return self._loop.manual_optimization.optim_step_progress

    def advance(self, fetcher: Any) -> None:
        """Run one batch. StopIteration means that the stream has ended, or that a hook skips the rest of the epoch."""
        self._loop.advance(fetcher)

    @property
    def skipped(self) -> bool:
        """Whether `on_train_batch_start` returned -1 for the last batch."""
        current = self._loop.batch_progress.current
        return current.processed > current.started

    def step_schedulers(self, interval: str, batches: int, *, plateau: bool = False) -> None:
        """Step them as DDP does after this many batches of the epoch."""
        self._batch_idx = batches - 1
        try:
            self._loop._update_learning_rates(interval, plateau)
        finally:
            self._batch_idx = None

    @contextmanager
    def as_batch_end(self) -> Iterator[None]:
        """Let a hook log and read step metrics as in `on_train_batch_end`, also on a rank that has run no batch."""
        module, connector = self._trainer.lightning_module, self._trainer._logger_connector
        name, module._current_fx_name = module._current_fx_name, "on_train_batch_end"
        if connector._first_loop_iter is None:
            connector._first_loop_iter = False
        try:
            yield
        finally:
            module._current_fx_name = name

    def validate(self) -> None:
        trainer, connector = self._trainer, self._trainer._logger_connector
        trainer.validating = True
        first_loop_iter = connector._first_loop_iter
        call = self._flavor.get("trainer.call")
        call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
        self._loop.val_loop.run()
        trainer.training, trainer._last_val_time = True, time.monotonic()
        connector._first_loop_iter = first_loop_iter
