"""Looks, during the probed fit, for what `deal="samples"` would refuse."""

from typing import cast

from ...engine.loaders.batch_list import EpochList
from ...engine.loaders.sliced import SampleOrder
from ...engine.loaders.sources import Dealt
from ...engine.progress import Progress
from ..loaders.data import TrainingData
from ..patches.script.step_calls import StepCalls


class Cutting:
    """Watches the loaders and `training_step` for a reason why the script's batches cannot be cut into slices.

    `obstacle` is a clause that gives the reason, or is empty.
    """

    def __init__(self, data: TrainingData, step_calls: StepCalls) -> None:
        self.obstacle = ""
        self._data = data
        self._has_seen_loaders = False
        step_calls.pass_to(self._hear)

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

    def _hear(self, name: str) -> None:
        if not self.obstacle:
            self.obstacle = f"`training_step` calls {name}, and the ranks' batches would differ in size"
