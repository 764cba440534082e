"""Prepares a loaded checkpoint so that the fit goes on as if it had not been stopped."""

import logging
from dataclasses import dataclass, replace

from ...core.protocol.messages import Get, RunPlace
from ...engine.checkpoint import copies, values
from ...engine.checkpoint.types import FIT, RESTORED, RUN, Checkpoint, StateDict
from ...engine.progress import KEY
from ...rank import bulk
from ...rank.cohort import CohortHandle
from ...wire import files
from ...wire.states import restart_path
from ..lightning.callbacks import Callbacks
from . import restart, resuming, saving, top_k
from .restart import DATAMODULE, Boundary, Restart

# In a ModelCheckpoint's file: it was written in a boundary, whose restart record the coordinator has.
AT_BOUNDARY = "at_boundary"
log = logging.getLogger(__name__)


@dataclass
class Continuing:
    """Merges a restart record into a loaded checkpoint, and mends what its ModelCheckpoints remember.

    The checkpoint is the run's `own` if `--resume` chose it. It is `trusted` if any pickle in it may be loaded.
    """

    cohort: CohortHandle
    callbacks: Callbacks
    place: RunPlace
    own: bool
    trusted: bool

    def prepare(self, checkpoint: Checkpoint) -> None:
        """Put the checkpoint's restart record under its key, and the states in that under Lightning's keys."""
        record = self._record_of(checkpoint)
        if record is None and not self.own:
            return
        stored = checkpoint.get(KEY, {})
        run = stored.get(RUN) or self.place.run
        states = checkpoint.setdefault("callbacks", {})
        if record is not None:
            stored.update(record.progress)
            self._exchange_states(checkpoint, record)
        states.update(self.cohort.share("the ModelCheckpoints' states", lambda: self._mended(states, run)))
        self._move_savers(states)
        if record is not None:
            record.states.update(states)
            stored[restart.KEY] = record
        if RESTORED in stored:
            self._load_states(checkpoint.pop("callbacks"))
        replays = record is None or record.boundary is not None
        leftovers = top_k.Leftovers(
            self.callbacks, run, stored.get(FIT, self.place.fit), checkpoint["global_step"] + (not replays)
        )
        self.callbacks.leftovers = leftovers
        self.callbacks.keeps_resumed_file = not self.own

    def _record_of(self, checkpoint: Checkpoint) -> Restart | None:
        """The checkpoint's restart record, if there is one.

        A stop's file has it as a dict, and a recovery file as text. A ModelCheckpoint's file has none of its own, but
        the coordinator may have one for it.
        """
        stored = checkpoint.get(KEY, {})
        record = stored.get(restart.KEY)
        if isinstance(record, dict):
            return Restart.from_dict(record)
        if record:
            boundary = stored.get(resuming.BOUNDARY)
            recovered = Restart.from_text(record, trusted=self.trusted)
            return replace(recovered, boundary=boundary and Boundary(**boundary), progress={})
        if self.own and stored.get(AT_BOUNDARY):
            record = self.cohort.share("the restart record", lambda: self._fetch(checkpoint["global_step"]))
        return Restart.from_text(record, trusted=True) if record else None

    def _load_states(self, states: dict[str, StateDict]) -> None:
        """Load the callbacks' states directly, and not through Lightning.

        Lightning would call `on_load_checkpoint`, which would look in a recovery file for what the callback has saved.
        """
        for callback in self.callbacks.trainer.callbacks:
            if callback.state_key in states:
                callback.load_state_dict(values.copied(states[callback.state_key]))

    def _fetch(self, step: int) -> str:
        path = restart_path(self.place.states_dir, self.place.fit, step)
        try:
            with bulk.fetch(self.cohort.link, Get(str(path), copy=True)) as file:
                return file.read().decode()
        except bulk.TransferFailed:
            log.warning("flodl: %s is missing, so the callbacks that followed that save are not run again.", path)
            return ""

    def _exchange_states(self, checkpoint: Checkpoint, record: Restart) -> None:
        """Merge the record's states into the checkpoint. The record's win, and the checkpoint supplies the rest."""
        datamodule = getattr(self.callbacks.trainer, "datamodule", None)
        datamodule_key = type(datamodule).__qualname__
        for name, state in record.states.items():
            if name == DATAMODULE:
                checkpoint[datamodule_key] = state
            else:
                checkpoint["callbacks"][name] = state
        if datamodule is not None and datamodule_key in checkpoint:
            record.states[DATAMODULE] = checkpoint[datamodule_key]
        lacking = [name for name in record.too_large if name not in checkpoint["callbacks"] | record.states]
        if lacking and self.cohort.leads:
            log.warning("flodl: a recovery file has no room for the state of %s, which starts afresh.", lacking)

    def _mended(self, states: dict[str, StateDict], run: str) -> dict[str, StateDict]:
        """Square each ModelCheckpoint's state with the files that exist. This runs on rank 0, which has the files."""
        trainer = self.callbacks.trainer
        mended = {}
        for saver in self.callbacks.savers:
            state = states.get(saver.state_key)
            if not state or "best_model_path" not in state:
                continue
            if self.own:
                top_k.put_back(state, self.place.fit)
                state = top_k.in_folder(state, str(saver.dirpath), run)
            if saving.writes_files(trainer.strategy.checkpoint_io, self.callbacks.flavor):
                state = top_k.without_missing(state, saver.mode, self._fetch_copy)
            mended[saver.state_key] = state
        return mended

    def _fetch_copy(self, path: str) -> bool:
        """Fetch a missing checkpoint from the coordinator, and return whether that worked.

        Another host may have been rank 0's, and the launcher's host then has a copy.
        """
        local = files.local_path(path)
        try:
            if local is not None:
                copies.fetch(self.cohort.link, path, local)
        except OSError:
            return False
        return local is not None

    def _move_savers(self, states: dict[str, StateDict]) -> None:
        """Lightning forgets a saver's best files unless it has the folder that its state names."""
        for saver in self.callbacks.savers if self.own else ():
            saver.dirpath = states.get(saver.state_key, {}).get("dirpath") or saver.dirpath
