"""Runs `on_train_epoch_start` again when a fit is resumed within that epoch. Lightning would skip it.

The hook sets what no checkpoint holds, such as a loss's weight for this epoch. What the checkpoint does hold has had
the hook's effect already, so it is put back afterwards.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ...engine.checkpoint import values
from ...engine.model.keeping import keeping
from ..lightning.train_loop import TrainLoop
from ..patches.trainer.callbacks import start_epoch
from .rollback import plain_attributes


class EpochStart:
    """Repeats an epoch's start hooks after a resume, and undoes their changes to what the checkpoint holds."""

    def __init__(self, loop: TrainLoop) -> None:
        self._loop = loop
        self._loaded_attributes: set[str] = set()

    @contextmanager
    def loading_model(self) -> Iterator[None]:
        """Note which of the module's attributes come from the checkpoint."""
        module = self._loop.trainer.lightning_module
        before = plain_attributes(module)
        yield
        for name, value in plain_attributes(module).items():
            if name not in before or not values.are_same(before[name], value):
                self._loaded_attributes.add(name)

    def run_again(self) -> None:
        """Run the hooks again. The callbacks' states are not restored here: the caller does that."""
        trainer = self._loop.trainer
        module = trainer.lightning_module
        attributes = plain_attributes(module)
        loaded = {name: attributes[name] for name in self._loaded_attributes & attributes.keys()}
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        with ExitStack() as afterwards:
            afterwards.callback(vars(module).update, loaded)
            afterwards.enter_context(keeping(module, trainer.optimizers))
            for scheduler in schedulers:
                afterwards.callback(vars(scheduler).update, plain_attributes(scheduler))
            start_epoch(trainer, self._loop.flavor)
