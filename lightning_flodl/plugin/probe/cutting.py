"""Looks, during the probed fit, for what `deal="samples"` would refuse."""

from typing import cast

from ...engine.loaders.batch_list import EpochList
from ...engine.loaders.sliced import SampleOrder
from ...engine.loaders.sources import Dealt
from ...engine.overrides import Overrides
from ...engine.progress import Progress
from ...rank.cohort import LISTENER, listening
from ..fit.slicing import synchronized_layers
from ..loaders.data import TrainingData


class Cutting:
    """Watches the loaders and `training_step` for a reason why the script's batches cannot be cut into slices.

    `obstacle` is a clause that gives the reason, or is empty.
    """

    def __init__(self, data: TrainingData, overrides: Overrides) -> None:
        self.obstacle = ""
        self._data = data
        self._has_seen_loaders = False
        self._in_batch_norm = False
        trainer = data.loop.trainer
        stock = trainer.strategy.training_step

        def training_step(*args: object, **kwargs: object) -> object:
            with listening(LISTENER.get() or self._hear):
                return stock(*args, **kwargs)

        overrides.patch(trainer.strategy, "training_step", training_step)
        for layer in synchronized_layers(trainer.lightning_module):
            overrides.enter_context(layer.register_forward_pre_hook(lambda *_: self._set_in_batch_norm(True)))
            overrides.enter_context(layer.register_forward_hook(lambda *_: self._set_in_batch_norm(False)))

    def look_at_loaders(self, progress: Progress) -> None:
        """Call this in an epoch, while its list of batches exists. Only the first call does anything."""
        if self._has_seen_loaders:
            return
        self._has_seen_loaders = True
        source = self._data.source
        given = self._data.loop.fetcher.combined_loader.flattened
        try:
            self._data.check_cuttable(given, is_dealt=isinstance(source, Dealt))
            if isinstance(source, Dealt) and len(given) > 1:
                SampleOrder(cast(EpochList, source.steps), progress.nominal, progress.accumulate)
        except ValueError as refusal:
            self.obstacle = str(refusal).partition(". ")[0].replace('Pacing(deal="samples")', "it")

    def _set_in_batch_norm(self, is_inside: bool) -> None:
        self._in_batch_norm = is_inside

    def _hear(self, name: str) -> None:
        if not (self._in_batch_norm or self.obstacle):
            self.obstacle = f"`training_step` calls {name}, and the ranks' batches would differ in size"
