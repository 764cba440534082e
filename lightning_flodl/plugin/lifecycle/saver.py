"""Saves a Trainer when the engine halts its fit, and tells the user how to resume."""

from collections.abc import Sequence
from typing import cast

import torch

from ...engine.lifecycle.session import Session
from ..lightning import connectors
from ..lightning.types import DDPStrategy, Trainer
from ..patches.trainer.connectors import requeue_as_lightning
from ..patches.trainer.trainer import save_as_lightning


class TrainerSaver:
    """The `Saver` of `engine.lifecycle.halting` for one Trainer."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer = trainer
        self._strategy = cast(DDPStrategy, trainer.strategy)
        self._session = session

    def position(self) -> tuple[int, int]:
        return self._trainer.current_epoch, self._trainer.global_step

    def write(self, path: str) -> None:
        save_as_lightning(self._trainer, connectors.SaveRequest(path, weights_only=False))
        connectors.finish_writing(self._strategy.checkpoint_io)

    def advice(self) -> str:
        return "Pass it as ckpt_path to resume"

    def devices(self) -> Sequence[torch.device]:
        return self._strategy.parallel_devices or ()

    def requeue_signal(self) -> int | None:
        """The user's choice, where SLURM has started this process. Lightning leaves a signal with a handler alone."""
        environment = self._strategy.cluster_environment
        requeues = getattr(environment, "auto_requeue", False) and not self._session.replaceable
        return getattr(environment, "requeue_signal", None) if requeues else None

    def requeue(self) -> None:
        requeue_as_lightning(self._trainer)
