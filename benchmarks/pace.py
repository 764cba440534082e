"""Emulates a device's speed by sleeping in each step, and times the training."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

import lightning as L
import torch


class Pace(L.Callback):
    """`sleep` gives the seconds for a step from the share of the run that is done.

    It comes before the backward pass, where DDP's all-reduce cannot hide behind it.
    """

    def __init__(self, sleep: Callable[[float], float]) -> None:
        self.sleep = sleep
        self.seconds = 0.0
        self.starts: list[float] = []
        self.reports: list[Any] = []

    @property
    def step(self) -> float:
        """The mean seconds of a step, without the first quarter of them."""
        settled = self.starts[len(self.starts) // 4 :]
        return (settled[-1] - settled[0]) / (len(settled) - 1)

    @property
    def usual_step(self) -> float:
        """The median, which leaves validations out."""
        return median(later - earlier for earlier, later in pairwise(self.starts))

    def _now(self, trainer: L.Trainer) -> float:
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()
        trainer.strategy.barrier()
        return time.perf_counter()

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.seconds = -self._now(trainer)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.starts.append(time.perf_counter())
        if seconds := self.sleep(trainer.global_step / trainer.max_steps):
            time.sleep(seconds)

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.seconds += self._now(trainer)


class Recording(Pace):
    def on_window_end(self, trainer: L.Trainer, module: L.LightningModule, report: Any) -> None:
        self.reports.append(report)


class Slowed(Recording):
    """Adds `seconds` to each step, and then makes it `factor` times as long as this rank's recent steps would be.

    That needs no calibration, and follows the machine's load. A validation batch is slowed alike. With a `batch_size`,
    the added seconds are for so many samples, and follow the batch.
    """

    def __init__(self, seconds: float, factor: float, batch_size: int | None = None) -> None:
        super().__init__(lambda _: 0.0)
        self._added = seconds
        self._factor = factor
        self._batch_size = batch_size
        self._work: deque[float] = deque(maxlen=50)
        self._woke: float | None = None
        # Out of the strategy's sight: a callback that keeps values in a validation holds it on DDP's shards.
        self._began = (ctypes.c_double * 1)()

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: Any, *_: Any) -> None:
        self.starts.append(time.perf_counter())
        if self._woke is not None:
            self._work.append(time.perf_counter() - self._woke)
        size = len(batch[0]) / self._batch_size if self._batch_size else 1.0
        self._stretch(self._added * size, median(self._work or [0.0]))
        self._woke = time.perf_counter()

    def on_validation_batch_start(self, *_: Any) -> None:
        self._began[0] = time.perf_counter()

    def on_validation_batch_end(self, *_: Any) -> None:
        self._stretch(0.0, time.perf_counter() - self._began[0])

    def on_window_end(self, trainer: L.Trainer, module: L.LightningModule, report: Any) -> None:
        super().on_window_end(trainer, module, report)
        self._woke = None

    def _stretch(self, added: float, work: float) -> None:
        if seconds := self._factor * (added + work) - work:
            time.sleep(seconds)


class Neighbour(L.Callback):
    """Rank 0 has the first core to itself. Rank 1 shares the second with a busy process, which is there in any case."""

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.settle(trainer.global_rank)

    @staticmethod
    def settle(rank: int) -> None:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[rank]])
        if rank == 0:
            pinned = f"import os; os.sched_setaffinity(0, [{cores[1]}])"
            spin = f"{pinned}\nwhile os.getppid() == {os.getpid()}: sum(range(9999))"
            subprocess.Popen([sys.executable, "-c", spin])


def calibrate(solo: Callable[[float], Pace], sleep: float, slowdown: float) -> tuple[float, float, float]:
    """This rank's sleep at that slowdown, its steps per second alone with it, and the seconds of an unslowed step."""
    solo(0.0)  # Warm-up.
    step = solo(sleep).step
    own = sleep + (slowdown - 1) * step
    return own, 1 / (step if slowdown == 1 else solo(own).step), step
