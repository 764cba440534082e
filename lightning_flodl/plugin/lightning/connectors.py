"""The Trainer itself, and its data, checkpoint and signal connectors."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, Protocol, cast

from torch.utils.data import DistributedSampler

from . import types as pl
from .flavor import Flavor
from .loaders import Loader
from .overrides import Overrides

Checkpoint = dict[str, Any]
FilePath = str | os.PathLike[str]


class SaveRequest(NamedTuple):
    filepath: FilePath
    weights_only: bool | None = None
    storage_options: object = None


class Driver(Protocol):
    def save(self, request: SaveRequest) -> None: ...
    def log_dir(self, ask: Callable[[], str | None]) -> str | None: ...
    def wrap_sampler(self, injected: DistributedSampler[int], training: bool) -> Iterable[int]: ...
    def choose_checkpoint(self, path: FilePath | None) -> FilePath | None: ...
    def data_prepared(self) -> None: ...
    def on_requeue(self) -> None: ...


class Given:
    driver: Driver


class DrivenTrainer(Given, pl.Trainer):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.driver.save(SaveRequest(*args, **kwargs))

    @property
    def log_dir(self) -> str | None:
        return self.driver.log_dir(lambda: super(DrivenTrainer, self).log_dir)


class WrapsSamplers(Given, pl.DataConnector):
    def _resolve_sampler(self, dataloader: Loader, shuffle: bool, mode: Any = None) -> Iterable[int]:
        sampler = cast(DistributedSampler[int], super()._resolve_sampler(dataloader, shuffle=shuffle, mode=mode))
        return sampler if sampler is dataloader.sampler else self.driver.wrap_sampler(sampler, mode == "train")


class Resumes(Given, pl.CheckpointConnector):
    def resume_start(self, checkpoint_path: FilePath | None = None, weights_only: bool | None = None) -> None:
        super().resume_start(cast(str, self.driver.choose_checkpoint(checkpoint_path)), weights_only=weights_only)


class QuietSignals(Given, pl.SignalConnector):
    def _sigterm_notifier_fn(self, signum: int, frame: FrameType | None) -> None:
        """Lightning's would make a collective call."""

    def _slurm_sigusr_handler_fn(self, signum: int, frame: FrameType | None) -> None:
        self.driver.on_requeue()


def hand_to(driver: Driver, trainer: pl.Trainer, flavor: Flavor, overrides: Overrides) -> None:
    @contextmanager
    def preparing_data() -> Iterator[None]:
        yield
        driver.data_prepared()

    overrides.mix_in(trainer, DrivenTrainer, driver=driver)
    overrides.mix_in(trainer._data_connector, WrapsSamplers, driver=driver)
    overrides.mix_in(trainer._checkpoint_connector, Resumes, driver=driver)
    overrides.mix_in(trainer._signal_connector, QuietSignals, driver=driver)
    # Lightning would wait for `prepare_data` in a gloo group of its own, with open ports and no bound.
    overrides.patch(flavor.get("trainer.connectors.data_connector"), "_InfiniteBarrier", preparing_data)


def save(trainer: pl.Trainer, request: SaveRequest) -> None:
    """Save as Lightning does, here and now."""
    super(DrivenTrainer, trainer).save_checkpoint(*request)  # type: ignore[misc]


def requeue(trainer: pl.Trainer) -> None:
    super(QuietSignals, trainer._signal_connector)._slurm_sigusr_handler_fn(signal.SIGUSR1, None)  # type: ignore[misc]


def dump(trainer: pl.Trainer) -> Checkpoint:
    return trainer._checkpoint_connector.dump_checkpoint(False)


def restore(trainer: pl.Trainer, checkpoint: Checkpoint, between: Callable[[], None]) -> None:
    """Restore all but the loops. `between` runs before the optimizers are restored."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    try:
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        between()
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
    finally:
        connector._loaded_checkpoint = {}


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
    """From any Lightning checkpoint: the epoch, whether it is unfinished, its batches, all batches, the log step."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if not loop:
        return checkpoint.get("epoch", 0), False, 0, 0, checkpoint.get("global_step", 0)
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    done = batches["current"]["processed"]
    running = epochs["started"] > epochs["processed"]
    cut_short = epochs["processed"] > epochs["completed"] and done > 0 and not batches["is_last_batch"]
    logged = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0) + (running and done > 0)
    return epochs["processed"] - cut_short, running or cut_short, done, batches["total"]["processed"], logged
