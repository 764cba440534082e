"""Declares the objects of ours that the subclasses of Lightning's classes call."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.utils.data import DistributedSampler

from ....engine.checkpoint.types import FilePath
from ....engine.loaders.dataloaders import Loader
from ...lightning import train_loop
from ...lightning.connectors import SaveRequest
from ...lightning.flavor import Flavor
from ..script.step_calls import StepCalls
from .micro_batches import MicroBatches


class CallDriver(Protocol):
    """The object that decides, in any Trainer call, what the cohort must decide in place of Lightning."""

    def run_loop(self, stock: Callable[[], object]) -> object: ...
    def save(self, request: SaveRequest) -> None: ...
    def log_dir(self, ask: Callable[[], str | None]) -> str | None: ...
    def wrap_sampler(self, injected: DistributedSampler[int], loader: Loader, training: bool) -> Iterable[int]: ...
    def training_loader_prepared(self, loader: Loader) -> Loader: ...
    def choose_checkpoint(self, path: FilePath | None) -> tuple[FilePath | None, bool]: ...
    def moving_to_device(self, batch: object) -> None: ...
    def scaled_loss(self, loss: Tensor) -> Tensor: ...
    def data_prepared(self) -> None: ...
    def on_requeue(self) -> None: ...


class Loading(Protocol):
    """The object that follows Lightning's set-up of the training loaders."""

    def loading(self, due: bool) -> AbstractContextManager[None]:
        """Encloses the whole set-up, and is told whether a reload is due."""

    def requesting(self) -> AbstractContextManager[None]:
        """Encloses the script's part of it, `train_dataloader`."""


@dataclass(frozen=True)
class FitParts:
    """The objects that exist only in a `fit`: one runs the epochs, one sets the counters, and one deals the data."""

    driver: train_loop.Driver
    steering: train_loop.TrainLoop
    data: Loading


@dataclass
class Parts:
    """The objects of one Trainer call. A `fit` has its `fit` parts once the strategy has set up the model.

    `loader_hook` names the hook, such as `val_dataloader`, that is making loaders right now.
    """

    driver: CallDriver
    flavor: Flavor
    micro: MicroBatches
    step_calls: StepCalls
    fit: FitParts | None = None
    loader_hook: str = ""


class InCall:
    """Declares the attribute that each subclass is given."""

    parts: Parts


class InFit(InCall):
    """Declares the further attributes of a subclass that only a `fit` has."""

    driver: train_loop.Driver
    steering: train_loop.TrainLoop
    data: Loading
