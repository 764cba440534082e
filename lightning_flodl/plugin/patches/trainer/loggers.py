"""Has Lightning's loggers go on where another process left off: an earlier rank 0, or the run before its resume."""

import csv
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import fsspec
from torch import Tensor

from ....engine.overrides import Overrides
from ....wire import files, stamps
from ...lightning import types as pl
from ...lightning.flavor import Flavor

# A file in a log folder that names the run which writes there.
OWNER = ".elche-run"
ROWS = "metrics.csv"
FOLDER_ATTRIBUTES = ("_root_dir", "_save_dir", "_name")
Place = dict[str, str]


class SkipsRepeatedRows(pl.CSVLogger):
    """A mixin that keeps a CSVLogger from writing a row twice, as when a resume runs a validation again."""

    written: set[tuple[int, frozenset[str]]]

    def log_metrics(self, metrics: Mapping[str, Tensor | float], step: int | None = None) -> None:
        row = (step, frozenset(metrics))
        if row in self.written:
            self.written.remove(row)
        else:
            super().log_metrics(dict(metrics), step)


class Loggers:
    """Notes where a Trainer's loggers write, and has them go on there after a resume or under a new rank 0.

    Loggers with a folder, and those of Weights & Biases and MLflow, can be continued.
    """

    def __init__(self, trainer: pl.Trainer, flavor: Flavor) -> None:
        self.trainer = trainer
        self.flavor = flavor
        self.rows_before: dict[int, int] = {}

    def of(self, *names: str) -> list[Any]:
        kinds = tuple(self.flavor.get(f"loggers:{name}") for name in names)
        return [logger for logger in self.trainer.loggers if isinstance(logger, kinds)]

    @property
    def with_folders(self) -> "list[pl.CSVLogger | pl.TensorBoardLogger]":
        return self.of("CSVLogger", "TensorBoardLogger")

    def folders(self) -> list[dict[str, object]]:
        """On rank 0, what makes another rank's loggers write to the same folders."""
        return [{"_version": logger.version} for logger in self.with_folders]

    def use_folders(self, folders: Sequence[dict[str, object]]) -> None:
        for logger, attributes in zip(self.with_folders, folders, strict=False):
            vars(logger).update(attributes)

    def claim(self, run: str, fit: int) -> None:
        """On rank 0, mark each log folder as this run's.

        Another host may have a folder of the same name, so a resume looks for this mark. A fit that runs again would
        delete the rows of a later one that shares its folder, so those are set aside.
        """
        for logger in self.with_folders:
            owner, last_fit = owner_of(logger.log_dir)
            if owner == run and last_fit > fit:
                stamps.set_aside_for(os.path.join(logger.log_dir, ROWS), last_fit)
            _ = logger.experiment  # A writer that is made later would take the mark for an earlier run's logs.
            with suppress(OSError), fsspec.open(os.path.join(logger.log_dir, OWNER), "wb") as file:
                file.write(files.record(run=run, fit=fit))

    def places(self) -> tuple[Place, ...]:
        """Where each logger writes. A service's logger has a place only on rank 0, once the Trainer has set it up."""
        places = []
        for logger in self.trainer.loggers:
            place = {"class": type(logger).__name__}
            if logger in self.with_folders:
                place |= {name: os.fspath(vars(logger)[name]) for name in FOLDER_ATTRIBUTES if name in vars(logger)}
                place["number" if isinstance(logger.version, int) else "version"] = str(logger.version)
                if logger in self.of("CSVLogger"):
                    place["earlier rows"] = str(self.earlier_rows(cast(pl.CSVLogger, logger)))
            elif logger in self.of("WandbLogger") and logger.version:
                place["id"] = str(logger.version)
            elif logger in self.of("MLFlowLogger") and vars(logger)["_run_id"]:
                place["id"] = vars(logger)["_run_id"]
            places.append(place)
        return tuple(places)

    def earlier_rows(self, logger: pl.CSVLogger) -> int:
        """How many rows the CSV file had when this fit first began. They are from the script's earlier calls."""
        if id(logger) not in self.rows_before:
            writer = logger._experiment
            self.rows_before[id(logger)] = len(read_csv(writer)) + len(writer.metrics) if writer else 0
        return self.rows_before[id(logger)]

    def return_to(self, places: Sequence[Place], run: str, fit: int) -> None:
        """Point the loggers at their earlier `places`. Rank 0 calls this before the Trainer sets the loggers up."""
        for logger, place in zip(self.trainer.loggers, places, strict=False):
            if type(logger).__name__ != place["class"]:
                continue
            if logger in self.with_folders:
                self.return_to_folder(logger, place, run, fit)
            elif "id" in place:
                self.return_to_service(logger, place["id"])

    def return_to_folder(self, logger: "pl.CSVLogger | pl.TensorBoardLogger", place: Place, run: str, fit: int) -> None:
        """The run's folder is under the script's root if the project has moved, and else where it was."""
        own = {name: vars(logger)[name] for name in (*FOLDER_ATTRIBUTES, "_version") if name in vars(logger)}
        version = {"_version": int(place["number"]) if "number" in place else place["version"]}
        earlier = {name: place[name] for name in FOLDER_ATTRIBUTES if name in place}
        for attributes in (own | version, earlier | version):
            vars(logger).update(attributes)
            if owner_of(logger.log_dir)[0] == run:
                break
        else:
            vars(logger).update(own)
            return
        if logger._experiment is not None:  # The script has logged something before `fit`.
            logger.finalize("success")
            logger._experiment = None
        if logger in self.of("CSVLogger"):
            stamps.put_back(os.path.join(logger.log_dir, ROWS), fit)
            self.rows_before[id(logger)] = int(place.get("earlier rows", 0))
            self.continue_csv(cast(pl.CSVLogger, logger))

    def return_to_service(self, logger: Any, run_id: str) -> None:
        """Continue the service's run `run_id`. A logger that was used before `fit` keeps the run that it has begun."""
        if logger in self.of("WandbLogger") and logger._experiment is None:
            logger._id = logger._wandb_init["id"] = run_id
        elif logger in self.of("MLFlowLogger") and logger._run_id is None:
            logger._run_id = run_id

    def take_over(self) -> None:
        """This rank has become rank 0."""
        for logger in self.of("CSVLogger"):
            if logger._experiment is None:
                self.continue_csv(logger)

    def continue_csv(self, logger: pl.CSVLogger) -> None:
        with Overrides() as overrides:  # A new writer would delete the file.
            kind = self.flavor.get("loggers.csv_logs:ExperimentWriter")
            overrides.patch(kind, "_check_log_dir_exists", lambda _: None)
            writer = logger.experiment
        if module := self.trainer.lightning_module:
            writer.log_hparams(dict(module.hparams_initial))
        if writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])

    def go_back_to(self, step: int, overrides: Overrides) -> None:
        """On rank 0. Drop what was logged from this step on, since the resumed run will log it again."""
        for logger in self.of("TensorBoardLogger"):
            logger.finalize("success")
            logger._experiment = None
            logger._kwargs["purge_step"] = step
            _ = logger.experiment
            del logger._kwargs["purge_step"]
        for logger in self.of("CSVLogger"):
            kept = cut_csv(logger.experiment, step, self.earlier_rows(logger))
            last = (row for row in kept if row["step"] == str(step - 1) and row.get("epoch"))
            written = {(step - 1, frozenset(name for name in row if row[name] and name != "step")) for row in last}
            overrides.mix_in(logger, SkipsRepeatedRows, written=written)


