"""Adapts the Trainer itself and its data, checkpoint and signal connectors, and reaches into their state."""

import copy
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.data import DataLoader, DistributedSampler

from ...engine.checkpoint.types import Checkpoint, FilePath, StateDict
from ...engine.loaders.dataloaders import Loader
from ...engine.overrides import Overrides
from . import types as pl
from .flavor import Flavor

if TYPE_CHECKING:
    from lightning.pytorch.trainer.states import RunningStage

Loading = Callable[[bool], AbstractContextManager[None]]


class SaveRequest(NamedTuple):
    """The arguments of a call to `Trainer.save_checkpoint`."""

    filepath: FilePath
    weights_only: bool | None = None
    storage_options: object = None


class Driver(Protocol):
    """The object that this module's mixins call, to let the cohort decide in place of Lightning."""

    def save(self, request: SaveRequest) -> None: ...
    def log_dir(self, ask: Callable[[], str | None]) -> str | None: ...
    def wrap_sampler(self, injected: DistributedSampler[int], loader: Loader, training: bool) -> Iterable[int]: ...
    def training_loader_prepared(self, loader: Loader) -> Loader: ...
    def choose_checkpoint(self, path: FilePath | None) -> tuple[FilePath | None, bool]: ...
    def data_prepared(self) -> None: ...
    def on_requeue(self) -> None: ...


class Given:
    """Declares the attribute that `Overrides.mix_in` gives to this module's mixins."""

    driver: Driver


class DrivenTrainer(Given, pl.Trainer):
    """A mixin for the Trainer that sends `save_checkpoint` and `log_dir` through the driver."""

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.driver.save(SaveRequest(*args, **kwargs))

    @property
    def log_dir(self) -> str | None:
        return self.driver.log_dir(lambda: super(DrivenTrainer, self).log_dir)


class WrapsSamplers(Given, pl.DataConnector):
    """A mixin that lets the driver replace each sampler that Lightning injects, and each training loader."""

    def _resolve_sampler(self, dataloader: Loader, shuffle: bool, mode: pl.RunningStage | None = None) -> Iterable[int]:
        sampler = cast(DistributedSampler[int], super()._resolve_sampler(dataloader, shuffle=shuffle, mode=mode))
        if sampler is dataloader.sampler:
            return sampler
        return self.driver.wrap_sampler(sampler, dataloader, mode == "train")

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: "RunningStage") -> object:
        prepared = super()._prepare_dataloader(dataloader, shuffle=shuffle, mode=mode)
        if mode == "train" and isinstance(prepared, DataLoader):
            return self.driver.training_loader_prepared(prepared)
        return prepared


class PreparesData(Given, pl.DataConnector):
    """A mixin that runs the `prepare_data` hooks, and has the ranks wait for them through the driver."""

    flavor: Flavor

    def prepare_data(self) -> None:
        """Lightning would wait for the hook in a gloo group of its own, with open ports and no bound."""
        trainer = cast(pl.Trainer, self.trainer)
        is_overridden = self.flavor.get("utilities.model_helpers:is_overridden")
        call = self.flavor.get("trainer.call")
        owners = (
            (vars(trainer).get("datamodule"), call._call_lightning_datamodule_hook),
            (trainer.lightning_module, call._call_lightning_module_hook),
        )
        for owner, call_hook in owners:
            if owner is None or not is_overridden("prepare_data", owner):
                continue
            if trainer.local_rank == 0 and (owner.prepare_data_per_node or trainer.node_rank == 0):
                call_hook(trainer, "prepare_data")
            self.driver.data_prepared()


class LoadsData(pl.FitLoop):
    """A mixin for the fit loop that sets up the training loaders within the contexts given to `load_within`."""

    loading: Loading
    requesting: Callable[[], AbstractContextManager[None]]

    def setup_data(self) -> None:
        due = bool(self._should_reload_train_dl)
        with self.loading(due) if due or self._combined_loader is None else nullcontext(), Overrides() as overrides:
            request = self.requesting()(self._data_source.dataloader)  # type: ignore[operator]
            overrides.patch(self._data_source, "dataloader", request)
            super().setup_data()


