"""How a Trainer call ends when it does not finish: signals, exceptions, and a rank's part in ShutdownWithSave."""

import errno
import logging
import os
import re
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import cast

import torch

from ...core.errors import RunAborted
from ...core.protocol import states
from ...core.protocol.messages import Abort, Fail, Halted, Leave, Save, Saved, Stop
from ...core.training.phase import Phase
from ...rank.cohort import RankLost
from ...rank.link import Halt
from ...wire import files
from ..checkpoint import saving
from ..clock.progress import FitState, Progress
from ..lightning import connectors
from ..lightning.types import Trainer
from .session import Session

log = logging.getLogger(__name__)
# A wrong path fails on every rank alike, so it is a bug and not a fault of one machine.
_MISTAKES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_DEVICE_FAULT = re.compile(
    "out of memory|can't allocate memory|(CUDA|HIP|MIOpen) error|(CUBLAS|CUDNN|HIPBLAS)_STATUS_|rocblas_status_"
    "|miopenStatus|is killed by signal"
)


def is_machine_fault(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    if isinstance(error, OSError):
        return not isinstance(error, _MISTAKES) and error.errno != errno.EINVAL
    text = str(error) if isinstance(error, RuntimeError) else ""
    return bool(_DEVICE_FAULT.search(text)) and "device-side assert" not in text


class Halting:
    """`state.fall_back` is set once there is something to save."""

    def __init__(self, trainer: Trainer, session: Session, state: FitState, save_path: Callable[[], Path]) -> None:
        self._trainer, self._session, self._state, self._save_path = trainer, session, state, save_path
        self._cohort, self._link, self._interrupts = session.cohort, session.cohort.link, 0

    @contextmanager
    def signals(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        self._earlier_sigterm = before.get(signal.SIGTERM)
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
        name = signal.Signals(number).name
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
        elif callable(self._earlier_sigterm):
            self._earlier_sigterm(number, frame)
        leaves = number == signal.SIGTERM and self._session.replaceable
        self._link.send_from_signal(Leave() if leaves else Stop(name.lower(), f"The run was stopped by {name}."))

    def on_requeue(self) -> None:
        if os.getpid() == self._session.pid:
            self._link.send_from_signal(Stop("requeue", "SLURM asked the run to requeue."))

    def on_exception(self, error: BaseException) -> BaseException:
        """Tell the cohort, and take part in what follows. Returns what the Trainer call should raise."""
        cohort, position = self._cohort, self._link.pulse.read()[2]
        text = "".join(traceback.format_exception(error)).rstrip()
        if isinstance(error, RankLost):
            fail = Fail(text=str(error), reason="collective")
        elif isinstance(error, KeyboardInterrupt):
            fail = Fail(text="It was interrupted twice.", reason="sigint")
        elif is_machine_fault(error):
            self._record_death(error, text, position)
            spared = not self._session.vital and cohort.size > 1
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            fail = Fail(text=cause if spared else text, machine=spared, reason="failure", position=position)
        else:
            fail = Fail(text=text, machine=cohort.member in cohort.fresh)
        self._link.send(fail)
        try:
            self._link.wait(states.FAILED)
        except Halt as halt:
            aborted = self.on_abort(halt.abort)
        if isinstance(error, RankLost):
            return aborted
        if aborted.checkpoint:
            log.error("flodl: the last committed model is in %s. Pass it as ckpt_path.", aborted.checkpoint)
        return error

    def on_abort(self, abort: Abort) -> RunAborted:
        cohort, link, save_path = self._cohort, self._link, self._save_path()
        fall_back = self._state.fall_back
        rank, ranks, path, saved = cohort.rank, cohort.size, None, False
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
                    path, saved = self._save(abort, save_path, ranks), True
                    link.send(Saved(self._hand_in(path)))
                path = order.path
        except Halt as halt:
            abort = Abort(reason=abort.reason, text=abort.text, alone=True, save=halt.abort.save and not saved)
        if abort.alone:
            self._session.ended = abort
            if abort.save and fall_back:
                # Hosts that have lost each other may all save, perhaps to one file system.
                name = save_path.name if rank == 0 else f"{save_path.stem}.rank{rank}{save_path.suffix}"
                path = self._save(abort, save_path.with_name(name), ranks)
        outcome = f"\nThe last committed model is in {path}. Pass it as ckpt_path to resume." if path else ""
        self._session.last_abort = (abort.reason, path)
        return RunAborted(abort.text + outcome, abort.reason, path)

    def _save(self, abort: Abort, path: Path, ranks: int) -> str | None:
        trainer, progress = self._trainer, cast(Progress, self._state.progress)
        try:
            self._cohort.isolate(leading=True)
            connectors.save(trainer, connectors.SaveRequest(path, weights_only=False))
            facts = {"reason": abort.reason, "text": abort.text, "epoch": progress.epoch, "step": trainer.global_step}
            files.write_record(files.metadata_path(path), kind="checkpoint", **facts, ranks=ranks)
            if abort.reason == "requeue":
                connectors.requeue(trainer)
        except Exception as error:
            log.error("flodl: this rank could not save %s: %r", path, error)
            self._cohort.isolate(leading=False)
            return None
        return str(path)

    def _hand_in(self, path: str | None) -> str | None:
        if path is None or self._session.local:
            return path
        copy = saving.copy_to_coordinator(self._link, path, shutdown=True)
        saving.copy_to_coordinator(self._link, files.metadata_path(path), shutdown=True)
        return copy or path

    def _record_death(self, error: BaseException, text: str, position: int) -> None:
        rank, trainer = self._cohort.rank, self._trainer
        who = {"kind": "death", "rank": rank, "host": self._cohort.view.hosts[rank]}
        when = {"epoch": trainer.current_epoch, "step": trainer.global_step, "position": position}
        with suppress(OSError):  # The disk may be what failed.
            path = f"{self._save_path()}.rank{rank}.death.json"
            files.write_record(path, **who, **when, error=type(error).__name__, traceback=text)
