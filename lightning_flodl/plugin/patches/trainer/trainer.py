"""Our subclass of the Trainer."""

from typing import Any

from ....engine.checkpoint.types import FilePath
from ...lightning import types as pl
from ...lightning.connectors import SaveRequest
from .parts import InCall


class Trainer(InCall, pl.Trainer):
    """Sends the call's loop, `save_checkpoint` and `log_dir` through the driver."""

    def _run_stage(self) -> Any:
        return self.parts.driver.run_loop(super()._run_stage)

    def _run_sanity_check(self) -> None:
        fit = self.parts.fit
        if fit is None or not fit.steering.skips_sanity_check:
            super()._run_sanity_check()

    def save_checkpoint(
        self, filepath: FilePath, weights_only: bool | None = None, storage_options: object = None
    ) -> None:
        self.parts.driver.save(SaveRequest(filepath, weights_only, storage_options))

    @property
    def log_dir(self) -> str | None:
        return self.parts.driver.log_dir(lambda: super(Trainer, self).log_dir)

    @property
    def is_last_batch(self) -> bool:
        if (fit := self.parts.fit) is not None:
            fit.steering.is_last_batch_read |= fit.steering.stepping
        return super().is_last_batch


def save_as_lightning(trainer: pl.Trainer, request: SaveRequest) -> None:
    """Save here and now, and not by way of the driver."""
    super(Trainer, trainer).save_checkpoint(*request)  # type: ignore[misc]
