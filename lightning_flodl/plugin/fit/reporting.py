"""Tells hooks and loggers what the windows did."""

from collections.abc import Callable

from ...core.report import WindowReport
from ...engine.lifecycle.journal import Journal
from ...rank.cohort import CohortHandle
from ..lightning.train_loop import TrainLoop

# A rank takes most of its memory in its first windows, so the journal is updated at once after each of them.
_FIRST_WINDOWS = 2


def _figures(report: WindowReport) -> dict[str, float]:
    sizes = report.batch_sizes or (1.0,) * len(report.steps)
    batches = [count * size for count, size in zip(report.steps, sizes, strict=True)]
    waited = sum(report.wait_seconds)
    figures = {
        "window_size": report.window_size,
        "reduce_seconds": report.reduce_seconds,
        "divergence": max(report.divergence),
        "waiting": waited / ((waited + sum(report.compute_seconds)) or 1.0),
        "ranks": len(report.steps),
        **{f"share_rank{rank}": count / (sum(batches) or 1) for rank, count in enumerate(batches)},
    }
    return {f"elche/{name}": float(value) for name, value in figures.items()}


class Reporting:
    """Passes each window's report to a `listener`, the `on_window_end` hooks, the loggers and the journal."""

    def __init__(self, loop: TrainLoop, cohort: CohortHandle, journal: Journal, averaged: Callable[[], None]) -> None:
        self.listener: Callable[[WindowReport], None] = lambda _: None
        self._loop = loop
        self._cohort = cohort
        self._journal = journal
        self._averaged = averaged

    def has_hooks(self) -> bool:
        trainer = self._loop.trainer
        return any(hasattr(each, "on_window_end") for each in (*trainer.callbacks, trainer.lightning_module))

    def window_ended(self, report: WindowReport, log: bool) -> None:
        self.listener(report)
        cohort = self._cohort
        trainer = self._loop.trainer
        module = self._loop.trainer.lightning_module
        if any(report.steps):
            self._averaged()
        self._journal.update(at_once=report.window <= _FIRST_WINDOWS)
        with self._loop.as_batch_end():
            for callback in trainer.callbacks:
                if hook := getattr(callback, "on_window_end", None):
                    hook(trainer, module, report)
            if hook := getattr(module, "on_window_end", None):
                hook(report)
        for logger in trainer.loggers if log and cohort.leads and cohort.size > 1 else ():
            logger.log_metrics(_figures(report), step=self._loop.logged)
