"""Defines the strategy for Fabric, which passes what Fabric asks of it on to a `Cohort`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import SupportsIndex, TypeVar, cast
from weakref import WeakSet

import torch
import torch.distributed as dist
from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.plugins import CheckpointIO, MixedPrecision, TorchCheckpointIO
from lightning.fabric.strategies import ParallelStrategy
from lightning.fabric.strategies.launchers.launcher import _Launcher
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.distributed import _sync_ddp_if_available
from lightning.fabric.utilities.rank_zero import rank_zero_only
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from ..core.options import Averaging, Pacing, Resilience
from ..core.training.phase import Caller
from ..engine import options
from ..engine.checkpoint.types import Checkpoint
from ..engine.lifecycle import devices, entering, session as sessions
from ..loop import checkpoints
from ..loop.span import Span
from .cohort import FabricCohort

_T = TypeVar("_T")
# For some keys of a state, a function that says which of that object's entries to save.
_Filters = dict[str, Callable[[str, object], bool]]


class _Launch(_Launcher):
    """Runs the function that `fabric.launch` was given, and ends the cohort's job after it."""

    def __init__(self, strategy: "ElCheStrategy") -> None:
        self._strategy = strategy

    @property
    def is_interactive_compatible(self) -> bool:
        return len(self._strategy.parallel_devices or ()) == 1

    def launch(self, function: Callable[..., _T], *args: object, **kwargs: object) -> _T:
        """With no function from the script, the job lasts until the script ends."""
        cohort = self._strategy.cohort
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            cohort.close(error)
            raise
        if self._strategy.has_modules:
            cohort.close(None)
        return result


class _NothingToSkip(_BackwardSyncControl):
    """Serves `fabric.no_backward_sync`. No gradient leaves its rank in any case."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()


class _Given(CheckpointIO):
    """Gives Fabric a checkpoint that has been read already."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def load_checkpoint(self, *_: object, **__: object) -> Checkpoint:
        return self._checkpoint

    def save_checkpoint(self, *_: object, **__: object) -> None:
        raise NotImplementedError

    def remove_checkpoint(self, *_: object) -> None:
        raise NotImplementedError


