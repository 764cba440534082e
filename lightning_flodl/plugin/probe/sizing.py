"""Runs the script's step on batches of other sizes, once the probed fit is over: to judge its loss, and to time it."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from statistics import fmean
from typing import NoReturn

import torch

from ...core.errors import shortened
from ...core.probe.loss import UNKNOWN, Loss
from ...core.protocol.messages import PATIENT
from ...core.training.phase import Phase
from ...engine.lifecycle.faults import is_out_of_memory
from ...engine.overrides import Overrides
from ...engine.probe import halves
from ...rank.cohort import CohortHandle, Record, listening
from ..lightning.train_loop import TrainLoop
from ..patches.trainer import dry_run
from .samples import Samples

# Each size is timed for about this long, after one step that may compile.
SECONDS = 0.5
_ERROR_LENGTH = 120


class Sized(Record):
    """A rank's timings of the step at several batch sizes.

    `seconds` pairs each size with the time of its forward and backward pass. The device has held `largest` samples at
    once, and the script's own batch has `batch_size`. With a `failure`, the step cannot take another size.
    """

    batch_size: int = 0
    seconds: tuple[tuple[int, float], ...] = ()
    largest: int = 0
    failure: str = ""


def _refuse_collective(name: str) -> NoReturn:
    raise RuntimeError(f"the step calls {name}")


def _quoted(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]
    return shortened(f"{type(error).__name__}: {last_line}", _ERROR_LENGTH)


class Sizing:
    """Runs the script's step on batches of chosen sizes, on one rank and without the others.

    No error in the script's code gets out.
    """

    def __init__(self, loop: TrainLoop, cohort: CohortHandle, micro_batch: int | None) -> None:
        self._loop = loop
        self._module = loop.trainer.lightning_module
        self._device = loop.trainer.strategy.root_device
        self._cohort = cohort
        self._micro_batch = micro_batch

    def judge_loss(self) -> Loss:
        if not self._module.automatic_optimization:
            return Loss(UNKNOWN, "under manual optimization the step has no one loss to compare")
        if not (count := self.batch_size):
            return Loss(UNKNOWN, "it could not take a batch of this loader apart")
        try:
            with self._alone(), torch.compiler.set_stance("force_eager"):
                return halves.compare(self._module, self._loss_of, min(count, self._micro_batch or count))
        except Exception as error:
            return Loss(UNKNOWN, f"the step failed on a part of a batch ({_quoted(error)})")

    def time(self, sizes: Sequence[int]) -> Sized:
        """Times the step at each of the rising `sizes`.

        A size that the device cannot hold is timed in pieces of the last size that it could.
        """
        seconds: dict[int, float] = {}
        piece = self._micro_batch
        largest = 0
        for size in sizes:
            try:
                with self._alone():
                    if (taken := self._time_if_it_fits(size, piece)) is None:
                        piece = largest or 1
                        taken = self._time(size, piece)
            except Exception as error:
                return Sized(failure=f"the step failed on a batch of {size} samples ({_quoted(error)})")
            seconds[size] = taken
            largest = max(largest, min(size, piece or size))
        return Sized(self.batch_size, tuple(seconds.items()), largest)

    @property
    def batch_size(self) -> int:
        """It is 0 if the samples of a batch cannot be had."""
        return self._samples.count if self._samples else 0

    @cached_property
    def _samples(self) -> Samples | None:
        try:
            with self._alone():
                return Samples(self._loop.fetcher.combined_loader)
        except Exception:
            return None

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self._cohort.link.pulse.beat(PATIENT)
        with Overrides() as overrides, self._cohort.during(Phase.ALONE), listening(_refuse_collective):
            dry_run.steady(self._module, overrides)
            yield

    def _batch(self, numbers: range) -> object:
        assert self._samples is not None
        self._cohort.link.pulse.beat(PATIENT)
        return self._samples.batch(numbers)

    def _loss_of(self, numbers: range) -> float:
        return float(dry_run.step_on(self._batch(numbers), self._loop.trainer, self._loop.flavor))

    def _time_if_it_fits(self, size: int, piece: int | None) -> float | None:
        try:
            return self._time(size, piece)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()
        return None

    def _time(self, size: int, piece: int | None) -> float:
        pieces = -(-size // (piece or size))
        parts = [range(size * number // pieces, size * (number + 1) // pieces) for number in range(pieces)]
        self._time_once(parts)
        deadline = time.monotonic() + SECONDS
        seconds = [self._time_once(parts)]
        while time.monotonic() < deadline:
            seconds.append(self._time_once(parts))
        return fmean(seconds)

    def _time_once(self, parts: Sequence[range]) -> float:
        batches = [self._batch(part) for part in parts]
        self._module.zero_grad()
        started = time.perf_counter()
        for batch in batches:
            dry_run.step_on(batch, self._loop.trainer, self._loop.flavor)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter() - started
