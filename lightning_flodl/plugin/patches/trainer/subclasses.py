"""Gives each of a Trainer's objects our subclass of its class, for the length of one call.

Lightning has no public hook that decides how many batches run, when to validate, or who saves. Its Trainer also builds
these objects itself, so they cannot be passed in. Nothing is guessed here.
"""

from collections.abc import Iterable

from ....engine.overrides import Overrides
from ...lightning import eval_loop, types as pl
from . import connectors, eval_loops, fit_loop
from .parts import FitParts, Parts
from .strategy import Strategy
from .trainer import Trainer


def give(subclasses: Iterable[tuple[object, type]], overrides: Overrides, **attributes: object) -> None:
    for owner, subclass in subclasses:
        overrides.mix_in(owner, subclass, **attributes)


def evaluation_loops(trainer: pl.Trainer) -> tuple[pl.EvaluationLoop, ...]:
    return trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop


def for_any_call(trainer: pl.Trainer, parts: Parts, overrides: Overrides) -> None:
    """Call this before the call's first hook."""
    evaluating = evaluation_loops(trainer)
    loading: tuple[pl.FitLoop | pl.PredictionLoop | pl.EvaluationLoop, ...] = (
        trainer.fit_loop,
        trainer.predict_loop,
        *evaluating,
    )
    logging: tuple[pl.EpochLoop | pl.EvaluationLoop, ...] = (trainer.fit_loop.epoch_loop, *evaluating)
    subclasses: list[tuple[object, type]] = [
        (trainer, Trainer),
        (trainer._data_connector, connectors.DataConnector),
        (trainer._checkpoint_connector, connectors.CheckpointConnector),
        (trainer._signal_connector, connectors.SignalConnector),
        *((loop, connectors.LoadsAsLightning) for loop in loading),
        *((loop._data_source, connectors.LoaderSource) for loop in loading),
        *((loop._results, connectors.Results) for loop in logging),
    ]
    give(subclasses, overrides, parts=parts)


def for_pieces_and_slices(trainer: pl.Trainer, parts: Parts, overrides: Overrides) -> None:
    overrides.mix_in(trainer.strategy, Strategy, parts=parts)


def for_evaluation(trainer: pl.Trainer, parts: Parts, driver: eval_loop.Driver, overrides: Overrides) -> None:
    subclasses: list[tuple[pl.EvaluationLoop | pl.PredictionLoop, type]] = [
        *((loop, eval_loops.EvaluationLoop) for loop in evaluation_loops(trainer)),
        (trainer.predict_loop, eval_loops.PredictionLoop),
    ]
    for loop, subclass in subclasses:
        overrides.mix_in(loop, subclass, parts=parts, driver=driver, steering=eval_loop.EvalLoop(loop))


def for_fit(trainer: pl.Trainer, parts: Parts, fit: FitParts, overrides: Overrides) -> None:
    parts.fit = fit
    epochs = trainer.fit_loop.epoch_loop
    subclasses: list[tuple[object, type]] = [
        (trainer.fit_loop, fit_loop.FitLoop),
        (epochs, fit_loop.EpochLoop),
        (epochs.automatic_optimization, fit_loop.AutomaticOptimization),
        (epochs.manual_optimization, fit_loop.ManualOptimization),
        (trainer.precision_plugin, fit_loop.Precision),
        (trainer._logger_connector, fit_loop.LoggerConnector),
    ]
    give(subclasses, overrides, parts=parts, driver=fit.driver, steering=fit.steering, data=fit.data)
