"""Finds the schedulers that the script keeps to itself and steps by hand, so that the clock can move them too."""

import gc
from collections import Counter
from collections.abc import Mapping

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from ...engine.checkpoint.types import StateDict
from ...rank.cohort import Cohort
from ...rank.torch_internals import inner_schedulers
from ..lightning.callbacks import Callbacks


def _classes(base: type) -> set[type]:
    return {base}.union(*map(_classes, base.__subclasses__()))


class Schedulers:
    """Lists the schedulers of one fit: the Trainer's, and those that the script keeps to itself.

    A scheduler that is not found here counts its rank's own steps, which is a sign for equal dealing.
    """

    def __init__(self, callbacks: Callbacks, cohort: Cohort) -> None:
        self._callbacks = callbacks
        self._trainer = callbacks.trainer
        self._cohort = cohort
        self._searched_for: list[bool] = []

    def all(self) -> list[LRScheduler]:
        """The Trainer's and then the script's, in one order on all ranks."""
        return [
            *(config.scheduler for config in self._trainer.lr_scheduler_configs),
            *self._callbacks.kept_schedulers.values(),
        ]

    def search(self) -> None:
        """Look for the script's own schedulers, but only if further parameters have got a scheduler.

        All ranks call this as the fit and each epoch start.
        """
        before = self._searched_for
        self._searched_for = self._scheduled_groups()
        if any(self._searched_for) and self._searched_for != before:
            found = self._find()
            ranks = self._cohort.exchange("the script's own schedulers", list(found)).values()
            self._callbacks.kept_schedulers = {
                name: each for name, each in found.items() if all(name in names for names in ranks)
            }

    def states(self) -> dict[str, StateDict]:
        """The states of the script's own schedulers. A joining rank needs them, and Lightning's checkpoint has none."""
        return {name: scheduler.state_dict() for name, scheduler in self._callbacks.kept_schedulers.items()}

    def take_over(self, states: Mapping[str, StateDict]) -> None:
        self._searched_for = self._scheduled_groups()
        found = self._find() if states else {}
        if missing := states.keys() - found.keys():
            raise RuntimeError(
                f"This rank cannot join: the script steps {min(missing)} by hand, and has not built it here. Build it "
                "in `configure_optimizers`."
            )
        self._callbacks.kept_schedulers = {name: found[name] for name in states}
        for name, scheduler in self._callbacks.kept_schedulers.items():
            scheduler.load_state_dict(states[name])

    def _scheduled_groups(self) -> list[bool]:
        """For each group of parameters, whether it has a scheduler. torch's schedulers leave `initial_lr` there."""
        return ["initial_lr" in group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def _find(self) -> dict[str, LRScheduler]:
        """The script's own schedulers, each named by its class and its optimizer.

        Two that have both in common cannot be told apart, and are left out.
        """
        classes = _classes(LRScheduler) - _classes(lr_scheduler.ReduceLROnPlateau)
        living = [each for each in gc.get_referrers(*classes) if type(each) in classes]
        known = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        others = {id(each) for each in (*known, *(inner for each in living for inner in inner_schedulers(each)))}
        named = [
            (f"a {type(scheduler).__name__} of optimizer {number}", scheduler)
            for number, optimizer in enumerate(self._trainer.optimizers)
            for scheduler in living
            if id(scheduler) not in others and _groups_of(scheduler) is optimizer.param_groups
        ]
        counts = Counter(name for name, _ in named)
        return {name: scheduler for name, scheduler in sorted(named, key=lambda pair: pair[0]) if counts[name] == 1}


def _groups_of(scheduler: LRScheduler) -> object:
    """Its optimizer may be Lightning's wrapper, which has the same groups."""
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
