"""Finds where the ranks must next stand still with one model: a validation, a checkpoint, a limit, the epoch's end."""

import math

from .clock import TrainerClock


def _next_multiple(value: int, period: int) -> int:
    return (value // period + 1) * period


def steps_between_validations(clock: TrainerClock) -> float | None:
    """The cohort's mean steps from one validation to the next. It is None if they go by time or by a stream's end."""
    trainer = clock.loop.trainer
    extent = clock.extent
    batches = trainer.val_check_batch
    if clock.loop.validates_by_time or not batches or batches == math.inf:
        return None
    epochs = trainer.check_val_every_n_epoch
    if epochs is None or extent.batches == math.inf:
        return batches / clock.progress.accumulate * clock.progress.nominal
    return epochs * extent.steps / max(1, extent.batches // batches)


class Stops:
    """Works out the tick at which the next segment ends, and whether a validation is due.

    `first_with_hooks` is the next stop at which hooks run. None run at a stop that is only for a plateau scheduler or
    for `align_every`.
    """

    def __init__(self, clock: TrainerClock, align: int | None) -> None:
        self._clock = clock
        self._trainer = clock.loop.trainer
        self._align = align
        self.first_with_hooks = math.inf

    def next_tick(self) -> float:
        clock = self._clock
        trainer = self._trainer
        progress = self._clock.progress
        ticks = [clock.extent.ticks]
        if (batch := self._next_validation()) < math.inf:
            ticks.append(batch // progress.accumulate if batch < clock.extent.batches else clock.extent.ticks)
        limits = [limit for limit in (trainer.max_steps, trainer.min_steps) if limit and limit > clock.global_step]
        steps = [*limits, *(_next_multiple(clock.global_step, period) for period in clock.callbacks.step_periods())]
        self.first_with_hooks = min(*ticks, self._tick_of(min(steps, default=math.inf)))
        for config in trainer.lr_scheduler_configs if clock.manual is None else ():
            if config.reduce_on_plateau and config.interval == "step":
                period = math.lcm(config.frequency, progress.accumulate) // progress.accumulate
                ticks.append(_next_multiple(progress.tick, period))
        if self._align:
            steps.append(_next_multiple(clock.global_step, self._align))
        clock.step_ceiling = min(steps, default=math.inf)
        return max(progress.tick + 1, min(*ticks, self._tick_of(clock.step_ceiling)))

    def _tick_of(self, step: float) -> float:
        clock = self._clock
        if step == math.inf:
            return math.inf
        tick = clock.progress.tick
        accumulation = clock.progress.hand_accumulation
        if not (rate := clock.steps_per_tick()):
            return tick + 1
        accumulations = math.ceil((step - clock.global_step) / (rate * accumulation) - 1e-9)
        return (tick // accumulation + accumulations) * accumulation

    def validation_due(self, *, stopping: bool) -> int | None:
        """The count of DDP's batches at which the next validation falls, if the clock has got there."""
        clock = self._clock
        progress = self._clock.progress
        reach = clock.batches()
        if not (progress.finished or stopping):
            # DDP validates in the middle of an accumulation, at the same `global_step`.
            reach = int(min(reach + progress.accumulate - 1, clock.extent.batches - 1))
        # A stream may end before its length, or have none.
        at_end = clock.loop.validates_by_batches and self._trainer.val_check_batch == clock.extent.batches
        batch = self._next_validation()
        if progress.finished and batch > reach > progress.validated and at_end:
            return reach
        return int(batch) if batch <= reach else None

    def _next_validation(self) -> float:
        trainer = self._trainer
        progress = self._clock.progress
        if not self._clock.loop.validates_by_batches or not (period := trainer.val_check_batch) or period == math.inf:
            return math.inf
        offset = progress.first_batch if trainer.check_val_every_n_epoch is None else 0
        return _next_multiple(offset + progress.validated, int(period)) - offset
