"""Tells hooks, loggers and the terminal what the windows did."""

from dataclasses import fields
from pathlib import Path

from lightning_utilities.core.rank_zero import rank_zero_info

from ...core.report import WindowReport
from ...rank.cohort import Cohort
from ...views.record import Totals, as_text
from ..lightning.train_loop import TrainLoop


def _figures(report: WindowReport) -> dict[str, float]:
    steps, waited = sum(report.steps) or 1, sum(report.wait_seconds)
    figures = {
        "window_size": report.window_size,
        "reduce_seconds": report.reduce_seconds,
        "divergence": max(report.divergence),
        "waiting": waited / ((waited + sum(report.compute_seconds)) or 1.0),
        "ranks": len(report.steps),
        **{f"share_rank{rank}": count / steps for rank, count in enumerate(report.steps)},
    }
    return {f"elche/{name}": float(value) for name, value in figures.items()}


class Reporting:
    def __init__(self, loop: TrainLoop, cohort: Cohort) -> None:
        self._loop, self._cohort = loop, cohort
        self._totals = Totals()

    def has_hooks(self) -> bool:
        trainer = self._loop.trainer
        return any(hasattr(each, "on_window_end") for each in (*trainer.callbacks, trainer.lightning_module))

    def window_ended(self, report: WindowReport, log: bool) -> None:
        cohort, trainer, module = self._cohort, self._loop.trainer, self._loop.trainer.lightning_module
        # If the agent dies, so do the ranks that it started. Of the others, a host's first saves.
        cohort.link.saves_if_orphaned = cohort.view.nodes.index(cohort.view.nodes[cohort.rank]) == cohort.rank
        self._totals.add({field.name: getattr(report, field.name) for field in fields(report)})
        with self._loop.as_batch_end():
            for callback in trainer.callbacks:
                if hook := getattr(callback, "on_window_end", None):
                    hook(trainer, module, report)
            if hook := getattr(module, "on_window_end", None):
                hook(report)
        for logger in trainer.loggers if log and cohort.leads and cohort.size > 1 else ():
            logger.log_metrics(_figures(report), step=self._loop.logged)

    def sum_up(self, mode: str, run_dir: Path) -> None:
        totals = self._totals
        if totals.windows and self._cohort.size + len(totals.ranks) > 2:
            table = as_text(totals.table())
            rank_zero_info(f"El Che, {mode}: {totals.windows} windows, recorded in {run_dir}\n{table}")
