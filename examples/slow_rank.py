"""Emulates a slower device, to try El Che on a machine whose devices are all alike."""

import time

import lightning as L


class SlowRank(L.Callback):
    """Makes the last of several ranks `factor` times slower, by sleeping in proportion to its CPU time."""

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.mark: float | None = None

    def on_before_backward(self, trainer: L.Trainer, *_: object) -> None:
        if self.mark is not None and 0 < trainer.global_rank == trainer.world_size - 1:
            time.sleep((self.factor - 1) * (time.thread_time() - self.mark))
        self.mark = time.thread_time()

    def on_validation_end(self, *_: object) -> None:
        self.mark = None
