"""How a rank joins a running cohort: it starts up alone, and gets the rest from rank 0 between two windows."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..core.protocol.messages import Describe
from .data import Extent
from .internals import connectors
from .progress import Progress
from .sources import Dealt

if TYPE_CHECKING:
    from .epoch import Epoch
    from .run import Run

_KEY = "the state for joining ranks"


@dataclass(frozen=True)
class _State:
    checkpoint: dict[str, Any]
    progress: Progress
    extent: Extent
    trainable: dict[str, bool]
    callbacks: Any
    reloaded_epoch: float
    should_stop: bool
    logged: int
    val_check_batch: Any


class Handover:
    def __init__(self, run: Run) -> None:
        self._run = run

    def describe(self) -> None:
        """Tell the coordinator what a joining rank must match. It admits none before this."""
        run, cohort = self._run, self._run.cohort
        cohort.remembering = False
        speaks = cohort.share("who describes the run", lambda: cohort.member) == cohort.member
        if speaks:
            broadcasts = b"" if cohort.joining else pickle.dumps(cohort.remembered)
            cohort.link.send(Describe(run.signature | run.data.signature, broadcasts))

    def admit(self, epoch: Epoch) -> None:
        """Let go of the ranks that are leaving, and take in those that are ready."""
        cohort = self._run.cohort
        cohort.exchange("the start of a segment", None, admit=True)
        if not cohort.fresh:
            return

        def publish() -> None:
            buffer = io.BytesIO()
            torch.save(self._state(epoch), buffer)
            cohort.link.store("set", _KEY, buffer.getvalue())

        cohort.share("the handover", publish)
        self._settle()

    def join(self) -> tuple[Progress, Extent]:
        run, cohort, trainer = self._run, self._run.cohort, self._run.trainer
        self.describe()
        cohort.await_admission()
        cohort.share("the handover", lambda: None)
        published = cohort.link.store("get", _KEY) or b""
        # This came from an authenticated rank of the same run.
        state: _State = torch.load(io.BytesIO(published), map_location="cpu", weights_only=False)
        cohort.isolated = True  # What follows runs hooks and loaders that the others have long been through.
        progress = state.progress
        run.loop.set_epoch(progress.epoch, within=True)
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad_(state.trainable.get(name, parameter.requires_grad))
        connectors.restore(trainer, state.checkpoint, run.callbacks.restore_param_groups)
        run.callbacks.load_unsaved_state(state.callbacks)
        run.callbacks.catch_up_on_epoch()
        if trainer.reload_dataloaders_every_n_epochs:
            run.loop.drop_data()
            trainer.fit_loop.setup_data()
        run.loop.reloaded_epoch, run.loop.logged = state.reloaded_epoch, state.logged
        trainer.should_stop, trainer.val_check_batch = state.should_stop, state.val_check_batch
        trainer.accumulate_grad_batches = progress.accumulate
        run.data.open(progress, resumed=True, joining=True)
        run.evaluation.forget_shards()
        cohort.isolated = False
        self._settle()
        return progress, state.extent

    def _state(self, epoch: Epoch) -> _State:
        run, trainer = self._run, self._run.trainer
        return _State(
            connectors.dump(trainer),
            epoch.progress,
            epoch.clock.extent,
            {name: parameter.requires_grad for name, parameter in trainer.lightning_module.named_parameters()},
            run.callbacks.unsaved_state(),
            run.loop.reloaded_epoch,
            trainer.should_stop,
            run.loop.logged,
            trainer.val_check_batch,
        )

    def _settle(self) -> None:
        """Every rank, old and new, runs this."""
        run, cohort = self._run, self._run.cohort
        if isinstance(run.data.source, Dealt):
            run.data.agree_on_list(run.data.source)
        run.evaluation.agree_on_lockstep()
        run.unify()
        cohort.fresh = ()
        if cohort.leads:
            cohort.link.store("set", _KEY)
