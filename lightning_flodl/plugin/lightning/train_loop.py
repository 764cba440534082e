"""Reads and sets the state of Lightning's fit loop, such as the counters that each batch's hooks see."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import inf
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...engine.checkpoint.types import Checkpoint, FilePath, StateDict
from . import types as pl
from .callbacks import Callbacks
from .loaders import own_length


class OptimizerCheck(Protocol):
    """Watches an optimizer's steps, to refuse one that would undo the average."""

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]: ...
    def users_code(self) -> AbstractContextManager[None]: ...
    def gradient_is_known(self, optimizer: Optimizer) -> None: ...


class Driver(Protocol):
    """Runs each epoch in place of Lightning, and hears how far the fit loop has come. `Fitting` implements it."""

    def restored(self, checkpoint: Checkpoint) -> None: ...
    def loading_model(self) -> AbstractContextManager[None]: ...
    def run_epoch(self) -> None: ...
    def data_loaded(self) -> None: ...
    def epoch_begins(self) -> None: ...
    def has_hooks_left(self) -> bool: ...
    def train_started(self) -> None: ...
    def epoch_ended(self) -> None: ...
    def agree_on_monitor(self, value: Tensor | None) -> Tensor | float | None: ...
    def resumes_in_epoch(self) -> bool: ...


def fill(tracker: pl.ShortTracker, count: int, lag: int = 0) -> None:
    counts = vars(tracker)
    counts.update(dict.fromkeys(counts, count), completed=max(0, count - lag))


