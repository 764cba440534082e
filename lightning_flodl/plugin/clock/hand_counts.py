"""The clock under manual optimization, where the user steps optimizers and schedulers by hand."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest

from ..lightning.overrides import Overrides
from ..lightning.types import Trainer
from .progress import Progress


class _Counted:
    catch: Callable[[], bool]

    def step(self, *args: object, **kwargs: object) -> None:
        if args or kwargs or not self.catch():  # A metric or an epoch is the user's own clock.
            super().step(*args, **kwargs)  # type: ignore[misc]


class HandCounts:
    """Counts the user's calls of optimizers and schedulers.

    The cohort's calls per step say how many DDP would have made by a tick. The tallies are the optimizers' steps,
    each scheduler's calls, and then its calls on a rank's last batch, which may mean "once per epoch".
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.open = [0] * (1 + 2 * len(self.schedulers))
        self.steps = 0
        self._catching = False

    def catching_schedulers(self) -> Overrides:
        overrides, self._catching = Overrides(), True
        for number, scheduler in enumerate(self.schedulers):
            overrides.mix_in(scheduler, _Counted, catch=partial(self._catch, number))
        return overrides

    def _catch(self, number: int) -> bool:
        self.open[1 + number + len(self.schedulers) * self._trainer.is_last_batch] += self._catching
        return self._catching

    def count_step(self, optimizer_steps: int) -> None:
        self.open[0] += optimizer_steps
        self.steps += 1

    def step_scheduler(self, number: int, times: int) -> None:
        catching, self._catching = self._catching, False
        for _ in range(times):
            self.schedulers[number].step()
        self._catching = catching

    def hand_in(self) -> tuple[int, ...]:
        tallies, self.open, self.steps = tuple(self.open), [0] * len(self.open), 0
        return tallies

    def rate(self, progress: Progress) -> float:
        """The optimizers' steps for each of a rank's."""
        return (self.open[0] + sum(progress.tallies[:1])) / max(1, progress.ledger.done + self.steps)

    def due(self, progress: Progress, tick: int, *, finished: bool) -> list[int]:
        """DDP's count of optimizer steps, and of each scheduler's, after `tick` steps of the epoch."""
        tallies = [sum(pair) for pair in zip_longest(self.open, progress.tallies, fillvalue=0)]
        steps, count = max(1, progress.ledger.done + self.steps), len(self.schedulers)
        calls = [tallies[0]]
        for usual, last in zip(tallies[1 : 1 + count], tallies[1 + count :], strict=False):
            calls.append(usual + last if usual else 0)
        if not finished:
            return [each * tick // steps for each in calls]
        once = [0, *(int(last > 0) for last in tallies[1 + count :])]
        return [max(least, round(each * tick / steps)) for each, least in zip(calls, once, strict=False)]