class Resumes(pl.CheckpointConnector):
    """A mixin for the checkpoint connector that lets `choose` decide which checkpoint a call loads.

    `choose` returns the path, and whether the run itself has saved that file.
    """

    choose: Callable[[FilePath | None], tuple[FilePath | None, bool]]

    def resume_start(self, checkpoint_path: FilePath | None = None, weights_only: bool | None = None) -> None:
        path, own = self.choose(checkpoint_path)  # What the run itself has saved may hold the script's own classes.
        super().resume_start(cast(str, path), weights_only=False if own else weights_only)


class KeepsItsTuning:
    """A mixin that keeps a BaseFinetuning callback from tuning, and from changing its stored state."""

    def finetune_function(self, *args: object) -> None: ...
    def _store(self, *args: object) -> None: ...


class QuietSignals(Given, pl.SignalConnector):
    """A mixin that silences Lightning's notifier of SIGTERM, and passes SLURM's requeue signal to the driver."""

    def _sigterm_notifier_fn(self, signum: int, frame: FrameType | None) -> None:
        """Does nothing, because Lightning's handler would make a collective call."""

    def _slurm_sigusr_handler_fn(self, signum: int, frame: FrameType | None) -> None:
        self.driver.on_requeue()


def hand_to(driver: Driver, trainer: pl.Trainer, flavor: Flavor, overrides: Overrides) -> None:
    overrides.mix_in(trainer, DrivenTrainer, driver=driver)
    overrides.mix_in(trainer._data_connector, WrapsSamplers, driver=driver)
    overrides.mix_in(trainer._checkpoint_connector, Resumes, choose=driver.choose_checkpoint)
    overrides.mix_in(trainer._signal_connector, QuietSignals, driver=driver)
    overrides.mix_in(trainer._data_connector, PreparesData, flavor=flavor)


def load_within(
    loading: Loading, requesting: Callable[[], AbstractContextManager[None]], trainer: pl.Trainer, overrides: Overrides
) -> None:
    """`loading` encloses the set-up of the training loaders, and is told whether a reload is due.

    `requesting` encloses the user's part of it, `train_dataloader`.
    """
    overrides.mix_in(trainer.fit_loop, LoadsData, loading=loading, requesting=requesting)


def leave_samplers_alone(trainer: pl.Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def show_outcome(trainer: pl.Trainer, metrics: Mapping[str, Tensor], epoch: int, global_step: int) -> None:
    """Set the metrics, the epoch and the step that a script reads off its Trainer after a call.

    A later `fit` of that Trainer goes on from them.
    """
    fit = trainer.fit_loop
    trainer._logger_connector._callback_metrics.update(metrics)
    for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
        vars(tracker).update(ready=epoch, started=epoch, processed=epoch, completed=epoch)
    automatic = trainer.lightning_module.automatic_optimization
    steps = fit.epoch_loop.automatic_optimization.optim_progress.optimizer.step
    (steps if automatic else fit.epoch_loop.manual_optimization.optim_step_progress).total.completed = global_step


def on_cpu(state: StateDict) -> StateDict:
    return cast(StateDict, tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, state))


def make_numbers_plain(trainer: pl.Trainer) -> None:
    """Turn the Trainer's limits and intervals into Python's numbers, since they end up in messages and checkpoints.

    Lightning also takes numpy's and torch's numbers for them.
    """
    limits = ("max_steps", "min_steps", "min_epochs", "accumulate_grad_batches", "log_every_n_steps")
    names = (*limits, "_every_n_train_steps")
    for owner in (trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop, *trainer.checkpoint_callbacks):
        given = {name: value for name, value in vars(owner).items() if name in names}
        vars(owner).update({name: value.item() for name, value in given.items() if hasattr(value, "item")})


