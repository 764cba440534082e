"""The epochs of one `fit`: where each begins, be that afresh, from a checkpoint or in a running cohort."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from . import resuming
from .epoch import Epoch
from .progress import KEY, Progress

if TYPE_CHECKING:
    from .run import Run


class Fitting:
    """The driver of `internals.train_loop`."""

    def __init__(self, run: Run) -> None:
        self.epoch: Epoch | None = None
        self._run = run
        self._resume: Progress | None = None
        self._earlier: Progress | None = None
        self._replay = self._described = False

    def restored(self, checkpoint: dict[str, Any]) -> None:
        run, stored = self._run, checkpoint.get(KEY, {})
        epoch, self._resume = resuming.position(checkpoint, Progress(run.nominal, run.seed, run.sampler_seed))
        self._earlier = Progress.from_dict(stored) if stored else None
        self._replay = stored.get(resuming.REPLAY, False)
        run.strategy.progress = self._resume if stored and self._resume else self._earlier
        run.model.loaded_momentum = stored.get(resuming.MOMENTUM)
        run.loop.set_epoch(epoch, within=self._resume is not None)
        if self._replay:
            run.loop.set_global_step(checkpoint["global_step"])
        elif self._resume is None:
            run.loop.logged = max(run.loop.logged, self._logged_after_epoch())

    def _logged_after_epoch(self) -> int:
        return self._earlier.first_logged + self._earlier.tick if self._earlier else 0

    def resumes_in_epoch(self) -> bool:
        return self._resume is not None

    def data_loaded(self) -> None:
        self._run.data.loaded()

    def epoch_begins(self) -> None:
        self._run.data.reshard_streams()

    def agree_on_stopping(self) -> None:
        self._run.agree_on_stopping()

    def agree_on_monitor(self, value: Any) -> Any:
        values = self._run.cohort.exchange("a scheduler's metric", None if value is None else float(value)).values()
        agreed = next((each for each in values if each is not None), None)
        return value.new_tensor(agreed) if value is not None and agreed is not None else agreed

    def run_epoch(self, fetcher: Any) -> None:
        run, joining = self._run, self._run.cohort.joining
        run.loop.begin_epoch()
        if joining:
            progress, extent = run.handover.join()
            self._described = True
        else:
            resumed, self._resume = self._resume, None
            progress = self._take_up(resumed) if resumed is not None else self._fresh()
            extent = run.data.open(progress, resumed=resumed is not None)
            self._check_earlier_dataset(progress)
            if not self._described:
                run.handover.describe()
                self._described = True
            run.unify()
        run.strategy.progress, run.steps_began = progress, True
        self.epoch = Epoch(run, progress, extent)
        if self._replay:
            self._replay_schedulers(progress)
        if joining:
            self.epoch.clock.present()
        self.epoch.run(admitted=joining)
        self._earlier, self.epoch = progress, None

    def _fresh(self) -> Progress:
        run, trainer, earlier = self._run, self._run.trainer, self._earlier
        return Progress(
            nominal=run.nominal,
            seed=run.seed,
            sampler_seed=run.sampler_seed,
            epoch=trainer.current_epoch,
            first_step=trainer.global_step,
            first_batch=run.loop.total_batches,
            first_logged=run.loop.logged,
            accumulate=trainer.accumulate_grad_batches,
            window=earlier.window if earlier else 0,
            costs=earlier.costs if earlier else (),
        )

    def _take_up(self, progress: Progress) -> Progress:
        run, trainer = self._run, self._run.trainer
        run.callbacks.catch_up_on_epoch()
        if not progress.accumulate:
            automatic = trainer.lightning_module.automatic_optimization
            resuming.adopt_ddp_position(
                progress, trainer.accumulate_grad_batches, trainer.num_training_batches, automatic=automatic
            )
        trainer.accumulate_grad_batches = progress.accumulate
        return progress

    def _check_earlier_dataset(self, progress: Progress) -> None:
        earlier, run = self._earlier, self._run
        changed = earlier is not None and earlier.dataset != progress.dataset and not self._described
        if changed and earlier is not None and run.cohort.leads and not run.trainer.reload_dataloaders_every_n_epochs:
            warnings.warn(
                f"The checkpoint was trained on another dataset: {earlier.dataset}, and now {progress.dataset}. "
                "Its epoch was complete, so training goes on with the new one.",
                stacklevel=2,
            )

    def _replay_schedulers(self, progress: Progress) -> None:
        self._replay = False
        for config in self._run.trainer.lr_scheduler_configs:
            steps = progress.first_logged + progress.tick if config.interval == "step" else progress.epoch
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(0 if config.reduce_on_plateau else steps // config.frequency):
                    config.scheduler.step()
