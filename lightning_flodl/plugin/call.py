"""Runs one Trainer call on a rank: builds its parts, hands each what it uses, and sees the call through to its end."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.utils.data import DistributedSampler

from ..core.cohort import exit_codes
from ..core.options import OuterFactory, Settings
from ..core.protocol.messages import Logging
from ..core.training.phase import Caller, Phase
from ..engine import signature
from ..engine.checkpoint import stopping
from ..engine.checkpoint.reading import Loaded
from ..engine.checkpoint.types import Checkpoint, FilePath
from ..engine.lifecycle import devices
from ..engine.lifecycle.halting import Halting
from ..engine.lifecycle.handover import Handover
from ..engine.lifecycle.job import Job
from ..engine.lifecycle.journal import Journal
from ..engine.lifecycle.start_up import StartUp
from ..engine.loaders.dataloaders import Loader, raise_only_in_fetches
from ..engine.loaders.sampler import CohortSampler, sampler_seed
from ..engine.model.model import CohortModel
from ..engine.model.trained import Trained
from ..engine.overrides import Overrides
from ..engine.progress import FitState
from ..rank.cohort import NO_HOOK
from ..wire import files
from .checkpoint import identity, saving, top_k
from .checkpoint.continuing import Continuing
from .checkpoint.spreading import KeptFiles, Spreading, inherit
from .evaluate.evaluation import Evaluation
from .fit.fitting import Fitting
from .fit.slicing import Slicing
from .lifecycle.earlier import Earlier
from .lifecycle.joining import TrainerState
from .lifecycle.saver import TrainerSaver
from .lifecycle.trainer_session import TrainerSession
from .lightning import callers, connectors
from .lightning.callbacks import Callbacks
from .lightning.flavor import Flavor
from .lightning.loaders import wrapped_sampler
from .lightning.train_loop import TrainLoop
from .lightning.types import Callback, Trainer
from .loaders.data import TrainingData
from .patches.script.late_starts import LateStarts
from .patches.script.step_calls import StepCalls
from .patches.trainer import subclasses
from .patches.trainer.callbacks import adapt
from .patches.trainer.loggers import Loggers
from .patches.trainer.metric_sync import sync_metrics_with
from .patches.trainer.micro_batches import MicroBatches
from .patches.trainer.parts import FitParts, Parts
from .patches.trainer.trainer import save_as_lightning
from .sync.collectives import Collectives
from .sync.settings import of_setup

_T = TypeVar("_T")


@dataclass(frozen=True)
class Setup:
    """Holds the settings and the state that a strategy brings to each of its Trainer calls."""

    flavor: Flavor
    settings: Settings
    run_dir: str | None
    micro_batches: tuple[int | None, ...]
    outer: OuterFactory | None = None
    state: FitState = field(default_factory=FitState)


class Call:
    """Runs one `fit`, `validate`, `test` or `predict` on this rank, from its opening at the coordinator to its end.

    It is the `CallDriver` of our subclasses. `model` exists once the strategy is set up, and in a `fit` so does
    `data`.
    """

    def __init__(self, setup: Setup, trainer: Trainer, session: TrainerSession) -> None:
        self._setup = setup
        self._trainer = trainer
        self._session = session
        self._cohort = session.cohort
        self._overrides = Overrides()
        self._led = session.cohort.leads
        self._fitting: Fitting | None = None
        self._evaluation: Evaluation | None = None
        self._injected: CohortSampler | None = None
        self._log_dir: str | None = None
        self.arguments: Sequence[object] = ()
        self.model: CohortModel | None = None
        self.data: TrainingData | None = None
        self.loaded = Loaded()
        self.collectives = Collectives(session.cohort)
        self._start_up = StartUp(session)
        self.callbacks = Callbacks(trainer, setup.flavor, self._overrides)
        self.callbacks.adapt = self._adapt
        self._late_starts = LateStarts(trainer, self._overrides)
        self._late_starts.watch(trainer.lightning_module)
        self._loggers = Loggers(trainer, setup.flavor)
        self.micro = MicroBatches(trainer, setup.flavor)
        self.step_calls = StepCalls(trainer.lightning_module, self._overrides)
        self._slicing: Slicing | None = None
        self._outcome: Callable[[], object] | None = None
        # The run folder is written by a sidecar, which knows no remote file system.
        root = files.local_path(trainer.default_root_dir) or Path.cwd()
        folder = files.local_path(setup.run_dir) or root / "elche" / session.run
        self._job = Job(session, setup.settings, setup.state, getattr(trainer.state.fn, "value", ""), folder)
        self._journal = Journal(session.cohort)
        self._halting = Halting(TrainerSaver(trainer, session), session, setup.state, self._job.target)
        self._parts = Parts(self, setup.flavor, self.micro, self.step_calls)

    def run(self, function: Callable[[], _T]) -> _T:
        if (ended := self._session.ended) is not None:
            raise exit_codes.error_for(f"This rank is no longer in a cohort: {ended.text}", ended.reason)
        tuner_exit = self._setup.flavor.tuner_exit
        with self._overrides, self._halting.signals():
            try:
                self._open()
                with suppress(tuner_exit):
                    result = function()
                    self._finish(result)
                    return result
                self._finish(None)
            except BaseException as error:
                if (outcome := self._halting.end_with(error)) is error:
                    raise
                raise outcome from None
            finally:
                self._close()
        raise tuner_exit

    def set_up_callbacks(self) -> None:
        """By now the Trainer has the module's callbacks too, and none has run."""
        self.callbacks.adopt()

    def _adapt(self, callback: Callback) -> None:
        self._late_starts.watch(callback)
        adapt(callback, self.callbacks)

    def set_up_model(self) -> None:
        """Check that the ranks match, and give them rank 0's state."""
        trainer = self._trainer
        cohort = self._cohort
        session = self._session
        settings = self._setup.settings
        state = self._setup.state
        if self._job.is_passed_over:
            return
        state.basis = cohort.agree("the checkpoint's seeds", state.basis)
        fits = trainer.state.fn == "fit"
        connectors.make_numbers_plain(trainer)
        described = of_setup(trainer, settings, session.jobs)
        if self._setup.outer is not None:
            described["Averaging(outer)"] = "a function"
        trained = Trained(trainer.lightning_module, trainer.strategy.root_device, lambda: trainer.optimizers, fits)
        model = self.model = CohortModel(trained, cohort, settings, self._setup.outer, session.far_address)
        if fits or cohort.size > 1:
            described |= model.find_frozen(self.loaded.changed)
            self.loaded.check_frozen(model.module)
        signature.compare(cohort, described)
        session.has_resumed |= self._job.place.is_resumed or bool(fits and trainer.ckpt_path)
        described |= self._check_devices(settings)
        self._journal.watch(trainer.strategy.root_device)
        self._evaluation = Evaluation(self.callbacks, self.collectives, state, settings, self._journal)
        subclasses.for_evaluation(trainer, self._parts, self._evaluation, self._overrides)
        state.micro_batch = devices.micro_batch(self._setup.micro_batches, session)
        if self._may_split_batches():
            subclasses.for_pieces_and_slices(trainer, self._parts, self._overrides)
        if state.micro_batch is not None:
            self.micro.use(state.micro_batch, self._overrides)
        if fits:
            self._tell_of_loggers()
            data = self.data = TrainingData(TrainLoop(self.callbacks), cohort, state, settings)
            joinable = TrainerState(data, model, described)
            handover = Handover(joinable, model, self._start_up)
            self._fitting = Fitting(state, data, model, handover, joinable, self._journal, self._loggers)
            data.loop.before_step = model.starts.before_step
            subclasses.for_fit(trainer, self._parts, FitParts(self._fitting, data.loop, data), self._overrides)
            if settings.slices:
                self._slicing = Slicing(data, settings)
                self._slicing.take_over(self.collectives, self.step_calls)
        if not cohort.joining and (fits or cohort.size > 1):
            model.unify(None if fits else ())

    def _may_split_batches(self) -> bool:
        return self._setup.state.micro_batch is not None or self._setup.settings.slices

    def _open(self) -> None:
        trainer = self._trainer
        cohort = self._cohort
        setup = self._setup
        overrides = self._overrides
        cohort.watchers.append(self._on_new_view)
        devices.take(trainer.strategy.root_device, self._session)
        subclasses.for_any_call(trainer, self._parts, overrides)
        raise_only_in_fetches(overrides)
        sync_metrics_with(overrides, partial(self.collectives.pool, "a torchmetrics sync", Caller.METRIC))
        fits = trainer.state.fn == "fit"
        if fits:
            self._job.identity = identity.of_fit(trainer, setup.settings, self.arguments)
            self._spreading().undo_moves()
        if self._job.is_passed_over:
            self._outcome = self._earlier().in_place_of_loop()
        self._attend_start_up()
        self._job.open(rank_zero_info, is_folder_chosen=setup.run_dir is not None, sampler_seed=sampler_seed())
        if fits and cohort.leads and not cohort.joining and (save_path := setup.settings.resilience.save_path):
            # To a CheckpointIO of the user's own, a URL may mean anything.
            checks_urls = saving.is_stock(trainer.strategy.checkpoint_io, setup.flavor)
            stopping.check_writable(os.fspath(save_path), checks_urls=checks_urls)
        self._inherit_checkpoints()
        self._place_loggers()

    def _attend_start_up(self) -> None:
        """Call this before the call's first hook."""
        overrides = self._overrides
        overrides.callback(setattr, self._cohort, "running_hook", self._cohort.running_hook)
        self._cohort.running_hook = lambda: self._parts.loader_hook or callers.running_hook(self._trainer) or NO_HOOK
        overrides.callback(self._start_up.begin_next)  # A Tuner ends the call before its loop.
        self._start_up.begin()

    def _check_devices(self, settings: Settings) -> dict[str, str]:
        strategy = self._trainer.strategy
        return devices.check(strategy.root_device, getattr(strategy, "parallel_devices", ()), self._session, settings)

    def _place_loggers(self) -> None:
        """All ranks' loggers get rank 0's folders. In a fit that an earlier start has begun, those are the old ones."""
        cohort = self._cohort
        loggers = self._loggers
        place = self._job.place
        if place.continues:
            self.callbacks.spare_saved_config()
        if self._trainer.state.fn == "fit" and cohort.leads and not cohort.alone:
            loggers.return_to(place.loggers, place.run, place.fit)
            loggers.claim(place.run, place.fit)
            if not place.loggers:
                self._tell_of_loggers()
        loggers.use_folders(cohort.agree("the loggers' folders", loggers.folders()))

    def _tell_of_loggers(self) -> None:
        self._job.loggers = self._loggers.places()
        if self._cohort.leads and not self._cohort.alone:
            self._cohort.link.send(Logging(self._job.loggers))

    def _finish(self, result: object) -> None:
        if self._job.is_passed_over:
            return
        self._journal.update(at_once=True)
        # Once the ranks have met, one of them may end the run, and a wait for the coordinator would raise here too.
        summary = self._journal.summary() if self._fitting else ""
        with self._job.ending():
            self._leave_files(result)
        if summary:
            rank_zero_info(summary)

    def _leave_files(self, result: object) -> None:
        """Give every host the fit's best checkpoints, and leave the call's outcome for ranks that join later."""
        cohort = self._cohort
        self._inherit_checkpoints()
        spreading = self._spreading()
        kept: KeptFiles = {}
        fitting = self._fitting
        offer = partial(spreading.offer, remote=not self._session.local)
        apart = len(set(cohort.view.nodes)) > 1
        if fitting and apart:
            spreading.spread(kept := cohort.share("the best checkpoints", offer))
        elif not fitting:
            spreading.redo_moves()
        if cohort.leads and self._session.can_be_joined and self.model:
            self._earlier().record(result, offer() if fitting and not apart else kept, self.model.frozen.tensors())

    def _close(self) -> None:
        self._cohort.watchers.remove(self._on_new_view)
        self._setup.state.fall_back = None
        self._setup.state.validating = None
        if self.data is not None:
            self.data.close()
        if self.model is not None:
            self._setup.state.outer_state = self.model.outer_state()
            self.model.close()

    def _inherit_checkpoints(self) -> None:
        session = self._session
        if self._cohort.leads and not self._cohort.alone:
            inherit(self._cohort.link, self.callbacks, session.files.written, took_over=not session.led_at_first)

    def _spreading(self) -> Spreading:
        return Spreading(self._cohort, self.callbacks, self._session.files, self._job.folder / "checkpoints")

    def _earlier(self) -> Earlier:
        return Earlier(self._cohort, self.callbacks, self._spreading(), self._session.jobs, self._setup.state.number)

    def resumes_from(self, checkpoint: Checkpoint) -> bool:
        """Whether `--resume` may take this checkpoint. One that the script writes itself may hold other weights."""
        whole = self._setup.state.fall_back is not None and "optimizer_states" in checkpoint
        return whole and self.callbacks.saving

    def run_loop(self, stock: Callable[[], object]) -> object:
        """Run what comes between the call's set-up and its teardown."""
        return self._start_up.run_loop(self._outcome or stock, trains=self._trainer.state.fn == "fit")

    def moving_to_device(self, batch: object) -> None:
        """The strategy shows each batch or piece here. Only a probe looks at it."""

    def scaled_loss(self, loss: Tensor) -> Tensor:
        return loss if self._slicing is None else self._slicing.scaled(loss)

    def on_requeue(self) -> None:
        self._halting.on_requeue()

    def log_dir(self, ask: Callable[[], str | None]) -> str | None:
        if self._log_dir is None or self._setup.state.fall_back is None:
            self._log_dir = self.collectives.log_dir(ask)
        return self._log_dir

    def save(self, request: connectors.SaveRequest) -> None:
        if not (self._fitting and self._fitting.epoch and self._fitting.epoch.takes(request)):
            together = self._cohort.meets("save_checkpoint", Caller.SAVE)
            with self._journal.doing("checkpoint"), self._cohort.during(Phase.TOGETHER if together else Phase.ALONE):
                save_as_lightning(self._trainer, request)

    def choose_checkpoint(self, path: FilePath | None) -> tuple[FilePath | None, bool]:
        """Hosts may resolve "last" differently, or not at all. A joining rank gets its state from the cohort."""
        if self._cohort.joining:
            return None, False
        name = os.fspath(path) if isinstance(path, str | os.PathLike) else None  # An open file has none.
        resumed = self._cohort.share("the state to resume", partial(self._job.fetch_state, self._overrides))
        chosen = resumed or self._cohort.share("the checkpoint's path", lambda: name)
        self._job.resume = ""
        is_own = self._setup.state.is_own = bool(resumed)
        if self._job.place.continues and not is_own and self._fitting is None:
            self._start_over()
        return path if chosen == name else chosen, is_own

    def _start_over(self) -> None:
        """Prepare to run this fit from its beginning: an earlier start has begun it, but has left no state of it."""
        place = self._job.place
        self.callbacks.leftovers = top_k.Leftovers(self.callbacks, place.run, place.fit, 0)
        if self._cohort.leads:
            self._loggers.go_back_to(0, self._overrides)

    def continue_from(self, checkpoint: Checkpoint, *, trusted: bool) -> None:
        own = self._setup.state.is_own
        Continuing(self._cohort, self.callbacks, self._job.place, own=own, trusted=trusted).prepare(checkpoint)

    def data_prepared(self) -> None:
        self._cohort.meet("after prepare_data")

    def wrap_sampler(self, injected: DistributedSampler[int], loader: Loader, training: bool) -> Iterable[int]:
        pads = not self._trainer.predicting
        sampler = CohortSampler(injected, self._setup.state.basis, pads=pads, user_sampler=wrapped_sampler(injected))
        if training and self.data is not None:
            self.data.shard(sampler, loader)
            self._injected = sampler
        return sampler

    def training_loader_prepared(self, loader: Loader) -> Loader:
        """Hand a prepared training loader to `data`, with the sampler that was put into it.

        A batch sampler that plans once need not keep its sampler, so we cannot find the sampler in the loader.
        """
        injected = self._injected
        self._injected = None
        return loader if self.data is None else self.data.prepared(loader, injected)

    def _on_new_view(self) -> None:
        if self._cohort.leads and not self._led:
            self._loggers.take_over()
            if self._setup.state.progress is not None and not self._cohort.alone:
                self.callbacks.start_bars()
            self._late_starts.catch_up(has_trained=self._setup.state.fall_back is not None)
        self._led = self._cohort.leads
