"""Lists a fit's schedulers, with those that the script keeps to itself, so that the clock can move them all."""

from collections.abc import Mapping

from torch.optim.lr_scheduler import LRScheduler

from ...engine.checkpoint.types import StateDict
from ...rank.cohort import CohortHandle
from ..lightning.callbacks import Callbacks
from ..patches.script.own_schedulers import find_own


class Schedulers:
    """Lists the schedulers of one fit: the Trainer's, and those that the script keeps to itself.

    A scheduler that is not found here counts its rank's own steps, which is a sign for equal dealing.
    """

    def __init__(self, callbacks: Callbacks, cohort: CohortHandle) -> None:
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
            found = find_own(self._trainer)
            ranks = self._cohort.exchange("the script's own schedulers", list(found)).values()
            self._callbacks.kept_schedulers = {
                name: each for name, each in found.items() if all(name in names for names in ranks)
            }

    def states(self) -> dict[str, StateDict]:
        """The states of the script's own schedulers. A joining rank needs them, and Lightning's checkpoint has none."""
        return {name: scheduler.state_dict() for name, scheduler in self._callbacks.kept_schedulers.items()}

    def take_over(self, states: Mapping[str, StateDict]) -> None:
        self._searched_for = self._scheduled_groups()
        found = find_own(self._trainer) if states else {}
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
