"""Begins each call of `train` in a block: afresh, from a saved state, or in a cohort that is running."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from ..core.cohort import fits
from ..core.options import OuterFactory, Settings
from ..core.protocol.messages import Struct
from ..core.training.phase import Phase
from ..engine import signature
from ..engine.checkpoint.types import StateDict
from ..engine.dealing import Dealing
from ..engine.lifecycle import devices
from ..engine.lifecycle.handover import Arrival, Handover
from ..engine.lifecycle.job import Job
from ..engine.lifecycle.journal import Journal
from ..engine.lifecycle.session import Session
from ..engine.lifecycle.start_up import StartUp
from ..engine.loaders import description, own_sampler
from ..engine.loaders.sampler import sampler_seed
from ..engine.model.model import CohortModel
from ..engine.model.moments import Moments
from ..engine.model.trained import Trained
from ..engine.probe.measuring import Measuring
from ..engine.progress import FitState
from ..rank.cohort import NO_HOOK
from . import probing, seeds
from .checkpoints import Saved
from .data import TrainingData
from .objects import Objects
from .optimizer_steps import OptimizerSteps
from .position import Position, Request
from .span import Span
from .stepping import Stepping
from .training import Parts, Training

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """Holds what a block has set up for its calls. `neighbours` are the devices of this host's ranks."""

    session: Session
    job: Job
    settings: Settings
    outer: OuterFactory | None
    device: torch.device
    neighbours: Sequence[torch.device]
    state: FitState
    journal: Journal
    start_up: StartUp
    measures: Measuring | None
    say: Callable[[str], None]


@dataclass(frozen=True)
class Feed:
    """Holds the `data` of one call, and a function to `convert` each batch.

    A sampler that shards and does not shuffle is a sign for equal steps, if it `is_scripts_own`.
    """

    data: object
    convert: Callable[[object], object] = lambda batch: batch
    is_scripts_own: bool = True


class Handed(Struct):
    """Holds what a joining rank gets beside the model and the moments."""

    position: Position
    request: Request
    rest: StateDict
    others: list[StateDict]


