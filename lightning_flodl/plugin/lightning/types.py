"""Names Lightning's classes for the type checker.

At run time each name is `object`, so that neither class tree is imported.
"""

# ruff: noqa: F401
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.fabric.loggers.csv_logs import _ExperimentWriter as CSVWriter
    from lightning.pytorch import Callback, LightningModule, Trainer as StockTrainer
    from lightning.pytorch.accelerators import Accelerator
    from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint, ProgressBar, Timer, WeightAveraging
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from lightning.pytorch.loops import (
        _AutomaticOptimization as AutomaticOptimization,
        _EvaluationLoop as EvaluationLoop,
        _FitLoop as FitLoop,
        _ManualOptimization as ManualOptimization,
        _PredictionLoop as PredictionLoop,
        _TrainingEpochLoop as EpochLoop,
    )
    from lightning.pytorch.loops.fetchers import _DataFetcher as Fetcher
    from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
    from lightning.pytorch.loops.progress import _ProcessedTracker as Tracker, _ReadyCompletedTracker as ShortTracker
    from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
    from lightning.pytorch.profilers import Profiler
    from lightning.pytorch.strategies import DDPStrategy, Strategy
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher as WorkerLauncher
    from lightning.pytorch.strategies.launchers.launcher import _Launcher as StockLauncher
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector as CheckpointConnector
    from lightning.pytorch.trainer.connectors.data_connector import (
        _DataConnector as DataConnector,
        _DataLoaderSource as LoaderSource,
    )
    from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector as LoggerConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection as Results
    from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector as SignalConnector
    from lightning.pytorch.trainer.states import RunningStage
    from lightning.pytorch.utilities import CombinedLoader
    from lightning.pytorch.utilities.types import STEP_OUTPUT as Outputs

    class Trainer(StockTrainer):
        """Lightning's Trainer, with the attributes that its connectors set on it."""

        callbacks: list[Callback]
        profiler: Profiler
        log_every_n_steps: int
        reload_dataloaders_every_n_epochs: int
        _val_check_time_interval: float | None
        _last_val_time: float

else:

    def __getattr__(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return object
