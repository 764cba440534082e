"""Lets a rank that joins in a later Trainer call pass over the script's earlier ones.

It gets their outcomes from the cohort, and does not run their loops.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from ...core.cohort.meetings import CALL
from ...core.protocol.messages import Discard
from ...engine.checkpoint import held
from ...engine.checkpoint.types import StateDict
from ...rank import bulk, unpickling
from ...rank.cohort import CohortHandle, Record
from ..checkpoint.spreading import KeptFiles, Spreading
from ..lightning import connectors
from ..lightning.callbacks import Callbacks
from ..lightning.types import Callback

# The coordinator keeps each outcome for the rest of the run, and the weights that so many of the last fits ended with.
MOST_BYTES = 2**20
MOST_FITS = 4
_WEIGHTS = "The model after the script's fit {}"


class Outcome(Record):
    """Holds what a finished Trainer call has left behind, for a rank that joins later.

    `callbacks` has the states of ModelCheckpoint and EarlyStopping, and `counters` the epoch and the global step.
    """

    kind: str
    result: object
    metrics: dict[str, Tensor]
    callbacks: dict[str, StateDict]
    counters: tuple[int, int]
    files: KeptFiles


class Earlier:
    """Records the outcome of one Trainer call on rank 0, or puts it in place of that call's loop on a joining rank.

    `call` is its number among the script's Trainer calls. If it is a fit, `fit` is its number among the fits.
    """

    def __init__(self, cohort: CohortHandle, callbacks: Callbacks, spreading: Spreading, call: int, fit: int) -> None:
        self._cohort = cohort
        self._callbacks = callbacks
        self._spreading = spreading
        self._trainer = callbacks.trainer
        self._call = call
        self._fit = fit
        self._kind = getattr(self._trainer.state.fn, "value", "")

    def record(self, result: object, files: KeptFiles, frozen: list[Tensor]) -> None:
        """On rank 0, leave the outcome with the coordinator. Predictions are each rank's own, and are not kept."""
        trainer = self._trainer
        link = self._cohort.link
        if self._kind == "fit":
            weights = {"state_dict": trainer.lightning_module.state_dict()}
            keys = [_WEIGHTS.format(self._fit)]
            bulk.put(link, keys, held.without(weights, held.keys_of(weights, frozen)), outlasts_job=True)
            link.send(Discard(_WEIGHTS.format(self._fit - MOST_FITS)))
        metrics = {name: value.cpu() for name, value in trainer.callback_metrics.items() if isinstance(value, Tensor)}
        states = {each.state_key: connectors.on_cpu(each.state_dict()) for each in self._stateful()}
        counters = (trainer.current_epoch, trainer.global_step)
        if self._kind != "predict":
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                data = pickle.dumps(Outcome(self._kind, result, metrics, states, counters, files))
                link.store("set", f"{CALL}{self._call}", data if len(data) < MOST_BYTES else b"")

    def in_place_of_loop(self) -> Callable[[], object]:
        """A function that takes over the call's recorded outcome, and runs in place of its loop.

        The call's set-up and teardown run as ever, since later calls may need what they build.
        """
        data = self._cohort.link.store("get", f"{CALL}{self._call}")
        outcome: Outcome | None = unpickling.loads(data) if data else None
        if outcome is None or outcome.kind != self._kind:
            raise ValueError(
                f"This rank cannot join in a later Trainer call: the cohort has no result for the script's call "
                f"{self._call}, `{self._kind}`. Predictions are not kept, and every host must run the same script."
            )
        return lambda: self._take(outcome)

    def _stateful(self) -> list[Callback]:
        return self._callbacks.of("ModelCheckpoint", "EarlyStopping")

    def _take(self, outcome: Outcome) -> object:
        for callback in (each for each in self._stateful() if each.state_key in outcome.callbacks):
            callback.load_state_dict(outcome.callbacks[callback.state_key])
        connectors.show_outcome(self._trainer, outcome.metrics, *outcome.counters)
        if self._kind == "fit":
            module = self._trainer.lightning_module
            weights = bulk.get(self._cohort.link, _WEIGHTS.format(self._fit), last=False)
            module.load_state_dict(held.complete(weights, module)["state_dict"], strict=module.strict_loading)
            self._spreading.take(self._spreading.bring_here(outcome.files))
        return outcome.result
