"""Moves the script's learning rate schedulers by the cohort's steps, of which a rank takes only some."""

import warnings
from collections.abc import Sequence

from torch.optim.lr_scheduler import LRScheduler
from wrapt import ObjectProxy

# A script may leave out so many calls, as it does while a GradScaler finds its scale.
MOST_MISSED = 20
# Whether a rank's last step has called a scheduler, and the cohort's step to which that has been moved.
Reading = tuple[bool, int]


def warn_if_too_long(schedulers: Sequence[LRScheduler], steps_alone: float, steps: float) -> None:
    """Point out a schedule that is as long as the training in one process. The cohort takes fewer `steps`."""
    for scheduler in schedulers if steps < steps_alone else ():
        if steps_alone in (getattr(scheduler, "total_steps", None), getattr(scheduler, "T_max", None)):
            warnings.warn(
                f"{type(scheduler).__name__} lasts {steps_alone:.0f} steps, and this call of train() has {steps:.0f}, "
                "since each of its steps takes a batch for each rank. Use cohort.steps_per_epoch(loader) in place of "
                "len(loader).",
                stacklevel=2,
            )


class Schedule:
    """Keeps one scheduler at the cohort's step.

    It has been `moved_to` that step. It `follows` the clock as long as the script calls it in each of its steps. While
    a batch is running, `target` is the step to which a call moves it.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        self.moved_to = 0
        self.follows = False
        self.target: int | None = None
        self._is_called = False
        self._steps_with_call = 0
        self._steps_without = 0

    def begin_training(self, step: int) -> None:
        self.moved_to = step
        self.follows = False
        self._steps_with_call = 0
        self._steps_without = 0

    def call(self, *args: object, **kwargs: object) -> None:
        """Carry out the script's call of `step`."""
        if self.target is None:
            self.scheduler.step(*args, **kwargs)  # type: ignore[arg-type]
            return
        name = type(self.scheduler).__name__
        if args or kwargs:
            raise RuntimeError(
                f"{name}.step() got an argument inside a span, where each rank would give it another. Call it with "
                "none, and it moves to the cohort's step. Or call it between spans, with a value that all ranks share."
            )
        if self._steps_without > max(MOST_MISSED, self._steps_with_call / 2):
            raise RuntimeError(
                f"{name}.step() was left out in {self._steps_without} of this rank's steps. Inside a span it moves the "
                "scheduler to the cohort's step, so call it in every step. To accumulate gradients, pass "
                "train(accumulate=...). For a schedule in phases, use SequentialLR."
            )
        self._is_called = True
        self.move_to(self.target)

    def end_step(self) -> None:
        self.follows = self._is_called
        self._steps_with_call += self._is_called
        self._steps_without += not self._is_called
        self._is_called = False

    def move_to(self, step: int) -> None:
        """A scheduler cannot go back. One that is ahead waits for the clock."""
        while self.moved_to < step:
            self.moved_to += 1
            self.scheduler.step()

    def reading(self) -> Reading:
        return self.follows, self.moved_to

    def settle(self, readings: Sequence[Reading], step: int) -> None:
        """Bring the scheduler to where it is on all ranks, from the `readings` of those that have taken a step."""
        if readings:
            self.follows = any(follows for follows, _ in readings)
        with warnings.catch_warnings():  # This rank may not have had a batch yet.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self.move_to(step if self.follows else max((moved_to for _, moved_to in readings), default=0))


class SchedulerProxy(ObjectProxy[LRScheduler]):
    """Stands for the script's scheduler in all but `step`, which goes to its `Schedule`."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.scheduler)
        self._self_schedule = schedule

    def step(self, *args: object, **kwargs: object) -> None:
        self._self_schedule.call(*args, **kwargs)
