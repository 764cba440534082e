"""Our subclasses of the fit loop and its parts. They switch off Lightning's decisions, and ask the cohort's instead."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from ....engine.overrides import Overrides
from ...lightning import types as pl
from ...lightning.loaders import fetches_itself
from .micro_batches import FirstPieces
from .parts import InFit


def put_off_interval_check(trainer: pl.Trainer, overrides: Overrides) -> None:
    """Lightning would hold `val_check_interval` against this rank's shard, which may be shorter than the epoch."""
    overrides.patch(trainer, "val_check_interval", 1)


class FitLoop(InFit, pl.FitLoop):
    """Tells the driver of new loaders and epochs, and asks it where a resume goes on."""

    @property
    def done(self) -> bool:
        return not self.driver.has_hooks_left() and super().done

    def setup_data(self) -> None:
        before = self._combined_loader
        is_due = bool(self._should_reload_train_dl)
        with self.data.loading(is_due) if is_due or before is None else nullcontext():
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


class EpochLoop(InFit, pl.EpochLoop):
    """Lets the driver run the epoch, and shows the counters that `steering` has."""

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

    def advance(self, data_fetcher: pl.Fetcher) -> None:
        micro = self.parts.micro
        try:
            super().advance(data_fetcher if micro.size is None else cast(pl.Fetcher, FirstPieces(data_fetcher, micro)))
        finally:
            micro.pieces = []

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


class KeepsOutputs(InFit, pl.ManualOptimization):
    """The base of both kinds of optimization. It keeps a batch's outputs, and notes that it was not skipped."""

    def run(self, *args: Any) -> dict[str, Any]:
        self.steering.skipped = False
        self.steering.outputs = outputs = super().run(*args)
        return outputs


class ManualOptimization(KeepsOutputs):
    """Calls `after_optimizer` after each step that the script makes by hand."""

    def _on_after_step(self) -> None:
        super()._on_after_step()
        if self.steering.stepping:
            self.steering.after_optimizer()


class AutomaticOptimization(KeepsOutputs, pl.AutomaticOptimization):  # type: ignore[misc]
    """Zeroes the gradients at the first batch that runs in each step, and runs a batch that has pieces."""

    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Optimizer) -> Callable[[], None] | None:
        """`batch_idx` does not tell when a step begins: steps differ in length, and a None batch runs nothing."""
        spent = self.steering.gradient_is_spent
        self.steering.gradient_is_spent = not self.steering.accumulating()
        return super()._make_zero_grad_fn(int(not spent), optimizer)

    def _make_closure(self, kwargs: OrderedDict[str, object], optimizer: Optimizer, batch_idx: int) -> pl.Closure:
        whole = super()._make_closure(kwargs, optimizer, batch_idx)
        return self.parts.micro.closure(self, whole, kwargs) if self.parts.micro.pieces else whole


class Precision(InFit, pl.Precision):
    """Calls `before_step` between the closure and the optimizer's update, and runs the step under any check."""

    def optimizer_step(  # type: ignore[override]
        self,
        optimizer: Optimizer,  # type: ignore[override]
        model: pl.LightningModule,
        closure: Callable[[], object],
        **kwargs: object,
    ) -> object:
        check = self.steering.optimizer_check
        if check is None:
            return super().optimizer_step(optimizer, model=model, closure=closure, **kwargs)

        def users_closure() -> object:
            with check.users_code():
                return closure()

        with check.stepping(optimizer):
            return super().optimizer_step(optimizer, model=model, closure=users_closure, **kwargs)

    def _after_closure(self, model: pl.LightningModule, optimizer: Optimizer) -> None:  # type: ignore[override]
        check = self.steering.optimizer_check
        with nullcontext() if check is None else check.users_code():
            super()._after_closure(model, optimizer)
            self.steering.before_step(optimizer)
        if check is not None:
            check.gradient_is_known(optimizer)


class LoggerConnector(InFit, pl.LoggerConnector):
    """Lets `steering` decide when to log and which metrics the callbacks see, and updates it as a batch starts."""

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

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        agreed = self.steering.agreed_metrics
        return super().callback_metrics if agreed is None else agreed
