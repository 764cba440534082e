"""The strategy, for either of Lightning's class trees: what the Trainer calls, passed on to the running call."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core import overrides
from ..core.errors import quoted
from ..core.options import Averaging, Pacing, Resilience, micro_batches, plain_groups, suggest
from ..engine import options
from ..engine.checkpoint import copies, loading, reading, writing
from ..engine.checkpoint.types import FIT, RUN, Checkpoint, FilePath
from ..engine.lifecycle import devices
from ..engine.model.kernel_flags import KernelFlags
from ..engine.progress import KEY, Basis
from ..rank import visibility
from ..rank.group import Op
from ..sidecar import config
from ..wire import stamps
from .call import Call, Setup
from .checkpoint import continuing, restart, resuming, saving
from .environment import EnvironmentBase
from .launcher import Launcher
from .lifecycle import lone_trainers, trainer_session
from .lifecycle.trainer_session import TrainerSession
from .lightning import types as pl
from .lightning.connectors import finish_writing
from .lightning.flavor import Flavor
from .lightning.reuse import Place, Reusable
from .sync.batch_norm import Unsynchronized
from .sync.collectives import Collectives

_T = TypeVar("_T")
_START_METHODS = ("popen", "spawn", "fork", "forkserver")


class StrategyBase(Reusable):
    flavor: ClassVar[Flavor]
    environment_class: ClassVar[type[EnvironmentBase]]
    _environment: pl.ClusterEnvironment | None

    def __init__(
        self,
        mode: str = "cpu_cadence",
        *,
        pacing: Pacing | Mapping[str, Any] | None = None,
        averaging: Averaging | Mapping[str, Any] | None = None,
        resilience: Resilience | Mapping[str, Any] | None = None,
        micro_batch: int | Sequence[int | None] | None = None,
        run_dir: FilePath | None = None,
        start_method: str = "popen",
        accelerator: pl.Accelerator | None = None,
        parallel_devices: Sequence[str | torch.device] | None = None,
        cluster_environment: pl.ClusterEnvironment | None = None,
        checkpoint_io: pl.CheckpointIO | None = None,
        precision_plugin: pl.Precision | None = None,
    ) -> None:
        """Trains in windows, in which each rank takes as many steps as it can, and averages at their ends.

        One object can serve several Trainers: the first gets the object itself, and each later one a copy. A copy or a
        pickle of it has these arguments and no model.

        Args:
            mode: One of `cpu_cadence`, `cpu_async`, `nccl_cadence`, `cpu_sync` and `nccl_sync`. See
                [which to pick](guide.md#which-mode).
            pacing: How long windows are, and how they are shared out: a `Pacing`, or a mapping of its arguments.
            averaging: How the ranks' parameters become one model: an `Averaging`, or a mapping.
            resilience: When a rank counts as lost, and when the run gives up: a `Resilience`, or a mapping.
            micro_batch: The most samples that a rank [steps at once](guide.md#a-small-card).
            run_dir: The local folder for the run's record. By default, a new one under `<default_root_dir>/elche`.
            start_method: `"popen"` runs the script again for each rank. Use `"fork"` in a notebook. `"spawn"` and
                `"forkserver"` work too.
            accelerator: As for Lightning's `DDPStrategy`.
            parallel_devices: A device for each of this host's ranks, up to 256. They may repeat, and differ in kind:
                `["cuda:0", "cuda:0", "cpu"]`.
            cluster_environment: As for `DDPStrategy`. It is wrapped in an `ElCheEnvironment`.
            checkpoint_io: As for `DDPStrategy`.
            precision_plugin: As for `DDPStrategy`.
        """
        earlier = set(vars(self))
        words = config.overrides()
        sizes = micro_batches(micro_batch)
        groups = plain_groups(pacing, averaging, resilience)
        self.settings, outer = overrides.settings(words, mode, **groups).split_outer()
        self.mode = self.settings.mode
        if start_method not in _START_METHODS:
            fix = suggest(start_method, _START_METHODS)
            raise ValueError(f"start_method={quoted(start_method)} does not exist. {fix}")
        named = options.run_folder(run_dir)
        self._setup = Setup(self.flavor, self.settings, named, overrides.micro_batch(words, sizes), outer)
        self._unsynchronized: Unsynchronized | None = None
        self._kernel_flags = KernelFlags()
        self.asks_for_one_device = False
        self.expects_all_predictions = False
        self.runs_alone = False
        self._chosen_devices: list[torch.device] = []
        super().__init__(
            accelerator=accelerator,
            parallel_devices=options.device_list(parallel_devices, "parallel_devices"),
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            start_method=start_method,  # type: ignore[arg-type]
        )
        arguments = {"mode": mode, **groups, "micro_batch": sizes, "run_dir": named, "start_method": start_method}
        self.keep_origin(arguments, earlier)

    def rebuild(self, **arguments: Any) -> None:
        StrategyBase.__init__(self, **arguments)

    def __repr__(self) -> str:
        # A Trainer of the other tree refuses the strategy before it calls any of it, and prints this in its error.
        return f"ElCheStrategy(mode={self.mode!r}){'' if self.launcher else self.flavor.other_tree}"

    @contextmanager
    def being_connected(self, asked: object, *, is_imposed: bool) -> Iterator[None]:
        """Lightning chooses the accelerator and the precision by the first device, so it is shown a GPU first."""
        given = self.parallel_devices
        self.asks_for_one_device = lone_trainers.is_one(given or asked)
        self.expects_all_predictions = is_imposed and (self.asks_for_one_device or asked == "auto")
        self._chosen_devices = given or []
        if given:
            self.parallel_devices = sorted(given, key=lambda device: device.type == "cpu")
        yield

    def decide_on_running_alone(self) -> None:
        """A later Trainer for one device, as libraries build to predict, is no part of the cohort.

        If the first Trainer asked for one device too, that holds only for one that a hook calls.
        """
        session = trainer_session.current()
        if session is None or self.runs_alone or self.call is not None:
            return
        wants_one = self.asks_for_one_device and self.num_nodes == 1
        if wants_one and (session.is_in_job or not session.began_with_one_device):
            self._leave_cohort(lone_trainers.for_lone_trainer(self._chosen_devices[0], session))

    @contextmanager
    def alone_in_a_call(self) -> Iterator[None]:
        before = (self.runs_alone, self.parallel_devices, self._environment, self.num_nodes)
        self._leave_cohort(self.root_device)
        try:
            with visibility.seeing(visibility.Sight.NOTHING):
                yield
        finally:
            self.runs_alone, self.parallel_devices, self._environment, self.num_nodes = before

    def _leave_cohort(self, device: torch.device) -> None:
        self.runs_alone = True
        self.parallel_devices = [device]
        self._environment = cast(pl.ClusterEnvironment, Place((0, 0, 0, 1)))
        self.num_nodes = 1

    @property
    def _session(self) -> TrainerSession | None:
        return None if self.runs_alone else trainer_session.current()

    @property
    def call(self) -> Call | None:
        return self.launcher.call if isinstance(self.launcher, Launcher) else None

    @property
    def cluster_environment(self) -> pl.ClusterEnvironment | None:
        return self._environment

    @cluster_environment.setter
    def cluster_environment(self, given: pl.ClusterEnvironment | None) -> None:
        ours = given is None or isinstance(given, EnvironmentBase)
        self._environment = given if ours else self.environment_class(given)

    @property
    def root_device(self) -> torch.device:
        known = self.parallel_devices or []
        local_rank = self.local_rank
        if local_rank < len(known):
            return known[local_rank]
        if known and known[0].type == "cpu":
            return known[0]  # torchrun started more ranks than the Trainer counted.
        raise ValueError(
            f"This is rank {local_rank} of its host, and the Trainer has {len(known)} device(s). "
            'Use Trainer(devices="auto"), or start fewer ranks. Under SLURM, let every task see all of its node\'s '
            "GPUs: use --gpus-per-node, not --gpus-per-task."
        )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _configure_launcher(self) -> None:
        self._chosen_devices = self._chosen_devices or self.parallel_devices or []
        self.parallel_devices = devices.assigned(self._chosen_devices)
        self._launcher = Launcher(self, self._setup, self._start_method)
        self.decide_on_running_alone()

    def setup_environment(self) -> None:
        on_cpu = self.flavor.get("accelerators:CPUAccelerator")
        devices.check_own(self.root_device, isinstance(self.accelerator, on_cpu))
        if self.root_device.type == "cpu" and not isinstance(self.accelerator, on_cpu):
            self.flavor.suit_cpu(self)
        super().setup_environment()
        if self.call is not None:
            self.call.set_up_callbacks()

    def setup_distributed(self) -> None:
        if not self.runs_alone:
            self.flavor.get("strategies.ddp:reset_seed")()

    def setup(self, trainer: pl.StockTrainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        if fits := trainer.state.fn == "fit":
            self._choose_batch_norm()
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if self.call is not None:
            self.call.set_up_model()
        if fits:
            self.setup_optimizers(trainer)
            self._kernel_flags = KernelFlags(self.optimizers)
        self.setup_precision_plugin()
        self.flavor.move_optimizers(self)

    def _choose_batch_norm(self) -> None:
        possible = self.settings.sync and self.root_device.type != "cpu"
        asked = self.flavor.sync_layers(self, batch_norm=possible)
        if not possible and self.model is not None:
            self._unsynchronized = Unsynchronized(self.model, asked=asked, windowed=not self.settings.sync)

    def training_step(self, *args: object, **kwargs: object) -> pl.Outputs:
        if self._unsynchronized is not None:
            self._unsynchronized.check(lambda: self.world_size)
        return super().training_step(*args, **kwargs)

    def process_dataloader(self, dataloader: object) -> object:
        if self.call is not None and self.call.data is not None:
            self.call.data.rng_before_iter = torch.get_rng_state()
        return dataloader

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], object], model: nn.Module | None = None, **kwargs: object
    ) -> object:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self.settings.sync and len(self.optimizers) > 1 and self.call and self.call.model:
            # Under DDP the next optimizer, such as a GAN's generator, sees this one's step from all ranks.
            self.call.model.average_step_of(optimizer, self.call.collectives.mass())
        return result

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, object]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._kernel_flags.restore()

    def _collectives(self) -> Collectives | None:
        if self.call is not None:
            return self.call.collectives
        return Collectives(session.cohort) if (session := self._session) else None

    def barrier(self, *args: object, **kwargs: object) -> None:
        if collectives := self._collectives():
            collectives.barrier()

    def broadcast(self, obj: _T, src: int = 0) -> _T:
        return collectives.broadcast(obj, int(src)) if (collectives := self._collectives()) else obj

    def reduce(self, tensor: Tensor, group: object = None, reduce_op: Op = "mean") -> Tensor:
        collectives = self._collectives()
        if collectives is None or not isinstance(tensor, Tensor):
            return tensor
        if group not in (None, torch.distributed.group.WORLD):
            return collectives.reduce_in(cast(torch.distributed.ProcessGroup, group), tensor, reduce_op)
        return collectives.reduce(tensor, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return collectives.decide(decision, unanimous=all) if (collectives := self._collectives()) else decision

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: FilePath, storage_options: object = None) -> None:
        if self.runs_alone:
            super().save_checkpoint(checkpoint, cast(str, filepath), storage_options)
            return
        state = self._setup.state
        session = self._session
        if state.progress is not None:
            checkpoint[KEY] = state.progress.to_dict()
            if "optimizer_states" in checkpoint:
                checkpoint[KEY] |= self.call.model.outer_state() if self.call and self.call.model else state.outer_state
            checkpoint[KEY] |= {RUN: state.run, FIT: state.fit}
            if state.restart is not None and "optimizer_states" in checkpoint:
                checkpoint[KEY][restart.KEY] = state.restart
            stamp = stamps.Stamp(state.fit)
            if self.call is not None and self.call.callbacks.saving:
                stamp = stamps.Stamp(state.fit, checkpoint["global_step"])
                checkpoint[KEY][continuing.AT_BOUNDARY] = state.at_boundary
            checkpoint[KEY][stamps.KEY] = stamp.text(state.run)

        def write() -> None:
            if state.runs_again and isinstance(filepath, str | os.PathLike):
                stamps.set_aside(os.fspath(filepath), state.run, state.fit)
            saving.write(self.checkpoint_io, self.flavor, checkpoint, filepath, storage_options)

        if session is not None and not session.cohort.alone:
            step = checkpoint["global_step"] if self.call and self.call.resumes_from(checkpoint) else None
            writing.write_once(session.cohort, write, partial(self._tell, session, filepath, step))
        elif self.is_global_zero:
            write()

    def _tell(self, session: TrainerSession, path: FilePath, step: int | None) -> None:
        session.files.written |= {os.fspath(path)} if isinstance(path, str | os.PathLike) else set()
        if not session.local:
            if isinstance(self.checkpoint_io, self.flavor.get("plugins.io:AsyncCheckpointIO")):
                finish_writing(self.checkpoint_io)  # Any other may not work again after that.
            copies.send(session.cohort.link, path)
        copies.announce(session.cohort.link, path, *() if step is None else (self._setup.state.fit, step))

    def remove_checkpoint(self, filepath: str | Path) -> None:
        super().remove_checkpoint(filepath)
        session = self._session
        if self.is_global_zero and session is not None and not session.cohort.alone:
            copies.drop(session.cohort.link, filepath)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> Checkpoint:
        stock = partial(super().load_checkpoint, weights_only=weights_only)
        session = self._session
        if self.call is None or session is None or self.lightning_module is None:
            return stock(checkpoint_path)
        trainer = cast(pl.Trainer, self.lightning_module.trainer)
        load = partial(resuming.load, trainer, self.flavor, stock)
        checkpoint = loading.load_everywhere(session.cohort, self.lightning_module, checkpoint_path, load)
        if trainer.state.fn == "fit":
            self.call.loaded = reading.Loaded.of(checkpoint, self.lightning_module, checkpoint_path)
        if (stored := checkpoint.get(KEY)) and trainer.state.fn == "fit":
            if self._setup.state.is_own:
                reading.check_run(stored, self._setup.state.run, checkpoint_path)
            # Its clock and its order of samples stay, whatever the cohort is now.
            self._setup.state.basis = Basis(stored["nominal"], stored["seed"], stored["sampler_seed"])
            self._setup.state.resumed_run = stored.get(RUN, "")
        if trainer.state.fn == "fit":
            self.call.continue_from(checkpoint, trusted=weights_only is False)
        return checkpoint

    @classmethod
    def register_strategies(cls, strategy_registry: object) -> None:
        """`lightning_flodl` registers its names when it is imported."""
