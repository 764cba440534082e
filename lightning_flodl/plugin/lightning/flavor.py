"""Lets one code base serve both `lightning.pytorch` and `pytorch_lightning`, which are separate class trees."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any, cast

import torch

from .types import DDPStrategy, WorkerLauncher

IMPORTS = {"lightning.pytorch": "lightning_flodl", "pytorch_lightning": "lightning_flodl.pytorch_lightning"}


@dataclass(frozen=True)
class Flavor:
    """One of Lightning's two class trees. It looks names up in that tree's `package`, and calls its helpers."""

    package: str

    def get(self, path: str) -> Any:
        """A name from this tree, as "module:name"."""
        module, _, name = path.partition(":")
        found = importlib.import_module(f"{self.package}.{module}".rstrip("."))
        return getattr(found, name) if name else found

    @property
    def other_tree(self) -> str:
        """The fix for a Trainer from the other tree, if that one is in use."""
        (other,) = IMPORTS.keys() - {self.package}
        fix = f" for {self.package}; with a Trainer from {other}, use `from {IMPORTS[other]} import ElCheStrategy`"
        return fix if other in sys.modules else ""

    @property
    def tuner_exit(self) -> type[BaseException]:
        return cast(type[BaseException], self.get("utilities.exceptions:_TunerExitException"))

    def rank_command(self, local_rank: int) -> tuple[list[str], str | None]:
        """The command and directory with which Lightning would run this script again for a rank."""
        launchers = self.get("strategies.launchers.subprocess_script")
        hydra = sys.modules.get("hydra.core.hydra_config")
        if hydra is not None and hydra.HydraConfig.initialized():
            return cast(tuple[list[str], str], launchers._hydra_subprocess_cmd(local_rank))
        return launchers._basic_subprocess_cmd(), None

    def limit_threads(self, processes: int) -> None:
        self.get("strategies.launchers.subprocess_script:_set_num_threads_if_needed")(num_processes=processes)

    def worker_launcher(self, strategy: DDPStrategy, start_method: str) -> WorkerLauncher:
        return cast(WorkerLauncher, self.get("strategies.launchers:_MultiProcessingLauncher")(strategy, start_method))

    def count_as_worker_launcher(self, kind: type) -> None:
        """Register `kind` as a subclass of Lightning's multiprocessing launcher.

        By that class Lightning tells that `predict` has nobody to return a rank's predictions to.
        """
        self.get("strategies.launchers:_MultiProcessingLauncher").register(kind)

    def suit_cpu(self, strategy: DDPStrategy) -> None:
        """Give a CPU rank what Lightning would have chosen for it, in place of what it chose for a GPU beside it."""
        strategy.accelerator = self.get("accelerators:CPUAccelerator")()
        if type(strategy.precision_plugin) is self.get("plugins:MixedPrecision"):
            strategy.precision_plugin = self.get("plugins:MixedPrecision")("bf16-mixed", "cpu")

    def move_optimizers(self, strategy: DDPStrategy) -> None:
        self.get("strategies.ddp:_optimizers_to_device")(strategy.optimizers, strategy.root_device)

    def sync_layers(self, strategy: DDPStrategy, *, batch_norm: bool) -> bool:
        """Apply the Trainer's LayerSync: Lightning's own only with `batch_norm`. Returns whether it is left out."""
        asked = strategy._layer_sync
        left_out = isinstance(asked, self.get("plugins:TorchSyncBatchNorm")) and not batch_norm
        if asked is not None and not left_out:
            strategy.model = asked.apply(cast(torch.nn.Module, strategy.model))
        return left_out