def owner_of(folder: str) -> tuple[str, int]:
    """The run that writes there, and the last of its fits that did."""
    with suppress(OSError, ValueError, LookupError), fsspec.open(os.path.join(folder, OWNER), "rb") as file:
        mark = json.load(file)
        return str(mark["run"]), int(mark["fit"])
    return "", 0


def read_csv(writer: pl.CSVWriter) -> list[dict[str, str]]:
    if not writer._fs.isfile(writer.metrics_file_path):
        return []
    with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        return list(csv.DictReader(file))


def cut_csv(writer: pl.CSVWriter, step: int, earlier_rows: int) -> list[dict[str, str]]:
    """Drop the file's rows from `step` on, and return those of this fit that stay.

    A row with no epoch counts steps of its own, as validation batches do, so its step is not compared.
    """
    system = writer._fs
    path = writer.metrics_file_path
    rows = read_csv(writer)

    def is_later(row: dict[str, str]) -> bool:
        is_cut_short = None in row.values() or not row["step"]
        return is_cut_short or (bool(row.get("epoch")) and float(row["step"]) >= step)

    count = next((at for at, row in enumerate(rows) if at >= earlier_rows and is_later(row)), len(rows))
    if count < len(rows):
        with system.open(f"{path}.new", "w", newline="") as file:
            table = csv.DictWriter(file, writer.metrics_keys)
            table.writeheader()
            table.writerows(rows[:count])
        system.mv(f"{path}.new", path)
    return rows[earlier_rows:count]
