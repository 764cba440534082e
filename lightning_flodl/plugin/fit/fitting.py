"""Runs the epochs of one `fit`, and decides where each begins: afresh, from a checkpoint or in a running cohort."""

import warnings
from dataclasses import replace
from functools import partial

from torch import Tensor

from ...engine import signature
from ...engine.checkpoint.types import Checkpoint, StateDict
from ...engine.lifecycle.handover import Handover
from ...engine.lifecycle.journal import Journal
from ...engine.loaders import account, description
from ...engine.model.model import CohortModel
from ...engine.progress import KEY, FitState, Progress
from ..checkpoint import restart, resuming
from ..checkpoint.restart import Restart
from ..checkpoint.schedule import Schedule
from ..clock.clock import TrainerClock
from ..clock.clockwork import Clockwork
from ..clock.stops import steps_between_validations
from ..lifecycle.joining import TrainerState
from ..loaders.data import TrainingData
from ..patches.trainer.loggers import Loggers
from .epoch import TrainerEpoch, agree_on_stopping
from .epoch_start import EpochStart
from .reporting import Reporting
from .restarts import Restarts


class Fitting:
    """Runs one `fit` on a rank: Lightning's fit loop calls it to restore a checkpoint and to run each epoch.

    It is the `Driver` of `lightning.train_loop`.
    """

    def __init__(
        self,
        state: FitState,
        data: TrainingData,
        model: CohortModel,
        handover: Handover,
        joinable: TrainerState,
        journal: Journal,
        loggers: Loggers,
    ) -> None:
        self.epoch: TrainerEpoch | None = None
        self._restarts = Restarts(state, model, data.loop)
        self.reporting = Reporting(data.loop, model.reducer.cohort, journal, self._restarts.averaged)
        self._state = state
        self._data = data
        self._model = model
        self.handover = handover
        self._joinable = joinable
        self._journal = journal
        self._loggers = loggers
        self._loop = data.loop
        self._trainer = data.loop.trainer
        self._cohort = model.reducer.cohort
        self._resume: Progress | None = None
        self._earlier: Progress | None = None
        self._replay: Schedule | None = None
        self._record: Restart | None = None
        self._is_entering = False
        self._loaded_states: dict[str, StateDict] = {}
        self._epoch_start = EpochStart(data.loop)
        self.loading_model = self._epoch_start.loading_model
        self._clockwork = Clockwork(data.loop, data.dealing, joinable.schedulers)
        self.data_loaded = data.loaded
        self.agree_on_stopping = partial(agree_on_stopping, self._trainer, self._cohort)

    def restored(self, checkpoint: Checkpoint) -> None:
        loop = self._loop
        stored = checkpoint.get(KEY, {})
        epoch, self._resume = resuming.position(checkpoint, Progress(**vars(self._state.basis)))
        self._earlier = Progress.from_dict(stored) if stored else None
        self._data.dealing.agree([self._earlier.sign if self._earlier else ""])
        self._replay = stored.get(resuming.REPLAY)
        self._record = stored.get(restart.KEY)
        self._loaded_states = checkpoint.get("callbacks", {})
        if self._record is not None and self._earlier is not None:
            self._resume = None if self._is_over(self._record, self._earlier, checkpoint) else self._earlier
            epoch = self._earlier.epoch + (self._resume is None)
            self._is_entering = True
            # The run has had its sanity check, and the callbacks have counted it.
            loop.skips_sanity_check = True
        if self._state.is_own and self._earlier is not None and self._cohort.leads:
            self._loggers.go_back_to(self._earlier.logged_step, loop.callbacks.overrides)
        self._state.progress = self._resume if stored and self._resume else self._earlier
        self._model.load_outer_state(stored)
        loop.set_epoch(epoch, within=self._resume is not None)
        self._data.rank_streams.restore(self._earlier or Progress(**vars(self._state.basis)))
        if self._resume is not None:
            self._data.load_as_for(self._resume)
        if self._replay:
            loop.set_steps(0, checkpoint["global_step"])
        elif self._resume is None and self._earlier:
            loop.logged = max(loop.logged, self._earlier.logged_step)

    def _is_over(self, record: Restart, progress: Progress, checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint's epoch is over. One that a limit has ended goes on if the limit has been raised."""
        at_max_steps = 0 <= self._trainer.max_steps <= checkpoint["global_step"]
        return record.closed and bool(progress.finished or at_max_steps or record.verdicts[0].get("should_stop"))

    def has_hooks_left(self) -> bool:
        """A resumed fit may be at its limit already, and still owe its last boundary and `on_train_end`."""
        most = self._trainer.max_epochs
        is_past_last_epoch = most is not None and 0 <= most <= self._trainer.current_epoch
        return self._is_entering and (self._record is not None or not is_past_last_epoch)

    def train_started(self) -> None:
        """Put back the state of a resumed fit, now that `on_train_start` has run.

        On a resume, the hooks that start a fit and its epoch run a second time, and must not count twice.
        """
        record = self._record
        self._record = None
        states = self._loaded_states
        self._loaded_states = {}
        callbacks = self._loop.callbacks
        own = self._restarts.own
        filled = own.filled_lists()
        if not self._cohort.joining:
            self._clockwork.schedulers.search()
        if record is not None:
            record.apply(callbacks)
            self._restarts.boundary = record.boundary
            self._is_entering = self._resume is not None
        if (record is not None or self._state.is_own) and self._start_epoch_again():
            if record is not None:
                record.apply(callbacks)
            else:
                restart.load_states(callbacks, states)
        if record is not None:
            own.give_back(record.epoch_so_far, filled)
        self.agree_on_stopping()

    def _start_epoch_again(self) -> bool:
        """Run the start hooks of the checkpoint's epoch again if that is needed, and return whether they ran.

        It is needed if the fit resumes within the epoch. It is also needed if no epoch is left, since `on_train_end`
        may use what the last epoch's start has set.
        """
        if self._resume is not None:
            self._epoch_start.run_again()
            return True
        if self._earlier is None or not self._loop.fit.done:
            return False
        next_epoch = self._trainer.current_epoch
        self._loop.set_epoch(self._earlier.epoch, within=True)
        self._epoch_start.run_again()
        self._loop.set_epoch(next_epoch, within=False)
        return True

    def epoch_ended(self) -> None:
        """Agree on stopping and close the epoch's last boundary. This runs after the epoch's last hook."""
        restarts = self._restarts
        own = (self._trainer.should_stop, restarts.own.take())
        ranks = self._cohort.exchange("what the epoch's last hooks have left", own, regroup=True).values()
        self._trainer.should_stop = any(should_stop for should_stop, _ in ranks)
        restarts.epoch_so_far = [so_far for _, so_far in ranks]
        restarts.leave_boundary(closes_epoch=True)
        with restarts.standing_still():
            self._cohort.meet("at an epoch's end", regroup=True, may_stop=True)

    def fall_back(self) -> None:
        """Bring the Trainer to the state that a stop saves."""
        if self._restarts.roll_back():
            return
        if self.epoch is not None:
            self.epoch.fall_back()
        self._restarts.keep_as_it_is()

    def resumes_in_epoch(self) -> bool:
        """Whether the fit begins within an epoch. If so, Lightning skips `on_train_epoch_start`, and we run it.

        That goes for a joining rank too, which must first learn the epoch.
        """
        return self._resume is not None or self._cohort.joining

    def epoch_begins(self) -> None:
        self._data.reshard()
        if self._state.fall_back is not None:
            self.handover.remember_anew()

    def agree_on_monitor(self, value: Tensor | None) -> Tensor | float | None:
        ranks = self._cohort.exchange("the monitored value", None if value is None else float(value)).values()
        agreed = next((each for each in ranks if each is not None), None)
        return value.new_tensor(agreed) if value is not None and agreed is not None else agreed

    def run_epoch(self) -> None:
        if joining := self._cohort.joining:
            with self.handover.joining() as arrival:
                self._joinable.catch_up(arrival, self.handover.get_model)
            progress = arrival.progress
            extent = arrival.extent
        else:
            resumed = self._resume
            self._resume = None
            progress = self._take_up(resumed) if resumed is not None else self._fresh()
            extent = self._data.open(progress, resumed=resumed is not None)
            progress.sign = self._data.dealing.sign
            self._clockwork.schedulers.search()
            if self._state.fall_back is None:
                self._data.dealing.check_start(progress.nominal)
                signature.compare(self._cohort, signature.of_optimizers(self._trainer.optimizers, self._model.settings))
                self._check_earlier_dataset(progress)
                self.handover.describe()
                account.announce(self._data.source, self._data.dealing, self._cohort, self._model.settings)
            self._cohort.remembering = False
        assert self._data.source is not None
        clock = TrainerClock(self._clockwork, progress, extent)
        if self._replay:
            self._replay.restore(clock)
            self._replay = None
        if self._state.fall_back is None and self._trainer.enable_validation:
            self._journal.will_validate(steps_between_validations(clock))
        self._restarts.begin_epoch(clock)
        epoch = self.epoch = TrainerEpoch(self._state, self._data.source, self._model, self.reporting, self._restarts)
        self._state.progress = progress
        self._state.fall_back = self.fall_back
        was_entering = self._is_entering
        self._is_entering = False
        if not joining:
            with self._restarts.standing_still():
                if was_entering:
                    self._restarts.share_epoch_so_far()
                self._model.unify_trained()
        count = account.counter(self._data.source, progress, self._cohort, self._data.lengths)
        epoch.run(partial(self.handover.admit, progress, extent), admitted=joining)
        if self._cohort.leads:
            self._cohort.link.send(count())
        self._earlier = progress
        self.epoch = None

    def _fresh(self) -> Progress:
        trainer = self._trainer
        earlier = self._earlier
        progress = Progress(**vars(self._state.basis), epoch=trainer.current_epoch, first_step=trainer.global_step)
        progress.first_batch = vars(self._loop.epochs.batch_progress.total)["processed"]
        progress.first_logged = self._loop.logged
        progress.accumulate = int(trainer.accumulate_grad_batches)
        if earlier is None:
            return progress
        progress = replace(progress, window=earlier.window, costs=earlier.costs)
        return replace(progress, rate=earlier.rate, hand_accumulation=earlier.hand_accumulation)

    def _take_up(self, progress: Progress) -> Progress:
        self._loop.callbacks.catch_up_on_epoch()
        if not progress.accumulate:
            resuming.adopt_ddp_position(progress, self._trainer)
        self._trainer.accumulate_grad_batches = progress.accumulate
        return progress

    def _check_earlier_dataset(self, progress: Progress) -> None:
        changes = description.changes(self._earlier, progress.dataset) if self._earlier else []
        if changes and self._state.is_own and not self._data.reloads:
            raise ValueError(
                f"The state that `--resume` found was trained on another dataset: {'; '.join(changes)}. If the script "
                "now skips earlier fits, or the change is meant, pass that file as ckpt_path, and leave out --resume."
            )
        if changes and self._cohort.leads and not self._data.reloads:
            warnings.warn(
                f"The checkpoint was trained on another dataset: {'; '.join(changes)}. "
                "Its epoch was complete, so training goes on with the new one.",
                stacklevel=2,
            )