class ElCheStrategy(ParallelStrategy):
    def __init__(
        self,
        mode: str = "cpu_cadence",
        *,
        pacing: Pacing | Mapping[str, object] | None = None,
        averaging: Averaging | Mapping[str, object] | None = None,
        resilience: Resilience | Mapping[str, object] | None = None,
        micro_batch: int | Sequence[int | None] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        parallel_devices: Sequence[str | torch.device] | None = None,
    ) -> None:
        """The strategy [for Fabric](loops.md#with-fabric). Its `train` gives the spans, and `cohort` is its `Cohort`.

        The arguments are those of the Trainer's `ElCheStrategy`.
        """
        given = options.device_list(parallel_devices, "parallel_devices")
        # Fabric chooses the accelerator and the precision by the first device, so it is shown a GPU first.
        super().__init__(parallel_devices=given and sorted(given, key=lambda device: device.type == "cpu"))
        self.cohort = FabricCohort(
            mode, pacing=pacing, averaging=averaging, resilience=resilience, micro_batch=micro_batch, run_dir=run_dir
        )
        self.has_modules = False
        self._given_devices = given
        self._backward_sync_control = _NothingToSkip()
        self._samplers: WeakSet[DistributedSampler[object]] = WeakSet()

    def train(
        self,
        loader: DataLoader[object] | Sequence[object],
        *,
        epochs: SupportsIndex | None = None,
        max_steps: SupportsIndex | None = None,
        every: SupportsIndex | None = None,
        accumulate: SupportsIndex = 1,
    ) -> Iterator[Span]:
        """As `Cohort.train`. A loader from `fabric.setup_dataloaders` moves its batches to the device, as ever."""
        # A rank's GradScaler is off if it has no use for one, so that all ranks have the same objects.
        self.cohort.setup(self._scaler)
        return self.cohort.train(loader, epochs=epochs, max_steps=max_steps, every=every, accumulate=accumulate)

    @property
    def root_device(self) -> torch.device:
        return (self.parallel_devices or [])[self.local_rank]

    @property
    def global_rank(self) -> int:
        session = sessions.current()
        return entering.Start.of_process().rank if session is None else session.cohort.rank

    @property
    def world_size(self) -> int:
        if (session := sessions.current()) is not None:
            return session.cohort.size
        start = entering.Start.of_process()
        return start.size if start.size > 1 else len(self.parallel_devices or ())

    @property
    def local_rank(self) -> int:
        session = sessions.current()
        return entering.Start.of_process().slot if session is None else session.slot

    @property
    def node_rank(self) -> int:
        session = sessions.current()
        return entering.Start.of_process().node if session is None else session.cohort.view.nodes[self.global_rank]

    def _configure_launcher(self) -> None:
        """Fabric calls this once it has chosen the devices, and before it reads the precision."""
        chosen = self._given_devices or self.parallel_devices or []
        self.cohort.use_devices(chosen)
        if not self.local_rank and entering.Start.of_process().size == 1:
            devices.from_first_usable(chosen)
        self.parallel_devices = entering.host_devices(chosen)
        if self.root_device.type == "cpu" and not isinstance(self.accelerator, CPUAccelerator):
            self.accelerator = CPUAccelerator()
            if type(self.precision) is MixedPrecision:
                self.precision = MixedPrecision("bf16-mixed", "cpu")
        self._scaler = getattr(self.precision, "scaler", None) or torch.amp.GradScaler("cpu", enabled=False)
        self._launcher = _Launch(self)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def setup_environment(self) -> None:
        if not self.cohort.is_open:
            self.has_modules = False
            self.cohort.open().watch_ranks(self._on_new_view)
        super().setup_environment()

    def setup_module(self, module: nn.Module) -> nn.Module:
        self.has_modules = True
        return self.cohort.setup(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return self.cohort.setup(optimizer)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: _T | None = None
    ) -> tuple[nn.Module, list[Optimizer], _T | None]:
        module, optimizers, _ = super().setup_module_and_optimizers(module, optimizers)
        return module, optimizers, None if scheduler is None else self.cohort.setup(scheduler)

    def module_to_device(self, module: nn.Module) -> None:
        module.to(self.root_device)

    def process_dataloader(self, dataloader: DataLoader[_T]) -> DataLoader[_T]:
        if isinstance(sampler := dataloader.sampler, DistributedSampler) and sampler.num_replicas == self.world_size:
            self._samplers.add(sampler)
        return dataloader

    def all_reduce(
        self, tensor: object, group: object = None, reduce_op: dist.ReduceOp | str | None = "mean"
    ) -> object:
        return _sync_ddp_if_available(tensor, group, reduce_op) if isinstance(tensor, Tensor) else tensor

    def barrier(self, name: str | None = None) -> None:
        """It goes on without a rank that is lost."""
        if (session := sessions.current()) is not None:
            session.cohort.collect("barrier", None, Caller.USER, needs=None)

    def broadcast(self, obj: _T, src: int = 0) -> _T:
        objects = [obj]
        if dist.is_initialized():
            dist.broadcast_object_list(objects, src)
        return objects[0]

    def save_checkpoint(
        self, path: str | Path, state: Checkpoint, storage_options: object = None, filter: _Filters | None = None
    ) -> None:
        def write(ours: Checkpoint) -> None:
            checkpoint = self._convert_stateful_objects_in_state(state, filter=filter or {}) | ours
            if type(self.checkpoint_io) is TorchCheckpointIO and storage_options is None:
                checkpoints.write(checkpoint, os.fspath(path))  # Fabric's own write may not be atomic.
            else:
                self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

        if self.cohort.is_open:
            # A filter may leave out what the script does not want in the file.
            optimizers = [] if filter else [each for each in state.values() if isinstance(each, Optimizer)]
            self.cohort.save_with(os.fspath(path), write, optimizers)
        elif self.is_global_zero:
            write({})

    def load_checkpoint(
        self,
        path: str | Path,
        state: nn.Module | Optimizer | Checkpoint | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> Checkpoint:
        own = self.checkpoint_io
        if self.cohort.is_open:
            continues = isinstance(state, dict) and any(isinstance(each, Optimizer) for each in state.values())
            load = cast(Callable[[str | Path], Checkpoint], partial(own.load_checkpoint, weights_only=weights_only))
            self.checkpoint_io = _Given(self.cohort.read_with(os.fspath(path), load, continues=continues))
        try:
            return super().load_checkpoint(path, state, strict, weights_only)
        finally:
            self.checkpoint_io = own

    def _on_new_view(self) -> None:
        """Loaders that Fabric has sharded follow the ranks, so that an evaluation still has every sample."""
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        for sampler in self._samplers:
            whole, rest = divmod(len(sampler.dataset), self.world_size)  # type: ignore[arg-type]
            sampler.rank = self.global_rank
            sampler.num_replicas = self.world_size
            sampler.num_samples = whole + (rest > 0 and not sampler.drop_last)
            sampler.total_size = sampler.num_samples * self.world_size
