"""Runs one `with Cohort(...)` block on a rank: a job at the coordinator, from its opening to its end."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from ..core.cohort import exit_codes
from ..core.options import OuterFactory, Settings
from ..core.protocol.messages import Identity
from ..engine.checkpoint import stopping
from ..engine.lifecycle import devices, entering, session as sessions
from ..engine.lifecycle.halting import Halting
from ..engine.lifecycle.job import FITS, Job
from ..engine.lifecycle.journal import Journal
from ..engine.lifecycle.start_up import StartUp
from ..engine.loaders.dataloaders import raise_only_in_fetches
from ..engine.loaders.sampler import sampler_seed
from ..engine.overrides import Overrides
from ..engine.probe import measuring, process
from ..engine.probe.measuring import Measuring
from ..engine.probe.scratch import scratch
from ..engine.progress import FitState
from ..wire import files
from . import checkpoints
from .calls import Calls, Surroundings
from .files import Files

_IDENTITY = Identity({"the kind of training": "a Cohort"})


@dataclass(frozen=True)
class Options:
    """Holds the arguments of a `Cohort`, checked and with those of `--set` applied."""

    settings: Settings
    outer: OuterFactory | None
    devices: list[torch.device]
    micro_batches: tuple[int | None, ...]
    run_dir: str | None


class Block:
    """Gets this process into the cohort, opens a job there, and ends that job in order, whatever the script does.

    It is the `Saver` of `engine.lifecycle.halting`. `calls` and `files` exist once it is open. `measures` is set under
    `probe`.
    """

    calls: Calls
    files: Files

    def __init__(self, options: Options) -> None:
        is_probed = process.is_probed()
        settings = measuring.settings_for(options.settings) if is_probed else options.settings
        session = self.session = sessions.current() or entering.enter(options.devices, settings.stall_timeout)
        if (ended := session.ended) is not None:
            raise exit_codes.error_for(f"This rank is no longer in a cohort: {ended.text}", ended.reason)
        if session.is_in_job:
            raise RuntimeError("A Cohort was opened inside another, or inside a Trainer call. End that one first.")
        self.state = FitState(number=next(FITS))
        self._options = options
        self._settings = settings
        self._neighbours = entering.host_devices(options.devices)
        if session.devices not in (0, len(self._neighbours)):
            raise ValueError(
                f"This script already runs {session.devices} rank(s) per host, and this Cohort asks for "
                f"{len(self._neighbours)}. Use one number of devices in a script."
            )
        self.device = self._neighbours[session.slot]
        self.measures = Measuring(session, options.settings, self.device) if is_probed else None
        folder = files.local_path(scratch() if is_probed else options.run_dir) or Path.cwd() / "elche" / session.run
        self._job = Job(session, settings, self.state, "fit", folder)
        self._job.identity = _IDENTITY
        self._journal = Journal(session.cohort)
        self._start_up = StartUp(session)
        self._halting = Halting(self, session, FitState() if is_probed else self.state, self._job.target)
        self._resources = Overrides()

    def open(self) -> None:
        session = self.session
        session.is_in_job = True
        self._resources.callback(setattr, session, "is_in_job", False)
        if self.measures is not None:
            measuring.begin(session)
        self._resources.enter_context(self._halting.signals())
        try:
            self._open()
        except BaseException as error:
            if self.measures is not None and isinstance(error, devices.UnusableDevice):
                self.measures.refuse_device(error)
            self.close(error)
            raise

    def close(self, error: BaseException | None) -> None:
        """End the job, after the script's code has raised `error` or has run to the block's end."""
        has_ended_well = error is None or (type(error) is SystemExit and not error.code)
        outcome = None
        try:
            with self._resources:
                failure = self._finish() if has_ended_well else error
                if failure is not None:
                    with suppress(Exception):  # The device may be what failed.
                        self.calls.stop_stepping()
                    outcome = self._halting.end_with(failure)
        finally:
            self.state.fall_back = None
            if self.session.vital and self.session.devices == 1:
                self.session.close()  # No other process runs this script, so nothing needs to outlast the block.
        if outcome is not None and self.measures is not None:
            process.fail(outcome)
        if outcome is not None and outcome is not error:
            raise outcome from None

    def say(self, line: str) -> None:
        if self.session.cohort.leads:
            print(line, file=sys.stderr, flush=True)

    def position(self) -> tuple[int, int]:
        progress = self.state.progress
        return (0, 0) if progress is None else (progress.epoch, progress.step)

    def write(self, path: str) -> None:
        checkpoints.write(self.files.checkpoint(is_after_span=False), path)

    def advice(self) -> str:
        return "To resume, pass it to cohort.load() before train()"

    def devices(self) -> Sequence[torch.device]:
        return self._neighbours

    def requeue_signal(self) -> None:
        """SLURM's requeue signal ends the run as SIGTERM does."""

    def requeue(self) -> None:
        """It is never called, since there is no signal for it."""

    def _open(self) -> None:
        session = self.session
        cohort = session.cohort
        job = self._job
        settings = self._settings
        devices.take(self.device, session)
        devices.check_own(self.device, accelerator_is_cpu=False)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if job.is_passed_over:
            raise ValueError("This rank cannot join: the script has gone on to a later `with Cohort(...)` block.")
        raise_only_in_fetches(self._resources)
        self._resources.callback(self._start_up.begin_next)
        self._start_up.begin()
        job.open(self.say, is_folder_chosen=self._options.run_dir is not None, sampler_seed=sampler_seed())
        if cohort.leads and not cohort.joining and settings.resilience.save_path:
            stopping.check_writable(os.fspath(settings.resilience.save_path))
        session.has_resumed |= job.place.is_resumed
        self._journal.watch(self.device)
        if self.measures is not None:
            self.measures.introduce_ranks()
        self.state.micro_batch = devices.micro_batch(self._options.micro_batches, session)
        around = Surroundings(
            session=session,
            job=job,
            settings=settings,
            outer=self._options.outer,
            device=self.device,
            neighbours=self._neighbours,
            state=self.state,
            journal=self._journal,
            start_up=self._start_up,
            measures=self.measures,
            say=self.say,
        )
        self.calls = Calls(around, self._resources)
        self.files = Files(self.calls)
        if not cohort.joining:
            self.files.read_own_state(cohort.share("the state to resume", lambda: job.fetch_state(self._resources)))
        self.state.basis = cohort.agree("the checkpoint's seeds", self.state.basis)

    def _finish(self) -> BaseException | None:
        """End the job with the other ranks. Returns the error that has kept this rank from that, if any."""
        try:
            self.calls.finish()
            self._start_up.publish()
            self._journal.update(at_once=True)
            # Once the ranks have met, one of them may end the run, and a wait for the coordinator would raise here too.
            summary = self._journal.summary() if self.calls.training else ""
            with self._job.ending():
                pass
        except BaseException as error:
            return error
        if summary:
            self.say(summary)
        return None
