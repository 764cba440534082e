"""The Trainer's data, checkpoint and signal connectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .flavor import Flavor
from .patches import Patches


def on_sampler(trainer: Any, patches: Patches, wrap: Callable[[Any, bool], Any]) -> None:
    """Pass each sampler that Lightning injects through `wrap`, with whether it is for training."""

    def resolve(dataloader: Any, shuffle: bool, mode: Any = None) -> Any:
        sampler = stock(dataloader, shuffle=shuffle, mode=mode)
        return sampler if sampler is dataloader.sampler else wrap(sampler, mode == "train")

    stock = patches.set(trainer._data_connector, "_resolve_sampler", resolve)


def prepare_data_with(flavor: Flavor, patches: Patches, barrier: Callable[[], None]) -> None:
    """Lightning would wait for `prepare_data` in a gloo group of its own, with open ports and no bound."""

    @contextmanager
    def waiting() -> Iterator[None]:
        yield
        barrier()

    patches.set(flavor.get("trainer.connectors.data_connector"), "_InfiniteBarrier", waiting)


def on_signals(trainer: Any, patches: Patches, requeue: Callable[..., None]) -> Callable[..., None]:
    """Keep Lightning's handlers from making collective calls. Returns its handler that requeues under SLURM."""
    patches.set(trainer._signal_connector, "_sigterm_notifier_fn", lambda *_: None)
    return patches.set(trainer._signal_connector, "_slurm_sigusr_handler_fn", requeue)


def on_resume(
    trainer: Any, patches: Patches, choose: Callable[[Any], Any], restored: Callable[[dict[str, Any]], None]
) -> None:
    """`choose` has the last word on the path. `restored` sees the checkpoint once the loops are restored from it."""
    connector = trainer._checkpoint_connector

    def restore_loops() -> None:
        stock_restore()
        if connector._loaded_checkpoint and trainer.state.fn == "fit":
            restored(connector._loaded_checkpoint)

    start: Any = patches.set(connector, "resume_start", lambda path=None, **options: start(choose(path), **options))
    stock_restore: Any = patches.set(connector, "restore_loops", restore_loops)


def dump(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(False)


def restore(trainer: Any, checkpoint: dict[str, Any], between: Callable[[], None]) -> None:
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


def blank_checkpoint(trainer: Any, flavor: Flavor) -> dict[str, Any]:
    """A checkpoint of the module as it is, with no state for optimizers, schedulers or callbacks."""
    return {
        "pytorch-lightning_version": flavor.get(":__version__"),
        "state_dict": trainer.lightning_module.state_dict(),
        "loops": trainer._checkpoint_connector._get_loops_state_dict(),
        "optimizer_states": [],
        "lr_schedulers": [],
    }


def stock_position(checkpoint: dict[str, Any]) -> tuple[int, bool, int, int, int]:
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