class TrainLoop:
    """Lets the rest of the plugin steer Lightning's fit loop, and read and set its counters.

    The fields steer the next batch. While `stepping`, Lightning's own decisions are switched off.

    A batch was `skipped` if `on_train_batch_start` returned -1 for it. `is_last_batch_read` says whether the script has
    read `trainer.is_last_batch` in a step. `watch_total` is given each value of `total_batch_idx`.
    """

    def __init__(self, callbacks: Callbacks) -> None:
        self.callbacks = callbacks
        self.trainer = callbacks.trainer
        self.flavor = callbacks.flavor
        self.fit = self.trainer.fit_loop
        self.epochs = self.trainer.fit_loop.epoch_loop
        self.results = self.epochs._results
        self.global_step: int | None = None
        self.batch_idx: int | None = None
        self.stepping = False
        self.log_now = False
        self.epoch_complete = False
        self.is_last = False
        self.skipped = False
        self.gradient_is_spent = True
        self.is_last_batch_read = False
        self.watch_total: Callable[[int], int] = int
        self.steps_taken = 0
        self.inspected: tuple[object, int] = (None, 0)
        self.accumulating: Callable[[], bool] = bool
        self.after_step: Callable[[], None] = lambda: None
        self.after_optimizer: Callable[[], None] = lambda: None
        self.before_step: Callable[[Optimizer], None] = lambda _: None
        self.optimizer_check: OptimizerCheck | None = None
        self.outputs: pl.Outputs = None
        self.skips_sanity_check = False
        self.agreed_metrics: dict[str, Tensor] | None = None

    @property
    def fetcher(self) -> pl.Fetcher:
        return cast(pl.Fetcher, self.fit._data_fetcher)

    @property
    def is_limited(self) -> bool:
        """Whether `limit_train_batches` ends the epoch before the data do."""
        limit = self.trainer.limit_train_batches
        length = own_length(self.fetcher.combined_loader)
        return limit < (length or inf) if isinstance(limit, int) else limit < 1

    @property
    def stopping(self) -> bool:
        return self.trainer.should_stop and self.fit._can_stop_early

    @property
    def validates_this_epoch(self) -> bool:
        return self.epochs._should_check_val_epoch()

    @property
    def validation_due_at(self) -> float:
        interval = self.trainer._val_check_time_interval
        return self.trainer._last_val_time + interval if interval is not None and self.validates_this_epoch else inf

    @property
    def validates_by_time(self) -> bool:
        return self.trainer._val_check_time_interval is not None

    @property
    def validates_by_batches(self) -> bool:
        return self.validates_this_epoch and not self.validates_by_time

    @property
    def manual_steps(self) -> int:
        return self.epochs.manual_optimization.optim_step_progress.total.completed

    @property
    def logged(self) -> int:
        return self.epochs._batches_that_stepped

    @logged.setter
    def logged(self, step: int) -> None:
        self.epochs._batches_that_stepped = step

    @property
    def is_step_compiled(self) -> bool:
        return hasattr(self.trainer.lightning_module.training_step, "get_compiler_config")

    def drop_data(self) -> None:
        """Have the next `setup_data` ask for the loaders again."""
        if self.fit._data_fetcher is not None:
            self.fit._data_fetcher.teardown()
        self.fit._combined_loader = None
        self.fit._data_fetcher = None

    def load_with(self, states: list[StateDict]) -> None:
        """What the next `setup_data` gives to the stateful loaders."""
        self.fit._combined_loader_states_to_load = copy.deepcopy(states)

    def set_epoch(self, epoch: int, *, within: bool) -> None:
        for tracker in (self.fit.epoch_progress.total, self.fit.epoch_progress.current):
            vars(tracker).update(ready=epoch + within, started=epoch + within, processed=epoch, completed=epoch)

    def save_alone(self, path: FilePath, weights_only: bool | None, storage_options: object) -> None:
        """The Trainer's own save, less its barrier."""
        checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(weights_only)
        self.trainer.strategy.save_checkpoint(checkpoint, cast(str, path), storage_options=storage_options)

    def counters(self) -> ExitStack:
        """Notes this rank's counts of batches and steps. Closing the result puts them back."""
        overrides = ExitStack()
        progress = self.epochs.batch_progress
        overrides.callback(progress.load_state_dict, progress.state_dict())
        overrides.callback(setattr, self, "logged", self.logged)
        steps = self.epochs.manual_optimization.optim_step_progress
        overrides.callback(steps.load_state_dict, steps.state_dict())
        return overrides

    def set_batches(self, in_epoch: int, total: int, *, last: bool, in_batch_end: bool) -> None:
        fill(self.epochs.batch_progress.current, in_epoch, in_batch_end)
        fill(self.epochs.batch_progress.total, total, in_batch_end)
        self.epochs.batch_progress.is_last_batch = last

    def count_refused_batch(self) -> None:
        self.epochs.batch_progress.increment_ready()
        self.epochs.batch_progress.increment_processed()
        self.epochs.batch_progress.is_last_batch = True

    def set_steps(self, in_epoch: int, global_step: int) -> None:
        steps = self.epochs.manual_optimization.optim_step_progress
        if self.trainer.lightning_module.automatic_optimization:
            steps = self.epochs.automatic_optimization.optim_progress.optimizer.step
        fill(steps.current, in_epoch)
        fill(steps.total, global_step)

    def step_schedulers(self, interval: str, batches: int, *, plateau: bool = False) -> None:
        """Step the learning rate schedulers as DDP does after this many batches of the epoch."""
        before = self.batch_idx
        self.batch_idx = batches - 1
        try:
            self.epochs._update_learning_rates(interval, plateau)
        finally:
            self.batch_idx = before

    @contextmanager
    def as_batch_end(self) -> Iterator[None]:
        """Let a hook log and read step metrics as in `on_train_batch_end`, also on a rank that has run no batch."""
        module = self.trainer.lightning_module
        connector = self.trainer._logger_connector
        name = module._current_fx_name
        module._current_fx_name = "on_train_batch_end"
        if connector._first_loop_iter is None:
            connector._first_loop_iter = False
        try:
            yield
        finally:
            module._current_fx_name = name

    @contextmanager
    def showing_agreed(self, values: Mapping[str, float]) -> Iterator[None]:
        """Show all ranks the same `callback_metrics`, so that a callback that monitors one takes the same branch."""
        device = self.trainer.strategy.root_device
        self.agreed_metrics = {name: torch.tensor(value, device=device) for name, value in values.items()}
        for name, value in self.agreed_metrics.items():
            self.trainer._logger_connector._callback_metrics.setdefault(name, value)
        try:
            yield
        finally:
            self.agreed_metrics = None

    def validate(self) -> None:
        trainer = self.trainer
        connector = self.trainer._logger_connector
        trainer.validating = True
        first_loop_iter = connector._first_loop_iter
        self.flavor.get("trainer.call:_call_lightning_module_hook")(trainer, "on_validation_model_zero_grad")
        self.epochs.val_loop.run()
        trainer.training = True
        trainer._last_val_time = time.monotonic()
        connector._first_loop_iter = first_loop_iter
