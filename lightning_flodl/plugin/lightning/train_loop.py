"""Drives Lightning's fit loop from outside: its own `advance` runs each batch, and we say what the counters show."""

import copy
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import inf
from typing import Any, Protocol, cast

from torch import Tensor
from torch.optim import Optimizer

from ...engine.checkpoint.types import Checkpoint, FilePath, StateDict
from ...engine.overrides import Overrides
from . import types as pl
from .callbacks import Callbacks
from .loaders import fetches_itself, own_length


class OptimizerCheck(Protocol):
    """Watches an optimizer's steps, to refuse one that would undo the average."""

    def stepping(self, optimizer: Optimizer) -> AbstractContextManager[None]: ...
    def users_code(self) -> AbstractContextManager[None]: ...
    def gradient_is_known(self, optimizer: Optimizer) -> None: ...


class Driver(Protocol):
    """The object that runs each epoch in place of Lightning, and that the fit loop tells how far it has come."""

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
    for name in vars(tracker):
        setattr(tracker, name, max(0, count - lag) if name == "completed" else count)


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
        self.stepping = self.log_now = self.epoch_complete = self.is_last = self.skipped = False
        self.gradient_is_spent = True
        self.is_last_batch_read = False
        self.watch_total: Callable[[int], int] = int
        self.steps_taken = 0
        self.inspected: tuple[object, int] = (None, 0)
        self.accumulating: Callable[[], bool] = bool
        self.after_step: Callable[[], None] = lambda: None
        self.after_optimizer: Callable[[], None] = lambda: None
        self.outputs: pl.Outputs = None

    def hand_to(self, driver: Driver, overrides: Overrides) -> None:
        overrides.mix_in(self.trainer, NotesLastBatch, steering=self)
        overrides.mix_in(self.fit, DrivenFit, driver=driver, steering=self)
        overrides.mix_in(self.epochs, DrivenEpochs, driver=driver, steering=self)
        overrides.mix_in(self.epochs.automatic_optimization, DrivenAutomatic, steering=self)
        overrides.mix_in(self.epochs.manual_optimization, DrivenManual, steering=self)
        for optimization in (self.epochs.automatic_optimization, self.epochs.manual_optimization):
            overrides.mix_in(optimization, KeepsOutputs, steering=self)
        connector = self.trainer._checkpoint_connector
        overrides.mix_in(connector, Restores, restored=driver.restored, loading_model=driver.loading_model)
        overrides.mix_in(self.trainer._logger_connector, DrivenLogging, steering=self)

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
    def validates_by_batches(self) -> bool:
        return self.validates_this_epoch and self.trainer._val_check_time_interval is None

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

    def check_optimizers(self, check: OptimizerCheck, overrides: Overrides) -> None:
        overrides.mix_in(self.trainer.precision_plugin, CheckedSteps, check=check)

    def call_before_steps(self, before_step: Callable[[Optimizer], None], overrides: Overrides) -> None:
        overrides.mix_in(self.trainer.precision_plugin, AnnouncedSteps, before_step=before_step)

    def drop_data(self) -> None:
        """Have the next `setup_data` ask for the loaders again."""
        if self.fit._data_fetcher is not None:
            self.fit._data_fetcher.teardown()
        self.fit._combined_loader = self.fit._data_fetcher = None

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

    def counters(self) -> Overrides:
        """Notes this rank's counts of batches and steps. Closing the result puts them back."""
        overrides = Overrides()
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


class Given:
    """Declares the attributes that `Overrides.mix_in` gives to this module's mixins."""

    driver: Driver
    steering: TrainLoop


class NotesLastBatch(Given, pl.StockTrainer):
    """A mixin for the Trainer that notes when the script reads `is_last_batch` in a step."""

    @property
    def is_last_batch(self) -> bool:
        self.steering.is_last_batch_read |= self.steering.stepping
        return super().is_last_batch


class DrivenFit(Given, pl.FitLoop):
    """A mixin for the fit loop that tells the driver of new loaders and epochs, and asks it where a resume goes on."""

    @property
    def done(self) -> bool:
        return not self.driver.has_hooks_left() and super().done

    def setup_data(self) -> None:
        before = self._combined_loader
        super().setup_data()
        if self._combined_loader is not before:
            self.driver.data_loaded()

    def reset(self) -> None:
        """The cohort's progress says where to go on, so Lightning forgets its own idea of the restart."""
        self.steering.flavor.get("loops.loop:_Loop").restarting.fset(self, False)
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()
        super().reset()
        if self.driver.resumes_in_epoch():
            self._restart_stage = self.steering.flavor.get("loops.fit_loop:RestartStage").RESTARTED_MID_EPOCH

    def on_run_start(self) -> None:
        super().on_run_start()
        self.driver.train_started()

    def on_advance_start(self) -> None:
        self.driver.epoch_begins()
        super().on_advance_start()

    def on_advance_end(self) -> None:
        super().on_advance_end()
        self.driver.epoch_ended()


