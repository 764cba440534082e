"""The strategy, for either of Lightning's class trees: what the Trainer calls, passed on to the running call."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ..core.options import Averaging, Pacing, Resilience, Settings, suggest
from ..rank.cohort import user_site
from . import devices, resuming, saving
from . import session as sessions
from .collectives import Collectives
from .environment import EnvironmentBase
from .internals.flavor import Flavor, caller, drop_layer_sync
from .launcher import Launcher
from .progress import KEY, Progress
from .run import Run

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_START_METHODS = ("popen", "spawn", "fork", "forkserver")


class StrategyBase(_Base):
    flavor: ClassVar[Flavor]
    environment_class: ClassVar[type[EnvironmentBase]]

    def __init__(
        self,
        mode: str = "cpu_cadence",
        *,
        pacing: Pacing | Mapping[str, Any] | None = None,
        averaging: Averaging | Mapping[str, Any] | None = None,
        resilience: Resilience | Mapping[str, Any] | None = None,
        run_dir: str | os.PathLike | None = None,
        start_method: str = "popen",
        accelerator: Any = None,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
    ) -> None:
        """Trains in windows, in which each rank takes as many steps as it can, and averages at their ends.

        Args:
            mode: One of cpu_sync, cpu_cadence, cpu_async, nccl_sync and nccl_cadence.
            pacing: How long windows are, and how they are shared out.
            averaging: How the ranks' parameters become one model.
            resilience: When a rank counts as lost, and when the run gives up.
            run_dir: Where the run record goes. By default, a new folder under the Trainer's `default_root_dir`.
            start_method: "popen" runs the script again for each rank. Use "fork" in a notebook, or "spawn".
        """
        self.settings = Settings.parse(mode, pacing, averaging, resilience)
        if start_method not in _START_METHODS:
            raise ValueError(f"start_method={start_method!r} does not exist. {suggest(start_method, _START_METHODS)}")
        if run_dir is not None and (not saving.is_local(run_dir) or os.path.isfile(run_dir)):
            raise ValueError(f"run_dir={run_dir!r} is not valid: use the path of a local folder, or None.")
        self.run_dir = None if run_dir is None else os.path.expanduser(run_dir)
        self.run: Run | None = None
        self.progress: Progress | None = None
        self.momentum: Tensor | None = None
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices and [torch.device(device) for device in parallel_devices],
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            start_method=start_method,  # type: ignore[arg-type]
        )

    def __repr__(self) -> str:
        # A Trainer of the other tree refuses the strategy before it calls any of it, and prints it in its error.
        module = caller(1)[0]
        if module.endswith(".accelerator_connector") and not module.startswith(f"{self.flavor.package}."):
            raise TypeError(self.flavor.wrong_tree())
        return f"ElCheStrategy(mode={self.mode!r})"

    @property
    def mode(self) -> str:
        return self.settings.mode

    @property
    def patience(self) -> float:
        return self.settings.stall_timeout

    @property  # type: ignore[override]
    def cluster_environment(self) -> Any:
        return self._environment

    @cluster_environment.setter
    def cluster_environment(self, given: Any) -> None:
        self._environment = (
            given if given is None or isinstance(given, EnvironmentBase) else self.environment_class(given)
        )

    @property
    def root_device(self) -> torch.device:
        known, local_rank = self.parallel_devices or [], self.local_rank
        if local_rank < len(known):
            return known[local_rank]
        if known and known[0].type == "cpu":
            return known[0]  # torchrun started more ranks than the Trainer counted.
        raise ValueError(
            f"This is rank {local_rank} of its host, and the Trainer has {len(known)} device(s). "
            'Use Trainer(devices="auto"), or start fewer ranks.'
        )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _configure_launcher(self) -> None:
        self.parallel_devices = devices.assigned(self.parallel_devices or [])
        self._launcher = Launcher(self, self._start_method)  # type: ignore[assignment]

    def setup_environment(self) -> None:
        on_cpu = self.flavor.get("accelerators:CPUAccelerator")
        devices.check_own(self.root_device, isinstance(self.accelerator, on_cpu))
        if self.root_device.type == "cpu" and not isinstance(self.accelerator, on_cpu):
            self.accelerator = on_cpu()
        super().setup_environment()

    def setup_distributed(self) -> None:
        self.flavor.get("strategies.ddp:reset_seed")()

    def setup(self, trainer: Any) -> None:
        assert self.accelerator is not None and self.model is not None and self.run is not None
        fits = trainer.state.fn == "fit"
        self.accelerator.setup(trainer)
        if fits:
            self._choose_batch_norm()
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self.run.set_up_model()
        if fits:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if fits:
            self.flavor.get("strategies.ddp:_optimizers_to_device")(self.optimizers, self.root_device)

    def _choose_batch_norm(self) -> None:
        assert self.model is not None
        if self.settings.sync and self.root_device.type != "cpu":
            if self._layer_sync:
                self.model = self._layer_sync.apply(self.model)
        elif drop_layer_sync(self, self.flavor) and self.is_global_zero:
            why = "SyncBatchNorm needs a GPU" if self.settings.sync else "ranks take different numbers of steps"
            warnings.warn(
                f"BatchNorm is not synchronized, because {why}. Each rank normalizes its own batches, and the "
                "running statistics are averaged with the parameters.",
                stacklevel=2,
            )

    def process_dataloader(self, dataloader: object) -> object:
        if self.run is not None:
            self.run.data.rng_before_iter = torch.get_rng_state()
        return dataloader

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        run = self.run
        if run is not None and self.settings.sync and len(self.optimizers) > 1 and not run.out_of_step:
            # Under DDP the next optimizer, such as a GAN's generator, sees this one's step from all ranks.
            Collectives(run.cohort, run).average([p for each in optimizer.param_groups for p in each["params"]])
        return result

    def _collectives(self) -> Collectives | None:
        session = sessions.current()
        return Collectives(session.cohort, self.run) if session is not None else None

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if collectives := self._collectives():
            collectives.barrier(caller(1))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        collectives = self._collectives()
        return collectives.broadcast(obj, src, caller(1)) if collectives else obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        collectives = self._collectives()
        if collectives is None or not isinstance(tensor, Tensor):
            return tensor
        if group not in (None, torch.distributed.group.WORLD):
            return super().reduce(tensor, group, reduce_op)
        return collectives.reduce(tensor, reduce_op, caller(1))

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        collectives = self._collectives()
        return collectives.decide(decision, caller(1), unanimous=all) if collectives else decision

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self.progress is not None:
            momentum = self.momentum if self.run is None else self.run.momentum()
            whole = momentum is not None and "optimizer_states" in checkpoint
            checkpoint[KEY] = self.progress.to_dict() | ({resuming.MOMENTUM: momentum} if whole else {})
        session = sessions.current()
        while True:
            if self.is_global_zero:
                saving.write(self, self.flavor, checkpoint, filepath, storage_options)
                if session is not None and not session.local and not session.cohort.isolated:
                    saving.copy_to_coordinator(session.cohort.link, filepath)
            if session is None or session.cohort.isolated:
                return
            writer = session.cohort.view.members[0]
            if writer in session.cohort.exchange("save_checkpoint", None, site=user_site()):
                return
            session.cohort.exchange("a new writer", None, regroup=True)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        session = sessions.current()
        if self.is_global_zero and session is not None and not session.local and not session.cohort.isolated:
            saving.remove_copy(session.cohort.link, filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        run, stock = self.run, super().load_checkpoint
        if run is None:
            return stock(checkpoint_path, weights_only)

        def load(path: Any) -> dict[str, Any]:
            return resuming.load(run.trainer, self.flavor, path, lambda each: stock(each, weights_only))

        checkpoint = resuming.load_everywhere(run.cohort, checkpoint_path, load)
        run.loaded(checkpoint.get(KEY))
        return checkpoint

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """`lightning_flodl` registers its names when it is imported."""
