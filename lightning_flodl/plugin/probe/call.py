"""Runs the script's own Trainer call under `probe`, with nothing written and no large model sent over a slow link."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from typing_extensions import override

from ...core.averaging.layout import TRAINED, lay_out
from ...core.options import Pacing
from ...core.probe import costs
from ...core.probe.findings import NAME, Findings, Link, Rank
from ...core.probe.trial import Timed, step_seconds
from ...core.training.phase import Phase
from ...engine.checkpoint import copies
from ...engine.checkpoint.types import FilePath
from ...engine.lifecycle import devices
from ...engine.lifecycle.halting import Halting
from ...engine.probe import links
from ...engine.probe.scratch import scratch
from ...engine.progress import FitState
from ...rank import gauges
from ...rank.cohort import Record
from ...rank.frozen import candidates
from ...rank.tensors import describe
from ..call import Call, Setup
from ..lifecycle.saver import TrainerSaver
from ..lifecycle.trainer_session import TrainerSession
from ..lightning import dry_run
from ..lightning.types import Trainer
from .other_sizes import try_other_sizes
from .sizing import Sizing
from .timing import FAILURE, Timing

_T = TypeVar("_T")
# A model that takes longer to cross the links stays with its rank, and its reduce is reckoned instead.
MOST_CROSSING = 1.0
# With its member's number, the key in the store of a rank whose device has failed before the ranks met.
_REFUSED = "probe refused "
_IGNORED = "_ddp_params_and_buffers_to_ignore"


class Measured(Record):
    """What a rank reports of itself in a probe: its device and, once the fit is over, its timings."""

    rank: Rank
    timed: Timed
    loading_seconds: float = 0.0
    sign: str = ""
    obstacle: str = ""


class ProbedCall(Call):
    """A Trainer call that makes a dry run. In a `fit` it measures the links and the ranks, and sends the findings."""

    def __init__(self, setup: Setup, trainer: Trainer, session: TrainerSession) -> None:
        self._given = setup.settings
        # Tuned windows start at one step, so the first figures come soon.
        resilience = replace(
            self._given.resilience, save_path=None, min_ranks=1, max_failures=None, allow_data_loss=True
        )
        # Slices would hide the time of the script's own batch. Equal steps keep the same counters.
        pacing = Pacing(deal="equal" if self._given.slices else self._given.pacing.deal)
        settings = replace(self._given, pacing=pacing, resilience=resilience)
        super().__init__(replace(setup, settings=settings, run_dir=scratch()), trainer, session)
        # It knows of nothing to save.
        self._halting = Halting(TrainerSaver(trainer, session), session, FitState(), self._job.target)
        self._fits = trainer.state.fn == "fit"
        self._roster: dict[int, Measured] = {}
        self._links: tuple[Link, ...] = ()
        self._timing: Timing | None = None
        self._has_own_pieces = False
        # The script may keep its predictions, so they are made as ever.
        self._averaged = trainer.state.fn == "predict"
        self._ignored = list[str]()

    @override
    def run(self, function: Callable[[], _T]) -> _T:
        trainer = self._trainer
        overrides = self._overrides
        set_up = trainer.strategy.setup_environment

        def setup_environment() -> None:
            """By now the Trainer has the module's callbacks too, and none has run."""
            set_up()
            dry_run.mute_callbacks(self.callbacks, overrides)
            self._roster = self._cohort.exchange("the devices", Measured(self._own_rank(), Timed()))

        def run_dry() -> _T:
            dry_run.shorten(trainer, overrides)
            overrides.patch(trainer.strategy, "setup_environment", setup_environment)
            return function()

        return super().run(run_dry)

    @override
    def _open(self) -> None:
        try:
            super()._open()
        except devices.UnusableDevice as error:
            refused = replace(
                self._seated(self._cohort.member),
                device=str(self._trainer.strategy.root_device),
                failure=str(error).rstrip("."),
            )
            self._cohort.link.store("set", f"{_REFUSED}{self._cohort.member}", json.dumps(asdict(refused)).encode())
            raise

    @override
    def set_up_model(self) -> None:
        module = self._trainer.lightning_module
        overrides = self._overrides
        if self._given.pacing.ratios:  # The forecast uses them.
            self._check_devices(self._given)
        if self._fits:
            self._links = links.measure(self._cohort, local=self._session.local)
            whole = lay_out(describe(module, None), momentum=False).model_bytes
            self._averaged = costs.crossing(self._links, whole) <= MOST_CROSSING
        self._ignored = list(getattr(module, _IGNORED, ()))
        if not self._averaged:
            tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
            setattr(module, _IGNORED, [name for name, _ in tensors])
            overrides.callback(setattr, module, _IGNORED, self._ignored)
        super().set_up_model()
        self._has_own_pieces = self._setup.state.micro_batch is not None
        if self._fitting is not None and self.data is not None and self.model is not None:
            self._timing = Timing(self._fitting, self.data, self._cohort, self._setup.state, overrides)
            dry_run.hand_to(self._timing, self._trainer, self._setup.flavor, overrides)
            self.data.dealing.is_binding = False
            if not self._averaged:
                overrides.patch(self.model, "share_moving_averages", dry_run.nothing)

    @override
    def choose_checkpoint(self, path: FilePath | None) -> tuple[FilePath | None, bool]:
        """A probed `fit` loads no checkpoint: that would have to cross the links, and a step takes as long without."""
        return (None, False) if self._fits else super().choose_checkpoint(path)

    @override
    def log_dir(self, ask: Callable[[], str | None]) -> str | None:
        return scratch()

    @override
    def _finish(self, result: object) -> None:
        cohort = self._cohort
        timing = self._timing
        if timing is not None and timing.clock is not None:
            sign = timing.clock.dealing.sign or timing.clock.dealing.seen
            own = Measured(
                self._own_rank(), timing.trial.timed(), timing.loading_seconds, sign, timing.cutting.obstacle
            )
            ranks = cohort.exchange("the timings", own, regroup=True)
            sizing = Sizing(timing.clock.loop, cohort, self._setup.state.micro_batch)
            findings = try_other_sizes(self._findings(timing, ranks), sizing, cohort, self._session.seat.view.members)
            if cohort.leads:
                path = Path(scratch()) / NAME
                path.write_text(json.dumps(asdict(findings)))
                copies.send(cohort.link, path)
        with self._job.ending():
            pass

    def _seated(self, member: int) -> Rank:
        """What is known of a rank before it has said anything."""
        view = self._session.seat.view
        rank = view.members.index(member)
        return Rank(rank=rank, host=view.hosts[rank], device="unknown", name="not measured")

    def _own_rank(self) -> Rank:
        device = self._trainer.strategy.root_device
        gauge = gauges.read(device)
        return replace(
            self._seated(self._cohort.member),
            device=str(device),
            name=gauge.name,
            peak_bytes=gauge.peak,
            capacity_bytes=gauge.capacity,
            micro_batch=self._setup.state.micro_batch,
            needs_pieces=self._setup.state.micro_batch is not None and not self._has_own_pieces,
        )

    def _outcome(self, member: int, ended: Measured | None, seconds: float | None) -> Rank:
        if ended is not None and seconds is not None:
            return replace(
                ended.rank, step_seconds=seconds, timed=ended.timed.steps, loading_seconds=ended.loading_seconds
            )
        if ended is not None:
            return replace(ended.rank, failure="the fit is too short to give it a step")
        if refused := self._cohort.link.store("get", f"{_REFUSED}{member}"):
            return Rank.from_dict(json.loads(refused))
        failure = self._cohort.link.store("get", f"{FAILURE}{member}") or b"it was lost during the probe"
        known = self._roster[member].rank if member in self._roster else self._seated(member)
        return replace(known, peak_bytes=0, failure=failure.decode())

    def _model_bytes(self) -> int:
        """How many bytes of the model a reduce carries."""
        assert self.model is not None
        if self._averaged:
            return self.model.reducer.layout.model_bytes
        module = self._trainer.lightning_module
        setattr(module, _IGNORED, self._ignored)
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        specs = describe(module, {id(each) for group in groups for each in group["params"]})
        frozen = candidates(module)
        return lay_out([s for s in specs if s.kind == TRAINED or s.name not in frozen], momentum=False).model_bytes

    def _findings(self, timing: Timing, ranks: dict[int, Measured]) -> Findings:
        assert timing.clock is not None
        seconds = step_seconds({member: each.timed for member, each in ranks.items()})
        work = timing.work(timing.clock, self._given.pacing.align_every)
        members = self._session.seat.view.members
        batch_size = timing.shrinking.batch_size
        return Findings(
            settings=self._given,
            ranks=tuple(self._outcome(member, ranks.get(member), seconds.get(member)) for member in members),
            links=self._links,
            work=timing.reading.add_to(work, members),
            overheads=timing.trial.overheads(averaged=self._averaged),
            model_bytes=self._model_bytes(),
            step_samples=batch_size and batch_size * timing.clock.progress.accumulate,
            collectives=Phase.LOCKSTEP in self._cohort.noted,
            sign=next((each.sign for each in ranks.values() if each.sign), ""),
            obstacle=next((each.obstacle for each in ranks.values() if each.obstacle), ""),
            accumulate=timing.clock.progress.accumulate,
        )
