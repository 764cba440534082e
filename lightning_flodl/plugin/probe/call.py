"""Runs the script's own Trainer call under `probe`, with nothing written and no large model sent over a slow link."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from typing_extensions import override

from ...core.probe.findings import Findings
from ...engine.checkpoint.types import FilePath
from ...engine.lifecycle import devices
from ...engine.lifecycle.halting import Halting
from ...engine.probe import measuring
from ...engine.probe.measuring import Measured, Measuring
from ...engine.probe.scratch import scratch
from ...engine.progress import FitState
from ..call import Call, Setup
from ..lifecycle.saver import TrainerSaver
from ..lifecycle.trainer_session import TrainerSession
from ..lightning.types import Trainer
from ..patches.trainer import dry_run
from .cutting import Cutting
from .other_sizes import try_other_sizes
from .shrinking import Shrinking
from .sizing import Sizing
from .timing import Timing

_T = TypeVar("_T")


class ProbedCall(Call):
    """A Trainer call that makes a dry run. In a `fit` it measures the links and the ranks, and sends the findings."""

    def __init__(self, setup: Setup, trainer: Trainer, session: TrainerSession) -> None:
        settings = measuring.settings_for(setup.settings)
        super().__init__(replace(setup, settings=settings, run_dir=scratch()), trainer, session)
        self._measuring = Measuring(session, setup.settings, trainer.strategy.root_device)
        # It knows of nothing to save.
        self._halting = Halting(TrainerSaver(trainer, session), session, FitState(), self._job.target)
        self._fits = trainer.state.fn == "fit"
        self._timing: Timing | None = None
        self._has_own_pieces = False

    @override
    def run(self, function: Callable[[], _T]) -> _T:
        def run_dry() -> _T:
            dry_run.shorten(self._trainer, self._overrides)
            return function()

        return super().run(run_dry)

    @override
    def set_up_callbacks(self) -> None:
        super().set_up_callbacks()
        dry_run.mute_callbacks(self.callbacks, self._overrides)
        self._measuring.introduce_ranks()

    @override
    def _may_split_batches(self) -> bool:
        return True

    @override
    def moving_to_device(self, batch: object) -> None:
        if self._timing is not None:
            self._timing.shrinking.note(batch)

    @override
    def _open(self) -> None:
        try:
            super()._open()
        except devices.UnusableDevice as error:
            self._measuring.refuse_device(error)
            raise

    @override
    def set_up_model(self) -> None:
        module = self._trainer.lightning_module
        overrides = self._overrides
        measures = self._measuring
        if measures.given.pacing.ratios:  # The forecast uses them.
            self._check_devices(measures.given)
        if self._fits:
            measures.measure_links(module)
        else:  # The script may keep its predictions, so they are made as ever.
            measures.is_averaged = self._trainer.state.fn == "predict"
        if not measures.is_averaged:
            measures.keep_out_of_average(module)
            overrides.callback(measures.take_back_into_average, module)
        super().set_up_model()
        self._has_own_pieces = self._setup.state.micro_batch is not None
        if self._fitting and self._evaluation and self.data:
            state = self._setup.state
            cutting = Cutting(self.data, self.step_calls)
            shrinking = Shrinking(self.data.loop, state, self.micro, overrides)
            self._timing = Timing(self._fitting, self.data, self._cohort, state, cutting, shrinking)
            dry_run.hand_to(self._timing, self._trainer, self._setup.flavor, overrides)
            self.data.dealing.is_binding = False
            self._evaluation.is_skipped = True  # Its hooks are where scripts save.
            self.callbacks.shares_averages = measures.is_averaged

    @override
    def choose_checkpoint(self, path: FilePath | None) -> tuple[FilePath | None, bool]:
        """A probed `fit` loads no checkpoint: that would have to cross the links, and a step takes as long without."""
        return (None, False) if self._fits else super().choose_checkpoint(path)

    @override
    def log_dir(self, ask: Callable[[], str | None]) -> str | None:
        return scratch()

    @override
    def _finish(self, result: object) -> None:
        timing = self._timing
        if timing is not None and timing.clock is not None:
            sizing = Sizing(timing.clock.loop, self._cohort, self._setup.state.micro_batch)
            members = self._session.seat.view.members
            self._measuring.send(try_other_sizes(self._findings(timing), sizing, self._cohort, members))
        with self._job.ending():
            pass

    def _findings(self, timing: Timing) -> Findings:
        clock = timing.clock
        assert clock is not None and self.model is not None
        measures = self._measuring
        micro_batch = self._setup.state.micro_batch
        needs_pieces = micro_batch is not None and not self._has_own_pieces
        rank = replace(measures.own_rank(), micro_batch=micro_batch, needs_pieces=needs_pieces)
        sign = clock.dealing.sign or clock.dealing.seen
        own = Measured(rank, timing.trial.timed(), timing.loading_seconds, sign, timing.cutting.obstacle)
        work = timing.work(clock, measures.given.pacing.align_every)
        work = timing.reading.add_to(work, self._session.seat.view.members)
        findings = measures.findings(own, timing.trial, work, self.model)
        accumulate = clock.progress.accumulate
        batch_size = timing.shrinking.batch_size
        return replace(findings, step_samples=batch_size and batch_size * accumulate, accumulate=accumulate)
