"""Saves a Trainer when the engine halts its fit, and tells the user how to resume."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import cast

from ...engine.lifecycle.session import Session
from ...engine.progress import FitState
from ..checkpoint import stopping
from ..lightning import connectors
from ..lightning.types import DDPStrategy, Trainer


class TrainerSaver:
    """The `Saver` of `engine.lifecycle.halting` for one Trainer."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer = trainer
        self._strategy = cast(DDPStrategy, trainer.strategy)
        self._session = session

    def position(self) -> tuple[int, int]:
        return self._trainer.current_epoch, self._trainer.global_step

    def save(
        self, places: Iterator[str], facts: Mapping[str, object], state: FitState, failures: list[str]
    ) -> str | None:
        return stopping.save(self._trainer, places, facts, state, failures)

    def how_to_resume(self, folder: str) -> str:
        """A command is given only for a plain script: `launch` prints a line of its own."""
        advice = "Pass it as ckpt_path to resume"
        if not (self._session.vital and self._trainer.num_nodes == 1 and os.path.isfile(sys.argv[0])):
            return f"{advice}."
        devices = ",".join(map(str, self._strategy.parallel_devices or ()))
        options = ["--resume", folder, "--bind", "127.0.0.1", "--devices", devices]
        return f"{advice}, or run:\n  {shlex.join(['flodl-lightning', 'launch', *options, *sys.argv])}"

    def requeue_signal(self) -> int | None:
        """The user's choice, where SLURM has started this process. Lightning leaves a signal with a handler alone."""
        environment = self._strategy.cluster_environment
        requeues = getattr(environment, "auto_requeue", False) and not self._session.replaceable
        return getattr(environment, "requeue_signal", None) if requeues else None

    def requeue(self) -> None:
        connectors.requeue(self._trainer)