class Calls:
    """Follows a script through its calls of `train`, and is the `Joinable` of `engine.lifecycle.handover`.

    `training` is the latest call that has had its turn. A script that goes on from a `saved` state, or joins, passes
    over the calls that the cohort has finished. `parts` exist from the first call on.
    """

    def __init__(self, around: Surroundings, resources: ExitStack) -> None:
        self.around = around
        self.objects = Objects(around.device)
        self.training: Training | None = None
        self.parts: Parts | None = None
        self.saved: Saved | None = None
        self.after_meeting: Callable[[tuple[int, ...]], None] = lambda _: None
        self._cohort = cohort = around.session.cohort
        self._optimizers = OptimizerSteps(self.objects, resources)
        self._dealing = Dealing(around.settings, cohort, around.say)
        self._count = 0
        self._signature: dict[str, str] = {}
        self._setup: dict[str, str] = {}
        self._arrival: Arrival | None = None
        self._joining = resources.enter_context(ExitStack())
        resources.callback(self._close)
        cohort.before_collective = self._before_collective
        cohort.running_hook = self._whereabouts

    @property
    def has_begun(self) -> bool:
        return self._count > 0

    @property
    def is_catching_up(self) -> bool:
        """Whether the script runs code that the cohort has been through already, on its way to a resume or a join."""
        if self.training is not None:
            return self.training.repeats_start
        return self._cohort.joining or (self.saved is not None and (self.around.state.is_own or self.has_begun))

    @property
    def is_in_span(self) -> bool:
        return self.training is not None and self.training.is_running

    def spans(self, feed: Feed, request: Request) -> Generator[Span, None, None]:
        self.end_training()
        self.objects.check()
        self._count += 1
        parts = self.parts or self._set_up()
        if self._count < self._awaited_call(parts):
            return
        spans = (training := self._begin(parts, feed, request)).spans(feed.convert)
        if (measures := self.around.measures) is not None:
            spans = probing.timed(spans, training, parts.model, measures, self.around.session, self.around.job)
        yield from spans

    def end_training(self) -> None:
        """End a call that the script has not run to its end."""
        if self.training is not None and not self.training.is_over:
            self.training.leave()

    def finish(self) -> None:
        self.end_training()
        if self._cohort.joining:
            raise ValueError("This rank cannot join: its script has ended before the call of train() that is running.")
        if self.saved is not None and (self.has_begun or self.around.state.is_own):
            raise ValueError(
                f"{self.saved.path} is from a later call of train() than the {self._count} that this script makes, so "
                "nothing was trained. To start from its weights only, load them with torch.load."
            )

    def stop_stepping(self) -> None:
        if self.training is not None:
            self.training.has_left = False
            self.training.close()

    def signature(self) -> dict[str, str]:
        return self._signature

    def take_early(self) -> list[Moments]:
        return self.objects.moments()

    def take_rest(self) -> Handed:
        assert self.training is not None
        others = [each.state_dict() for each in self.objects.others]
        return Handed(self.training.position, self.training.request, self.objects.rest(), others)

    def agree_on_data(self) -> None:
        assert self.training is not None
        self.training.data.agree_on_list()

    def _set_up(self) -> Parts:
        """Check that the ranks match, at the script's first call."""
        around = self.around
        objects = self.objects
        settings = around.settings
        self._setup = signature.of_module(objects.modules) | signature.of_optimizers(objects.optimizers, settings)
        if self.saved is not None and around.state.is_own:
            self._check_same_script(self.saved)
        if around.measures is not None:
            probing.prepare(around.measures, objects.modules)
        trained = Trained(objects.modules, around.device, lambda: objects.optimizers)
        model = CohortModel(trained, self._cohort, settings, around.outer, around.session.far_address)
        self._optimizers.model = model
        handover = Handover(self, model, around.start_up)
        self.parts = Parts(objects, model, around.state, handover, around.journal, self.after_meeting, self._fall_back)
        described = signature.of_settings(settings) | signature.of_module(objects.modules) | signature.of_code()
        described |= {f"the number of {kind} in setup": str(count) for kind, count in objects.counts().items()}
        described |= {"Averaging(outer)": "a function"} if around.outer is not None else {}
        described |= model.find_frozen(())
        signature.compare(self._cohort, described | self._setup)
        self._signature = described | devices.check(around.device, around.neighbours, around.session, settings)
        return self.parts

    def _check_same_script(self, saved: Saved) -> None:
        stored = saved.position.setup if saved.position else {}
        if other := fits.differing(stored, self._setup):
            raise ValueError(
                f"The state that `--resume` found is of other training: {other[0]} was {stored.get(other[0])}, and is "
                f"{self._setup.get(other[0])}. If the change is meant, leave out --resume, and pass {saved.path} to "
                "cohort.load()."
            )

    def _awaited_call(self, parts: Parts) -> int:
        """The number of the call at which training goes on. The script's code before it sees the latest state."""
        if self._cohort.joining:
            self._arrival = self._arrival or self._joining.enter_context(parts.handover.joining())
            handed: Handed = self._arrival.rest
            return handed.position.call
        if (saved := self.saved) is None or saved.position is None:
            return self._count
        if self._count == 1 < saved.position.call and saved.recovered is None:
            saved.load_modules(self.objects)
            self.objects.load_dicts(saved.rest["dicts"])
        return saved.position.call

    def _begin(self, parts: Parts, feed: Feed, request: Request) -> Training:
        if self._arrival is not None:
            training = self._join(self._arrival, parts, feed, request)
        else:
            signature.compare(self._cohort, {f"train({name})": str(value) for name, value in asdict(request).items()})
            is_first = self.training is None
            parts.handover.remember_anew()
            begin = partial(self._resume, self.saved) if self.saved else self._start
            training = begin(parts, feed, request)
            if is_first:
                parts.model.unify_trained()
                parts.handover.describe()
        if (progress := training.progress) is not None:  # The call goes on from a saved state, or from the cohort's.
            seeds.move_on(progress.step)
        self.saved = None
        self._arrival = None
        return training

    def _start(self, parts: Parts, feed: Feed, request: Request) -> Training:
        state = self.around.state
        position = Position(self._count, 0, 0, setup=self._setup)
        if (earlier := state.progress) is None:  # The script may have set its seeds inside the block.
            own = replace(state.basis, seed=torch.initial_seed() % 2**32, sampler_seed=sampler_seed())
            state.basis = self._cohort.agree("the seeds of train()", own)
        else:
            position.first_epoch = earlier.epoch + 1
            position.first_step = earlier.step
        for schedule in self.objects.schedules:
            schedule.begin_training(position.first_step)
        return self._make_training(parts, feed, request, position)

    def _resume(self, saved: Saved, parts: Parts, feed: Feed, request: Request) -> Training:
        assert saved.position is not None
        progress = saved.progress
        if self.around.state.is_own or self._count > 1:
            saved.load_into(self.objects)
        parts.model.frozen.keep(())
        parts.model.find_frozen(saved.loaded.changed)
        saved.loaded.check_frozen(self.objects.modules)
        parts.model.load_outer_state(saved.stored)
        for schedule, step in zip(self.objects.schedules, saved.rest["moved_to"], strict=False):
            schedule.moved_to = step
        self._dealing.agree([progress.sign])
        training = self._make_training(parts, feed, request, replace(saved.position, setup=self._setup))
        self._dealing.check_start(progress.nominal)
        if self.around.state.is_own and (changes := description.changes(progress, training.data.signature)):
            raise ValueError(
                f"The state that `--resume` found was trained on other data: {'; '.join(changes)}. If the change is "
                f"meant, leave out --resume, and pass {saved.path} to cohort.load()."
            )
        if progress.accumulate != request.accumulate and not progress.finished:
            raise ValueError(
                f"{saved.path} stands in the middle of an epoch with accumulate={progress.accumulate}, and this call "
                f"has {request.accumulate}. Keep the number, or resume from an epoch's end."
            )
        training.take_up(progress, training.data.open(progress, resumed=True))
        if saved.position.is_over and saved.position.is_at_limit(request, progress) and self._cohort.leads:
            log.warning("flodl: %s has reached the end of this call of train(), which has nothing to do.", saved.path)
        return training

    def _join(self, arrival: Arrival, parts: Parts, feed: Feed, request: Request) -> Training:
        handed: Handed = arrival.rest
        progress = arrival.progress
        if handed.request != request:
            raise ValueError(f"This rank cannot join: the cohort trains with {handed.request}, and it has {request}.")
        self.around.state.basis = progress.basis
        self.objects.load_others(handed.others)
        self.objects.load_rest(handed.rest, arrival.early)
        parts.handover.get_model()
        training = self._make_training(parts, feed, request, handed.position)
        training.data.join(progress)
        training.take_up(progress, arrival.extent)
        training.joining = self._joining
        return training

    def _make_training(self, parts: Parts, feed: Feed, request: Request, position: Position) -> Training:
        state = self.around.state
        settings = self.around.settings
        data = None if self.training is None else self.training.data
        if data is None or data.given is not feed.data or not data.is_unchanged():
            if data is not None:
                data.source.close()
            data = TrainingData(feed.data, self._cohort, state.basis, self._dealing, settings, state.micro_batch)
        if feed.is_scripts_own and own_sampler.keeps_order(data.loader):
            self._dealing.agree([own_sampler.IN_ORDER])
        must_weigh = state.micro_batch is not None or (settings.slices and request.accumulate > 1)
        checks_habits = settings.pacing.deal == "auto"
        stepping = Stepping(self.objects, self._optimizers, must_weigh=must_weigh, checks_habits=checks_habits)
        self.training = Training(parts, data, stepping, request, position)
        return self.training

    def _fall_back(self) -> None:
        """Bring the objects to the state that a stop saves: that of the last average."""
        parts = self.parts
        assert parts is not None and self.training is not None
        if (held := parts.held) is None:
            parts.held = self.training.fall_back()
            return
        parts.model.reducer.load()
        self.objects.load_rest(held.rest, self.objects.moments())
        self.around.state.progress = held.progress

    def _before_collective(self, name: str) -> None:
        training = self.training
        if training is None:
            return
        if training.has_left:
            training.leave()
        is_allowed = self._cohort.phase is not Phase.WINDOW and not self.around.settings.slices
        if self._optimizers.is_running and not is_allowed:
            raise RuntimeError(
                f"{name} was called inside a span, where the ranks do not take the same steps, so no other will answer "
                "it. Move it behind `for batch in span`, and let that loop run to its end. In the modes cpu_sync and "
                'nccl_sync it works inside a span too, unless deal="samples".'
            )

    def _whereabouts(self) -> str:
        """Names the part of the script that is running. A joining rank gets the broadcasts of each part apart."""
        if not self.has_begun:
            return NO_HOOK
        return "the start of a span" if self.training and self.training.is_open else "the code after a span"

    def _close(self) -> None:
        self._cohort.before_collective = lambda _: None
        self._cohort.running_hook = lambda: NO_HOOK
        if self.training is not None:
            self.training.data.source.close()
        if self.parts is not None:
            self.parts.model.close()
