"""Finds the `micro_batch` that a rank's device holds, by halving it each time that a step runs out of memory."""

import gc
from contextlib import suppress

import torch

from ...data.pieces import count_samples
from ...engine.overrides import Overrides
from ...engine.progress import FitState
from ..lightning.train_loop import TrainLoop
from ..patches.trainer.micro_batches import MicroBatches


class Shrinking:
    """Halves a rank's `micro_batch` after a step has run out of memory, and clears up after that step.

    `wanted` is the size to try next. It is set from a step that did not fit until the loaders are built again.
    """

    def __init__(self, loop: TrainLoop, state: FitState, micro: MicroBatches, overrides: Overrides) -> None:
        self.wanted: int | None = None
        self._loop = loop
        self._trainer = loop.trainer
        self._state = state
        self._micro = micro
        self._overrides = overrides
        self._latest = 1

    def note(self, batch: object) -> None:
        """Note the size of a batch or piece that is about to run, for a loader that states none."""
        self._latest = count_samples(batch)

    @property
    def batch_size(self) -> int | None:
        """As the first loader states it."""
        return getattr(self._loop.fetcher.combined_loader.flattened[0], "batch_size", None)

    def halve(self) -> str:
        """Returns why no smaller piece can be tried, if that is so."""
        size = min(self.batch_size or self._latest, self._state.micro_batch or 2**63)
        try:
            if not self._trainer.lightning_module.automatic_optimization:
                raise ValueError("micro_batch cannot work with manual optimization")
            for loader in self._loop.fetcher.combined_loader.flattened:
                MicroBatches(self._trainer, self._loop.flavor, -(-size // 2)).check(loader)
        except ValueError as error:
            return f"a batch does not fit its memory, and {str(error).partition('. ')[0]}"
        self.wanted = -(-size // 2) if size > 1 else None
        return "" if self.wanted else "not even one sample at a time fits its memory"

    def apply(self) -> None:
        """Make `wanted` the rank's `micro_batch`. Call this before the loaders are built again."""
        trainer = self._trainer
        size = self.wanted
        self.wanted = None
        if size is None:
            return
        self._state.micro_batch = size
        self._micro.use(size, self._overrides)
        if (device := trainer.strategy.root_device).type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)

    def forget_step(self) -> None:
        """Clear what a step that ran out of memory has left behind.

        It may have ended anywhere: with half of the optimizer's state made, or with its gradient unscaled.
        """
        for optimizer in self._trainer.optimizers:
            optimizer.zero_grad()
            optimizer.state.clear()
        if scaler := self._trainer.scaler:
            with suppress(AssertionError):  # It had not got that far.
                scaler.update()
        gc.collect()
