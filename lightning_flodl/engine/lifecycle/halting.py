"""Ends a job that cannot finish: handles signals and exceptions, and does a rank's part in the last save."""

import io
import logging
import os
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict
from types import FrameType
from typing import Protocol, cast

import torch

from ...core.cohort import exit_codes
from ...core.errors import RunAborted, RunStopped
from ...core.protocol import states
from ...core.protocol.messages import Abort, Fail, Halted, Leave, Save, Saved, Stop
from ...core.training.phase import Phase
from ...rank.cohort import RankLost
from ...rank.link import Halt
from ...wire import files, linux
from ..checkpoint import copies, stopping
from ..progress import FitState, Progress
from .devices import UnusableDevice
from .faults import is_machine_fault, is_out_of_memory
from .job import Target
from .session import Session

log = logging.getLogger(__name__)


class Saver(Protocol):
    """The part of a driver that saves a stopped fit."""

    def position(self) -> tuple[int, int]:
        """The epoch and the global step."""

    def write(self, path: str) -> None:
        """Write the checkpoint, and return only once it is complete."""

    def advice(self) -> str:
        """How the script itself resumes from a checkpoint, as a sentence without its full stop."""

    def devices(self) -> Sequence[torch.device]:
        """The devices of this host's ranks."""

    def requeue_signal(self) -> int | None:
        """The signal by which SLURM asks this process to save and to `requeue` its job."""

    def requeue(self) -> None: ...


