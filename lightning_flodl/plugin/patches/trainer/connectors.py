"""Our subclasses of the Trainer's connectors, and of the objects that hold a loop's loaders and its logged values."""

import signal
from collections.abc import Iterable
from contextlib import nullcontext
from types import FrameType
from typing import TYPE_CHECKING, cast

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ....core.training.phase import Caller
from ....engine.checkpoint.types import FilePath
from ....engine.loaders.dataloaders import Loader
from ...lightning import types as pl
from ...lightning.callers import LogSync, calling_as
from .parts import InCall

if TYPE_CHECKING:
    from lightning.pytorch.trainer.states import RunningStage


class DataConnector(InCall, pl.DataConnector):
    """Lets the driver replace each sampler that Lightning injects, and each training loader."""

    def _resolve_sampler(self, dataloader: Loader, shuffle: bool, mode: pl.RunningStage | None = None) -> Iterable[int]:
        sampler = cast(DistributedSampler[int], super()._resolve_sampler(dataloader, shuffle=shuffle, mode=mode))
        if sampler is dataloader.sampler:
            return sampler
        return self.parts.driver.wrap_sampler(sampler, dataloader, mode == "train")

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: "RunningStage") -> object:
        prepared = super()._prepare_dataloader(dataloader, shuffle=shuffle, mode=mode)
        if mode == "train" and isinstance(prepared, DataLoader):
            return self.parts.driver.training_loader_prepared(prepared)
        return prepared

    def prepare_data(self) -> None:
        """Lightning would wait for the hook in a gloo group of its own, with open ports and no bound."""
        trainer = cast(pl.Trainer, self.trainer)
        is_overridden = self.parts.flavor.get("utilities.model_helpers:is_overridden")
        call = self.parts.flavor.get("trainer.call")
        owners = (
            (vars(trainer).get("datamodule"), call._call_lightning_datamodule_hook),
            (trainer.lightning_module, call._call_lightning_module_hook),
        )
        for owner, call_hook in owners:
            if owner is None or not is_overridden("prepare_data", owner):
                continue
            if trainer.local_rank == 0 and (owner.prepare_data_per_node or trainer.node_rank == 0):
                call_hook(trainer, "prepare_data")
            self.parts.driver.data_prepared()


class CheckpointConnector(InCall, pl.CheckpointConnector):
    """Lets the driver choose the checkpoint that a call loads, and tells a fit what has been restored."""

    def resume_start(self, checkpoint_path: FilePath | None = None, weights_only: bool | None = None) -> None:
        path, is_own = self.parts.driver.choose_checkpoint(checkpoint_path)
        # What the run itself has saved may hold the script's own classes.
        super().resume_start(cast(str, path), weights_only=False if is_own else weights_only)

    def restore_model(self) -> None:
        fit = self.parts.fit
        with fit.driver.loading_model() if fit and self._loaded_checkpoint else nullcontext():
            super().restore_model()

    def restore_loops(self) -> None:
        super().restore_loops()
        if self.parts.fit and self._loaded_checkpoint:
            self.parts.fit.driver.restored(self._loaded_checkpoint)


class SignalConnector(InCall, pl.SignalConnector):
    """Silences Lightning's notifier of SIGTERM, and passes SLURM's requeue signal to the driver."""

    def _sigterm_notifier_fn(self, signum: int, frame: FrameType | None) -> None:
        """Does nothing, because Lightning's handler would make a collective call."""

    def _slurm_sigusr_handler_fn(self, signum: int, frame: FrameType | None) -> None:
        self.parts.driver.on_requeue()


def requeue_as_lightning(trainer: pl.Trainer) -> None:
    connector = cast(SignalConnector, trainer._signal_connector)
    super(SignalConnector, connector)._slurm_sigusr_handler_fn(signal.SIGUSR1, None)  # type: ignore[arg-type]


class LoadsAsLightning(pl.FitLoop):
    """Marks the collective calls in any loop's set-up of its loaders as Lightning's, which a lost rank cannot stop."""

    def setup_data(self) -> None:
        with calling_as(Caller.STOCK):
            super().setup_data()


class LoaderSource(InCall, pl.LoaderSource):
    """Marks a hook that makes loaders as the script's code, and notes its name.

    A joining rank runs these hooks in another order than the cohort did, so their broadcasts are told apart by name.
    """

    def dataloader(self) -> object:
        parts = self.parts
        requesting = parts.fit.data.requesting() if parts.fit and self.name == "train_dataloader" else nullcontext()
        parts.loader_hook = self.name
        try:
            with requesting, calling_as(Caller.USER):
                return super().dataloader()
        finally:
            parts.loader_hook = ""


class Results(InCall, pl.Results):
    """Has `self.log` reduce with a `LogSync`, and holds back what the pieces of a batch log."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: object, **options: object) -> None:
        micro = self.parts.micro
        if micro.logs is not None:
            micro.logs.log(fx, name, value, **options)
        else:
            super().log(fx, name, value, **options | {"sync_dist_fn": LogSync(micro.trainer.strategy)})
