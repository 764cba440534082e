"""Finds the schedulers that the script keeps to itself, and catches the steps that it gives any scheduler by hand.

A scheduler does not register with its optimizer, so the garbage collector is asked for them. One that is missed counts
its rank's own steps. That is a sign, after which all ranks take equal steps, so it costs speed.
"""

import gc
from collections import Counter
from collections.abc import Callable

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from ....engine.overrides import Overrides
from ....rank.torch_internals import inner_schedulers
from ...lightning.types import Trainer


def _classes(base: type) -> set[type]:
    return {base}.union(*map(_classes, base.__subclasses__()))


def find_own(trainer: Trainer) -> dict[str, LRScheduler]:
    """The script's own schedulers, each named by its class and its optimizer.

    Two that have both in common cannot be told apart, and are left out.
    """
    classes = _classes(LRScheduler) - _classes(lr_scheduler.ReduceLROnPlateau)
    living = [each for each in gc.get_referrers(*classes) if type(each) in classes]
    known = [config.scheduler for config in trainer.lr_scheduler_configs]
    others = {id(each) for each in (*known, *(inner for each in living for inner in inner_schedulers(each)))}
    named = [
        (f"a {type(scheduler).__name__} of optimizer {number}", scheduler)
        for number, optimizer in enumerate(trainer.optimizers)
        for scheduler in living
        if id(scheduler) not in others and _groups_of(scheduler) is optimizer.param_groups
    ]
    counts = Counter(name for name, _ in named)
    return {name: scheduler for name, scheduler in sorted(named, key=lambda pair: pair[0]) if counts[name] == 1}


def _groups_of(scheduler: LRScheduler) -> object:
    """Its optimizer may be Lightning's wrapper, which has the same groups."""
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None)


class _Counted:
    """Catches the calls of a scheduler's `step`, so that the clock can count them and hold them back."""

    catch: Callable[[], bool]

    def step(self, *args: object, **kwargs: object) -> None:
        if args or kwargs or not self.catch():  # A metric or an epoch is the user's own clock.
            super().step(*args, **kwargs)  # type: ignore[misc]


def catch_steps(scheduler: LRScheduler, catch: Callable[[], bool], overrides: Overrides) -> None:
    """Call `catch` at each plain `step` of the scheduler. If it returns True, the scheduler does not step."""
    overrides.mix_in(scheduler, _Counted, catch=catch)