def save(trainer: pl.Trainer, request: SaveRequest) -> None:
    """Save as Lightning does, here and now."""
    super(DrivenTrainer, trainer).save_checkpoint(*request)  # type: ignore[misc]


def finish_writing(plugin: pl.CheckpointIO) -> None:
    """Wait for a plugin that writes in the background, and raise its error, which AsyncCheckpointIO would keep."""
    try:
        plugin.teardown()
    finally:
        if isinstance(vars(plugin).get("_error"), BaseException):
            vars(plugin)["_error"] = None


def requeue(trainer: pl.Trainer) -> None:
    super(QuietSignals, trainer._signal_connector)._slurm_sigusr_handler_fn(signal.SIGUSR1, None)  # type: ignore[misc]


def dump(trainer: pl.Trainer) -> Checkpoint:
    return trainer._checkpoint_connector.dump_checkpoint(False)


@contextmanager
def restoring(trainer: pl.Trainer, flavor: Flavor, checkpoint: Checkpoint) -> Iterator[Callable[[], None]]:
    """Restore all but the loops: the optimizers after the block, and the rest before it.

    The block may run hooks whose effects the checkpoint already has. This yields a function that undoes those.
    """
    connector = trainer._checkpoint_connector
    attributes = vars(trainer.lightning_module)
    large = {name: checkpoint[name] for name in ("state_dict", "optimizer_states")}
    states = {name: checkpoint[name] for name in checkpoint.keys() - large.keys()}
    before = {name: tree_flatten(value)[0] for name, value in attributes.items()}

    def undo() -> None:
        """`on_load_checkpoint` runs only once, so what it has set is put back by hand."""
        connector._loaded_checkpoint = checkpoint
        attributes.update(restored)
        connector.restore_datamodule()
        flavor.get("trainer.call:_call_callbacks_load_state_dict")(trainer, checkpoint)

    connector._loaded_checkpoint = large | copy.deepcopy(states)
    try:
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        restored = {
            name: tree_map(lambda leaf: leaf, value)
            for name, value in attributes.items()
            if list(map(id, tree_flatten(value)[0])) != list(map(id, before.get(name, ())))
        }
        yield undo
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
    finally:
        connector._loaded_checkpoint = {}


def start_epoch(trainer: pl.Trainer, flavor: Flavor) -> None:
    """Run the `on_train_epoch_start` hooks. BaseFinetuning tunes nothing, since its state has all that it has done."""
    callbacks = trainer.callbacks
    kind = flavor.get("callbacks:BaseFinetuning")
    with Overrides() as overrides:
        for each in (each for each in callbacks if isinstance(each, kind)):
            overrides.mix_in(each, KeepsItsTuning)
        flavor.get("trainer.call:_call_callback_hooks")(trainer, "on_train_epoch_start")
    flavor.get("trainer.call:_call_lightning_module_hook")(trainer, "on_train_epoch_start")


def blank_checkpoint(trainer: pl.Trainer, flavor: Flavor) -> Checkpoint:
    """A checkpoint of the module as it is, with no state for optimizers, schedulers or callbacks."""
    return {
        "pytorch-lightning_version": flavor.get(":__version__"),
        "state_dict": trainer.lightning_module.state_dict(),
        "loops": trainer._checkpoint_connector._get_loops_state_dict(),
        "optimizer_states": [],
        "lr_schedulers": [],
    }


def stock_position(checkpoint: Checkpoint) -> tuple[int, bool, int, int, int]:
    """Reads from any Lightning checkpoint where its fit stands.

    Returns the epoch, whether that is unfinished, the batches done in it, those done in all, and the loggers' step.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if not loop:
        return checkpoint.get("epoch", 0), False, 0, 0, checkpoint.get("global_step", 0)
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    done = batches["current"]["processed"]
    running = epochs["started"] > epochs["processed"]
    cut_short = epochs["processed"] > epochs["completed"] and done > 0 and not batches["is_last_batch"]
    logged = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0) + (running and done > 0)
    return epochs["processed"] - cut_short, running or cut_short, done, batches["total"]["processed"], logged