class DrivenEpochs(Given, pl.EpochLoop):
    """A mixin for the training epoch loop: the driver runs the epoch, and `TrainLoop` says what the counters show."""

    @property
    def global_step(self) -> int:
        return super().global_step if self.steering.global_step is None else self.steering.global_step

    @property
    def batch_idx(self) -> int:
        return super().batch_idx if self.steering.batch_idx is None else self.steering.batch_idx

    @property
    def total_batch_idx(self) -> int:
        return self.steering.watch_total(super().total_batch_idx)

    def run(self, data_fetcher: pl.Fetcher) -> None:
        self.steering.epoch_complete = False
        for progress in (self.batch_progress, self.scheduler_progress, self.automatic_optimization.optim_progress):
            progress.reset_on_run()
        self.val_loop.batch_progress.total.reset()
        self.driver.run_epoch()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """In a batch, Lightning calls this between the optimizer's step and `on_train_batch_end`."""
        if not self.steering.stepping:
            self._update_learning_rates(interval, update_plateau_schedulers)
        elif not self.steering.accumulating() and not self.steering.skipped:
            self.steering.steps_taken += 1
            self.steering.after_step()

    def _build_kwargs(
        self, kwargs: OrderedDict[str, object], batch: object, batch_idx: int
    ) -> OrderedDict[str, object]:
        """Lightning would inspect the signature of `training_step` at every step."""
        loop = self.steering
        step = self.trainer.lightning_module.training_step
        if step != loop.inspected[0]:
            loop.inspected = (step, len(super()._build_kwargs(OrderedDict(), batch, batch_idx)))
        kwargs.update((("batch", batch), ("batch_idx", batch_idx))[: loop.inspected[1]])
        return kwargs

    def _broadcast_sigterm_tensor(self) -> None:
        """A signal travels through the coordinator, at no cost per batch."""

    def _should_accumulate(self) -> bool:
        return self.steering.stepping and self.steering.accumulating()

    def _num_ready_batches_reached(self) -> bool:
        return self.steering.epoch_complete and not self.steering.stepping

    def _get_monitor_value(self, key: str) -> Tensor | float | None:
        return self.driver.agree_on_monitor(super()._get_monitor_value(key))


class KeepsOutputs(Given, pl.ManualOptimization):
    """A mixin for both kinds of optimization that keeps a batch's outputs, and notes that it was not skipped."""

    def run(self, *args: Any) -> dict[str, Any]:
        self.steering.skipped = False
        self.steering.outputs = outputs = super().run(*args)
        return outputs


class DrivenManual(Given, pl.ManualOptimization):
    """A mixin for manual optimization that calls `TrainLoop.after_optimizer` after each optimizer's step."""

    def _on_after_step(self) -> None:
        super()._on_after_step()
        if self.steering.stepping:
            self.steering.after_optimizer()


class DrivenAutomatic(Given, pl.AutomaticOptimization):
    """A mixin for automatic optimization that zeroes the gradients at the first batch that runs in each step."""

    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Optimizer) -> Callable[[], None] | None:
        """`batch_idx` does not tell when a step begins: steps differ in length, and a None batch runs nothing."""
        spent = self.steering.gradient_is_spent
        self.steering.gradient_is_spent = not self.steering.accumulating()
        return super()._make_zero_grad_fn(int(not spent), optimizer)


class AnnouncedSteps(pl.Precision):
    """A mixin for the precision plugin that calls `before_step` between the closure and the optimizer's update."""

    before_step: Callable[[Optimizer], None]

    def _after_closure(self, model: pl.LightningModule, optimizer: Optimizer) -> None:  # type: ignore[override]
        super()._after_closure(model, optimizer)
        self.before_step(optimizer)


class CheckedSteps(pl.Precision):
    """A mixin for the precision plugin that runs each optimizer step under an `OptimizerCheck`."""

    check: OptimizerCheck

    def optimizer_step(  # type: ignore[override]
        self,
        optimizer: Optimizer,  # type: ignore[override]
        model: pl.LightningModule,
        closure: Callable[[], object],
        **kwargs: object,
    ) -> object:
        def users_closure() -> object:
            with self.check.users_code():
                return closure()

        with self.check.stepping(optimizer):
            return super().optimizer_step(optimizer, model, users_closure, **kwargs)

    def _after_closure(self, model: pl.LightningModule, optimizer: Optimizer) -> None:  # type: ignore[override]
        with self.check.users_code():
            super()._after_closure(model, optimizer)
        self.check.gradient_is_known(optimizer)


class Restores(pl.CheckpointConnector):
    """A mixin that loads a checkpoint's model within `loading_model`, and calls `restored` after its loops."""

    restored: Callable[[Checkpoint], None]
    loading_model: Callable[[], AbstractContextManager[None]]

    def restore_model(self) -> None:
        if self._loaded_checkpoint:
            with self.loading_model():
                super().restore_model()

    def restore_loops(self) -> None:
        super().restore_loops()
        if self._loaded_checkpoint:
            self.restored(self._loaded_checkpoint)


class DrivenLogging(Given, pl.LoggerConnector):
    """A mixin for the logger connector that lets `TrainLoop` decide when to log, and updates it as a batch starts."""

    def on_batch_start(self, batch: object, dataloader_idx: int | None = None) -> None:
        """This is Lightning's last call before a batch's hooks, so the counters that those read are set here."""
        super().on_batch_start(batch, dataloader_idx)
        if (loop := self.steering).stepping and loop.batch_idx is not None:
            loop.batch_idx += 1
            loop.epochs.batch_progress.is_last_batch |= loop.is_last
            loop.skipped = batch is not None or fetches_itself(loop.fetcher)
            loop.callbacks.keep(batch)

    @property
    def should_update_logs(self) -> bool:
        return self.steering.log_now if self.steering.stepping else super().should_update_logs
