"""How a Trainer call ends when it does not finish: signals, exceptions, and a rank's part in ShutdownWithSave."""

from __future__ import annotations

import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ..core.errors import RunAborted
from ..core.protocol.messages import Abort, Fail, Halted, Leave, Released, Save, Saved, Stop
from ..rank.cohort import RankLost
from ..rank.link import Halt
from ..wire import files
from . import saving
from .internals import connectors
from .run import Run

# A wrong path fails on every rank alike, so it is a bug and not a fault of one machine.
_MISTAKES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_DEVICE_FAULTS = (
    "out of memory",
    "can't allocate memory",
    "CUDA error",
    "CUBLAS_STATUS_",
    "CUDNN_STATUS_",
    "is killed by signal",
)


def is_machine_fault(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    if isinstance(error, OSError):
        return not isinstance(error, _MISTAKES) and error.errno != errno.EINVAL
    text = str(error) if isinstance(error, RuntimeError) else ""
    return any(fault in text for fault in _DEVICE_FAULTS) and "device-side assert" not in text


class Halting:
    def __init__(self, run: Run) -> None:
        self._run, self._cohort, self._link = run, run.cohort, run.cohort.link
        self._pid = os.getpid()
        self._interrupts = 0
        self._requeue = connectors.on_signals(run.trainer, run.patches, self._on_requeue)

    @property
    def save_path(self) -> Path:
        return (
            Path(self._run.settings.resilience.save_path or self._run.run_dir / "shutdown.ckpt").expanduser().absolute()
        )

    @contextmanager
    def signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
        self._earlier_sigterm = before[signal.SIGTERM]
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # A DataLoader worker, which its rank ends.
            return
        if self._link.pulse.evicted:
            raise Halt(Abort("stall", "This rank made no progress, and the run has ended without it.", alone=True))
        name = signal.Signals(number).name
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
        elif callable(self._earlier_sigterm):
            self._earlier_sigterm(number, frame)
        leaves = number == signal.SIGTERM and self._run.session.replaceable
        self._link.send_from_signal(Leave() if leaves else Stop(name.lower(), f"The run was stopped by {name}."))

    def _on_requeue(self, *_: Any) -> None:
        if os.getpid() == self._pid:
            self._link.send_from_signal(Stop("requeue", "SLURM asked the run to requeue."))

    def on_exception(self, error: BaseException) -> BaseException:
        """Tell the cohort, and take part in what follows. Returns what the Trainer call should raise."""
        run, cohort = self._run, self._cohort
        text = "".join(traceback.format_exception(error)).rstrip()
        if isinstance(error, RankLost):
            fail = Fail(str(error), reason="collective")
        elif isinstance(error, KeyboardInterrupt):
            fail = Fail("It was interrupted twice.", reason="sigint")
        elif is_machine_fault(error):
            self._record_death(error, text)
            spared = not run.session.vital and cohort.size > 1
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            fail = Fail(cause if spared else text, machine=spared, reason="failure", position=run.position)
        else:
            fail = Fail(text, machine=cohort.member in cohort.fresh)
        self._link.send(fail)
        try:
            self._link.wait(Abort)
        except Halt as halt:
            aborted = self.on_abort(halt.abort)
        if isinstance(error, RankLost):
            return aborted
        if aborted.checkpoint:
            print(f"flodl: the last committed model is in {aborted.checkpoint}. Pass it as ckpt_path.", file=sys.stderr)
        return error

    def on_abort(self, abort: Abort) -> RunAborted:
        run, cohort, link = self._run, self._cohort, self._link
        can_save = run.trainer.state.fn == "fit" and run.steps_began and not cohort.joining
        rank, ranks, path, saved = cohort.rank, cohort.size, None, False
        cohort.isolate(leading=False)
        with suppress(Exception):  # The device may be what failed. If this rank is asked to save, that will show.
            run.fall_back()
        try:
            if not abort.alone:
                link.send(Halted(can_save))
                while isinstance(order := link.wait(Released, Save), Save):
                    path, saved = self._save(abort, self.save_path, ranks), True
                    link.send(Saved(self._hand_in(path)))
                path = order.path
        except Halt as halt:
            abort = Abort(abort.reason, abort.text, True, halt.abort.save and not saved)
        if abort.alone:
            run.session.ended = abort
            if abort.save and can_save:
                # Hosts that have lost each other may all save, perhaps to one file system.
                name = self.save_path.name if rank == 0 else f"{self.save_path.stem}.rank{rank}{self.save_path.suffix}"
                path = self._save(abort, self.save_path.with_name(name), ranks)
        outcome = f"\nThe last committed model is in {path}. Pass it as ckpt_path to resume." if path else ""
        return RunAborted(abort.text + outcome, abort.reason, path)

    def _save(self, abort: Abort, path: Path, ranks: int) -> str | None:
        run, trainer = self._run, self._run.trainer
        try:
            self._cohort.isolate(leading=True)
            run.fall_back()
            run.stock_save(path, weights_only=False)
            facts = {"epoch": run.strategy.progress.epoch, "step": trainer.global_step, "ranks": ranks}
            files.write_record(
                files.metadata_path(path), kind="checkpoint", reason=abort.reason, text=abort.text, **facts
            )
            if abort.reason == "requeue":
                self._requeue(signal.SIGUSR1, None)
        except Exception as error:
            print(f"flodl: this rank could not save {path}: {error!r}", file=sys.stderr)
            self._cohort.isolate(leading=False)
            return None
        return str(path)

    def _hand_in(self, path: str | None) -> str | None:
        if path is None or self._run.session.local:
            return path
        copy = saving.copy_to_coordinator(self._link, path, shutdown=True)
        saving.copy_to_coordinator(self._link, files.metadata_path(path), shutdown=True)
        return copy or path

    def _record_death(self, error: BaseException, text: str) -> None:
        cohort, run = self._cohort, self._run
        with suppress(OSError):  # The disk may be what failed.
            files.write_record(
                f"{self.save_path}.rank{cohort.rank}.death.json",
                kind="death",
                rank=cohort.rank,
                host=cohort.view.hosts[cohort.rank],
                epoch=run.trainer.current_epoch,
                step=run.trainer.global_step,
                position=run.position,
                error=type(error).__name__,
                traceback=text,
            )
