"""The script's earlier Trainer calls, for a rank that joins in a later one: it gets their outcomes, and no loop."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ...core.cohort.meetings import CALL
from ...rank.cohort import Cohort, Record
from ..checkpoint import copies
from ..lightning import connectors
from ..lightning.callbacks import Callbacks
from ..lightning.overrides import Overrides

# The coordinator keeps each for the rest of the run.
MOST_BYTES = 2**20


class Outcome(Record):
    """`callbacks` has the states of ModelCheckpoint and EarlyStopping, and `broadcasts` what the start-up agreed on."""

    kind: str
    result: object
    metrics: dict[str, Tensor]
    callbacks: dict[str, dict[str, Any]]
    counters: tuple[int, int]
    broadcasts: dict[str, list[Any]]


def record(cohort: Cohort, callbacks: Callbacks, number: int, result: object, broadcasts: dict[str, list[Any]]) -> None:
    """Predictions are each rank's own, and so no joining rank's."""
    trainer = callbacks.trainer
    kind = trainer.state.fn.value if trainer.state.fn else ""
    metrics = {name: value.cpu() for name, value in trainer.callback_metrics.items() if isinstance(value, Tensor)}
    states = {
        each.state_key: connectors.on_cpu(each.state_dict())
        for each in callbacks.of("ModelCheckpoint", "EarlyStopping")
    }
    counters = (trainer.current_epoch, trainer.global_step)
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        data = pickle.dumps(Outcome(kind, [] if kind == "predict" else result, metrics, states, counters, broadcasts))
        cohort.link.store("set", f"{CALL}{number}", data if len(data) < MOST_BYTES else b"")


class PassedOver:
    """The call's set-up and teardown run as ever, since later calls may need what they build."""

    def __init__(self, cohort: Cohort, callbacks: Callbacks, number: int, overrides: Overrides, spare: Path) -> None:
        self._cohort, self._callbacks, self._spare, trainer = cohort, callbacks, spare, callbacks.trainer
        # This came from an authenticated rank of the same run.
        self._outcome: Outcome | None = (
            pickle.loads(data) if (data := cohort.link.store("get", f"{CALL}{number}")) else None
        )
        if self._outcome and trainer.state.fn != self._outcome.kind:
            raise ValueError(
                f"The script's Trainer call {number} was `{self._outcome.kind}` for the cohort, and is another for "
                "this joining rank. Every host must run the same script."
            )
        overrides.patch(cohort, "remembered", self._outcome.broadcasts if self._outcome else {})
        connectors.run_instead(self._take_outcome, trainer, overrides)

    def _take_outcome(self) -> object:
        callbacks, outcome = self._callbacks, self._outcome
        if outcome is None:
            return None
        for callback in callbacks.of("ModelCheckpoint", "EarlyStopping"):
            if callback.state_key in outcome.callbacks:
                callback.load_state_dict(outcome.callbacks[callback.state_key])
        connectors.show_outcome(callbacks.trainer, outcome.metrics, *outcome.counters)
        if outcome.kind == "fit":
            # One that is here may be the cohort's own, on a shared file system, and newer by the time a copy has come.
            wanted = {path: path for path in callbacks.best_and_last() if not os.path.exists(path)}
            moved = copies.bring_here(self._cohort.link, callbacks, wanted, self._spare, self._cohort.rank)
            callbacks.find_checkpoints_at(moved.paths)
        return outcome.result
