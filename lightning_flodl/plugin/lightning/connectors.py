"""Reads and sets the state of a Trainer that only its connectors have access to."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, cast

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from ...engine.checkpoint.types import Checkpoint, FilePath, StateDict
from . import types as pl
from .flavor import Flavor


class SaveRequest(NamedTuple):
    """The arguments of a call to `Trainer.save_checkpoint`."""

    filepath: FilePath
    weights_only: bool | None = None
    storage_options: object = None


def leave_samplers_alone(trainer: pl.Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def show_outcome(trainer: pl.Trainer, metrics: Mapping[str, Tensor], epoch: int, global_step: int) -> None:
    """Set the metrics, the epoch and the step that a script reads off its Trainer after a call.

    A later `fit` of that Trainer goes on from them.
    """
    fit = trainer.fit_loop
    trainer._logger_connector._callback_metrics.update(metrics)
    for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
        vars(tracker).update(ready=epoch, started=epoch, processed=epoch, completed=epoch)
    automatic = trainer.lightning_module.automatic_optimization
    steps = fit.epoch_loop.automatic_optimization.optim_progress.optimizer.step
    (steps if automatic else fit.epoch_loop.manual_optimization.optim_step_progress).total.completed = global_step


def on_cpu(state: StateDict) -> StateDict:
    return cast(StateDict, tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, state))


def make_numbers_plain(trainer: pl.Trainer) -> None:
    """Turn the Trainer's limits and intervals into Python's numbers, since they end up in messages and checkpoints.

    Lightning also takes numpy's and torch's numbers for them.
    """
    limits = ("max_steps", "min_steps", "min_epochs", "accumulate_grad_batches", "log_every_n_steps")
    names = (*limits, "_every_n_train_steps")
    for owner in (trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop, *trainer.checkpoint_callbacks):
        given = {name: value for name, value in vars(owner).items() if name in names}
        vars(owner).update({name: value.item() for name, value in given.items() if hasattr(value, "item")})


def finish_writing(plugin: pl.CheckpointIO) -> None:
    """Wait for a plugin that writes in the background, and raise its error, which AsyncCheckpointIO would keep."""
    try:
        plugin.teardown()
    finally:
        if isinstance(vars(plugin).get("_error"), BaseException):
            vars(plugin)["_error"] = None


def dump(trainer: pl.Trainer) -> Checkpoint:
    return trainer._checkpoint_connector.dump_checkpoint(False)


@contextmanager
def restoring(trainer: pl.Trainer, flavor: Flavor, checkpoint: Checkpoint) -> Iterator[Callable[[], None]]:
    """Restore all but the loops: the optimizers after the block, and the rest before it.

    The block may run hooks whose effects the checkpoint already has. This yields a function that undoes those.
    """
    connector = trainer._checkpoint_connector
    attributes = vars(trainer.lightning_module)
    large = {name: checkpoint[name] for name in ("state_dict", "optimizer_states")}
    states = {name: checkpoint[name] for name in checkpoint.keys() - large.keys()}
    before = {name: tree_flatten(value)[0] for name, value in attributes.items()}

    def undo() -> None:
        """`on_load_checkpoint` runs only once, so what it has set is put back by hand."""
        connector._loaded_checkpoint = checkpoint
        attributes.update(restored)
        connector.restore_datamodule()
        flavor.get("trainer.call:_call_callbacks_load_state_dict")(trainer, checkpoint)

    connector._loaded_checkpoint = large | copy.deepcopy(states)
    try:
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        restored = {
            name: tree_map(lambda leaf: leaf, value)
            for name, value in attributes.items()
            if list(map(id, tree_flatten(value)[0])) != list(map(id, before.get(name, ())))
        }
        yield undo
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
    """Reads from any Lightning checkpoint where its fit stands.

    Returns the epoch, whether that is unfinished, the batches done in it, those done in all, and the loggers' step.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if not loop:
        return checkpoint.get("epoch", 0), False, 0, 0, checkpoint.get("global_step", 0)
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    done = batches["current"]["processed"]
    running = epochs["started"] > epochs["processed"]
    cut_short = epochs["processed"] > epochs["completed"] and done > 0 and not batches["is_last_batch"]
    logged = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0) + (running and done > 0)
    return epochs["processed"] - cut_short, running or cut_short, done, batches["total"]["processed"], logged
