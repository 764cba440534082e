"""The Trainer itself, and its data, checkpoint and signal connectors."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, cast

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


class DrivenTrainer(pl.Trainer):
    on_save: Callable[[SaveRequest], None]
    on_log_dir: Callable[[Callable[[], str | None]], str | None]

    def save_checkpoint(
        self, filepath: FilePath, weights_only: bool | None = None, storage_options: object = None
    ) -> None:
        self.on_save(SaveRequest(filepath, weights_only, storage_options))

    @property
    def log_dir(self) -> str | None:
        return self.on_log_dir(lambda: super(DrivenTrainer, self).log_dir)


class WrapsSamplers(pl.DataConnector):
    wrap: Callable[[DistributedSampler[int], bool], Iterable[int]]

    def _resolve_sampler(self, dataloader: Loader, shuffle: bool, mode: Any = None) -> Iterable[int]:
        sampler = super()._resolve_sampler(dataloader, shuffle=shuffle, mode=mode)
        return (
            sampler
            if sampler is dataloader.sampler
            else self.wrap(cast(DistributedSampler[int], sampler), mode == "train")
        )


class Resumes(pl.CheckpointConnector):
    choose: Callable[[FilePath | None], FilePath | None]

    def resume_start(self, checkpoint_path: FilePath | None = None, weights_only: bool | None = None) -> None:
        super().resume_start(self.choose(checkpoint_path), weights_only=weights_only)  # type: ignore[arg-type]


class Restores(pl.CheckpointConnector):
    restored: Callable[[Checkpoint], None]

    def restore_loops(self) -> None:
        super().restore_loops()
        if self._loaded_checkpoint:
            self.restored(self._loaded_checkpoint)


class QuietSignals(pl.SignalConnector):
    """Lightning's handlers would make collective calls."""

    on_requeue: Callable[[], None]

    def _sigterm_notifier_fn(self, signum: int, frame: FrameType) -> None:
        pass

    def _slurm_sigusr_handler_fn(self, signum: int, frame: FrameType) -> None:
        self.on_requeue()


def save(trainer: pl.Trainer, request: SaveRequest) -> None:
    """Save as Lightning does, here and now."""
    super(DrivenTrainer, trainer).save_checkpoint(*request)  # type: ignore[misc]


def on_sampler(
    trainer: pl.Trainer, overrides: Overrides, wrap: Callable[[DistributedSampler[int], bool], Iterable[int]]
) -> None:
    """Pass each sampler that Lightning injects through `wrap`, with whether it is for training."""
    overrides.mix_in(trainer._data_connector, WrapsSamplers, wrap=wrap)


def on_resume(trainer: pl.Trainer, overrides: Overrides, choose: Callable[[FilePath | None], FilePath | None]) -> None:
    """`choose` has the last word on the path."""
    overrides.mix_in(trainer._checkpoint_connector, Resumes, choose=choose)


def on_restore(trainer: pl.Trainer, overrides: Overrides, restored: Callable[[Checkpoint], None]) -> None:
    """`restored` sees the checkpoint once the loops are restored from it."""
    overrides.mix_in(trainer._checkpoint_connector, Restores, restored=restored)


def on_signals(trainer: pl.Trainer, overrides: Overrides, on_requeue: Callable[[], None]) -> Callable[..., None]:
    """Returns Lightning's handler that requeues under SLURM."""
    requeue = trainer._signal_connector._slurm_sigusr_handler_fn
    overrides.mix_in(trainer._signal_connector, QuietSignals, on_requeue=on_requeue)
    return requeue


def prepare_data_with(flavor: Flavor, overrides: Overrides, barrier: Callable[[], object]) -> None:
    """Lightning would wait for `prepare_data` in a gloo group of its own, with open ports and no bound."""

    @contextmanager
    def waiting() -> Iterator[None]:
        yield
        barrier()

    overrides.patch(flavor.get("trainer.connectors.data_connector"), "_InfiniteBarrier", waiting)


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