class Halting:
    """Tells the cohort of a signal or an exception on this rank, and saves a checkpoint if this rank is the one to.

    There is something to save once `state.fall_back` is set.
    """

    def __init__(self, saver: Saver, session: Session, state: FitState, target: Callable[[], Target]) -> None:
        self._saver = saver
        self._session = session
        self._state = state
        self._target = target
        self._cohort = session.cohort
        self._link = session.cohort.link
        self._interrupts = 0
        self._halted = False
        self._failures: list[str] = []

    @contextmanager
    def signals(self) -> Iterator[None]:
        numbers = linux.command_stop_signals() if self._session.can_be_joined else linux.stop_signals()
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        self._earlier = before
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._session.pid:  # A DataLoader worker, which its rank ends.
            return
        if self._link.pulse.evicted:
            text = "This rank made no progress, and the run has ended without it."
            raise Halt(Abort(reason="stall", text=text, alone=True))
        if number == self._saver.requeue_signal():
            return self.on_requeue()
        name = signal.Signals(number).name
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
        leaves = number != signal.SIGINT and self._session.replaceable
        self._link.send_from_signal(Leave() if leaves else Stop(name.lower(), f"The run was stopped by {name}."))
        # The script's own handler may raise, which must not cut a save short.
        if number != signal.SIGINT and not self._halted and callable(earlier := self._earlier[signal.Signals(number)]):
            earlier(number, frame)

    def on_requeue(self) -> None:
        if os.getpid() == self._session.pid:
            self._link.send_from_signal(Stop("requeue", "SLURM asked the run to requeue."))

    def end_with(self, error: BaseException) -> BaseException:
        """Do this rank's part in ending a job that has raised `error`. Returns what the job should raise."""
        return self._on_abort(error.abort) if isinstance(error, Halt) else self._on_exception(error)

    def _on_exception(self, error: BaseException) -> BaseException:
        """Tell the cohort, and take part in what follows."""
        cohort = self._cohort
        position = self._link.pulse.read()[2]
        self._halted = True
        text = "".join(traceback.format_exception(error)).rstrip()
        if isinstance(error, RankLost):
            fail = Fail(text=str(error), reason="collective")
        elif isinstance(error, UnusableDevice):
            fail = Fail(text=str(error), machine=not self._session.vital, reason="device")
        elif isinstance(error, KeyboardInterrupt):
            fail = Fail(text="It was interrupted twice.", reason="sigint")
        elif is_machine_fault(error):
            self._record_death(error, text, position)
            spared = not self._session.vital and cohort.size > 1
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            hint = self._advise_on_memory(error)
            words = (cause if spared else text) + hint
            fail = Fail(text=words, machine=spared, reason="failure", position=position, lasting=bool(hint))
        else:
            fail = Fail(text=text, machine=cohort.member in cohort.fresh)
        self._link.send(fail)
        try:
            self._link.wait(states.FAILED)
        except Halt as halt:
            aborted = self._on_abort(halt.abort)
        if isinstance(error, RankLost | UnusableDevice):
            return aborted
        if aborted.checkpoint:
            log.error("flodl: the last committed model is in %s. %s", aborted.checkpoint, self._how_to_resume())
        return error

    def _on_abort(self, abort: Abort) -> RunAborted:
        self._halted = True
        held = io.StringIO()
        # A hook that prints must not fail on a closed terminal, or wait for a blocked one, on the way to the save.
        with redirect_stdout(held), redirect_stderr(held):
            abort, path = self._halt(abort)
        with suppress(OSError, ValueError):
            sys.stderr.write(held.getvalue())
        for failure in self._failures:
            log.error(failure)
        self._session.last_abort = (abort.reason, path)
        error = exit_codes.error_for(abort.text + self._outcome(abort, path), abort.reason, path)
        # RunStopped ends the script in silence, so it is printed here, unless whoever started this rank reports it.
        if isinstance(error, RunStopped) and not self._session.replaceable:
            with suppress(OSError, ValueError):
                print(f"flodl: {error}", file=sys.stderr)
        return error

    def _outcome(self, abort: Abort, path: str | None) -> str:
        if not path:
            return ""
        if abort.reason == "coordinator" and self._session.can_be_joined:  # The run may go on without this host.
            return f"\nThis host's last committed model is in {path}."
        return f"\nThe last committed model is in {path}. {self._how_to_resume()}"

    def _halt(self, abort: Abort) -> tuple[Abort, str | None]:
        cohort = self._cohort
        link = self._link
        fall_back = self._state.fall_back
        rank = cohort.rank
        ranks = cohort.size
        path = None
        saved = False
        cohort.phase = Phase.ALONE
        try:
            if fall_back is not None:  # Whoever saves becomes rank 0. With nothing to save, ranks keep their numbers.
                cohort.isolate(leading=False)
                fall_back()
        except Exception:  # The device may be what failed. Such a rank must not save.
            fall_back = None
        try:
            if not abort.alone:
                link.send(Halted(fall_back is not None))
                while isinstance(order := link.wait(states.HALTED), Save):
                    path = self._save(abort, 0, ranks)
                    saved = True
                    link.send(Saved(path and self._hand_in(path)))
                path = order.path
        except Halt as halt:
            abort = Abort(reason=abort.reason, text=abort.text, alone=True, save=halt.abort.save and not saved)
        if abort.alone:
            self._session.ended = abort
            if abort.save and fall_back:
                path = self._save(abort, rank, ranks)
            if path and abort.reason == "coordinator":  # The agent offers it when the run is resumed.
                copies.announce(link, path, self._state.fit, self._saver.position()[1])
        return abort, path

    def _save(self, abort: Abort, rank: int, ranks: int) -> str | None:
        _, step = self._saver.position()
        progress = cast(Progress, self._state.progress)
        target = self._target()
        facts = {"reason": abort.reason, "text": abort.text, "epoch": progress.epoch, "step": step}
        with suppress(Exception):  # A logger or a progress bar may be past taking over.
            self._cohort.isolate(leading=True)
        facts |= {"ranks": ranks, "fit": self._state.fit, "run": target.place.run, "about_fit": asdict(target.fit)}
        path = stopping.save(self._saver.write, target.places(rank), facts, self._state, self._failures)
        if path is None:
            self._cohort.isolate(leading=False)
        elif abort.reason == "requeue":
            try:
                self._saver.requeue()
            except Exception as error:
                self._failures.append(f"flodl: the job could not be requeued: {error!r}")
        return path

    def _hand_in(self, path: str) -> str:
        copy = None if self._session.local else copies.send(self._link, path, shutdown=True)
        if copy:
            copies.send(self._link, path + files.METADATA, shutdown=True)
        copies.announce(self._link, path, self._state.fit, self._saver.position()[1])
        return copy or path

    def _advise_on_memory(self, error: BaseException) -> str:
        if not is_out_of_memory(error):
            return ""
        size = self._state.micro_batch
        fix = "set micro_batch (--micro-batch)" if size is None else f"lower its micro_batch, which is {size}"
        log.error(advice := f"If a batch is too large for this rank's device, {fix}.")
        return f"\n{advice}"

    def _how_to_resume(self) -> str:
        """A command is given only for a plain script on one host: `launch` prints a line of its own."""
        session = self._session
        if not (session.vital and len(set(session.seat.view.nodes)) == 1 and os.path.isfile(sys.argv[0])):
            return f"{self._saver.advice()}."
        devices = ",".join(map(str, self._saver.devices()))
        options = ["--resume", self._target().place.states_dir, "--bind", "127.0.0.1", "--devices", devices]
        return f"{self._saver.advice()}, or run:\n  {shlex.join(['flodl-lightning', 'launch', *options, *sys.argv])}"

    def _record_death(self, error: BaseException, text: str, position: int) -> None:
        rank = self._cohort.rank
        epoch, step = self._saver.position()
        target = self._target()
        who = {"kind": "death", "rank": rank, "host": self._cohort.view.hosts[rank]}
        when = {"epoch": epoch, "step": step, "position": position}
        with suppress(OSError):  # The disk may be what failed.
            path = f"{files.local_path(target.save_path) or target.folder / 'shutdown.ckpt'}.rank{rank}.death.json"
            files.write_record(path, **who, **when, error=type(error).__name__, traceback=text)
