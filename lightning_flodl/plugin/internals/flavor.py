"""`lightning.pytorch` and `pytorch_lightning` are separate class trees. A Flavor is one of them."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import torch

_NEEDED = {
    "": "_data_connector _checkpoint_connector _signal_connector _logger_connector _val_check_time_interval",
    "fit_loop": "_combined_loader _data_fetcher _restart_stage _can_stop_early _last_train_dl_reload_epoch",
    "fit_loop.epoch_loop": "_broadcast_sigterm_tensor _should_accumulate _num_ready_batches_reached _results "
    "_update_learning_rates _get_monitor_value _batches_that_stepped _should_check_val_epoch",
    "fit_loop.epoch_loop.automatic_optimization": "_make_zero_grad_fn optim_progress",
    "validate_loop": "_store_dataloader_outputs _evaluation_step _max_batches _on_evaluation_end _has_run",
    "predict_loop": "_predict_step max_batches",
    "_data_connector": "_resolve_sampler",
    "_checkpoint_connector": "resume_start restore_loops _loaded_checkpoint dump_checkpoint",
    "_signal_connector": "_sigterm_notifier_fn _slurm_sigusr_handler_fn",
    "_logger_connector": "_first_loop_iter _callback_metrics",
}


class Flavor:
    def __init__(self, package: str) -> None:
        self.package = package

    def get(self, path: str) -> Any:
        """A name from this tree, as "module:name"."""
        module, _, name = path.partition(":")
        found = importlib.import_module(f"{self.package}.{module}".rstrip("."))
        return getattr(found, name) if name else found

    def check(self, trainer: Any) -> None:
        for path, names in _NEEDED.items():
            owner = functools.reduce(getattr, path.split("."), trainer) if path else trainer
            for name in names.split():
                if not hasattr(type(owner), name) and name not in vars(owner):
                    raise RuntimeError(
                        f"{self.package} {self.get(':__version__')} has no {type(owner).__name__}.{name}, which "
                        'ElCheStrategy needs. Install a supported release: pip install "lightning>=2.6,<2.7".'
                    )

    def wrong_tree(self) -> str:
        """The fix for a strategy from this tree in a Trainer from the other."""
        if self.package == "pytorch_lightning":
            other, fix = "lightning.pytorch", "from lightning_flodl import ElCheStrategy"
        else:
            other, fix = "pytorch_lightning", "from lightning_flodl.pytorch_lightning import ElCheStrategy"
        return f"This ElCheStrategy is for {self.package}, and the Trainer is from {other}. Use `{fix}`."


def caller(depth: int) -> tuple[str, str]:
    """The module and the function of the frame `depth` calls above the one that asks."""
    frame = sys._getframe(depth + 1)
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def is_lightning(module: str) -> bool:
    return module.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric."))


def rank_command(flavor: Flavor, local_rank: int) -> tuple[list[str], str | None]:
    """The command and directory with which Lightning would run this script again for a rank."""
    launchers = flavor.get("strategies.launchers.subprocess_script")
    hydra = sys.modules.get("hydra.core.hydra_config")
    if hydra is not None and hydra.HydraConfig.initialized():
        return launchers._hydra_subprocess_cmd(local_rank)
    return launchers._basic_subprocess_cmd(), None


def limit_threads(flavor: Flavor, processes: int) -> None:
    flavor.get("strategies.launchers.subprocess_script")._set_num_threads_if_needed(num_processes=processes)


def worker_launcher(flavor: Flavor, strategy: Any, start_method: str) -> Any:
    return flavor.get("strategies.launchers:_MultiProcessingLauncher")(strategy, start_method=start_method)


def drop_layer_sync(strategy: Any, flavor: Flavor) -> bool:
    """Use plain BatchNorm throughout. Returns whether the script had asked for the synchronized kind."""
    asked, strategy._layer_sync = strategy._layer_sync is not None, None
    if any(isinstance(module, torch.nn.SyncBatchNorm) for module in strategy.model.modules()):
        flavor.get("plugins:TorchSyncBatchNorm")().revert(strategy.model)
        return True
    return asked


def tuner_exit(flavor: Flavor) -> type[BaseException]:
    return flavor.get("utilities.exceptions:_TunerExitException")
