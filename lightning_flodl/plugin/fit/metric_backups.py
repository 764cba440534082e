"""Backs up a rank's logged values and torchmetrics at the coordinator, so that they count if the rank is lost.

A backup goes up with each report, and so outlives the rank as its batches do. A lost rank's logged values count in that
epoch, and its metrics' states in each sync until they are reset.
"""

import io
import logging
import math
import pickle
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from ...core.protocol.messages import MetricBackup
from ...rank.cohort import CohortHandle, Record
from ...rank.tensors import is_dense
from ..lightning import metrics
from ..lightning.train_loop import TrainLoop
from ..patches.script.metric_lives import MetricLives
from .metric_copies import Copier, Copy, Piece, rebuild

_TOO_LARGE = "the batches of a lost rank: only a state of tensors, of up to 1 MiB, is kept"
_ONE_BEHIND = "the last batch of a lost rank, whose step was averaged before `on_train_batch_end` updated the metric"
_NOT_FOUND = "the batches of a lost rank, if it had any. Make the metric an attribute of the module or of a callback"
_NOT_ADDED = "the batches of a lost rank from now on, because the fit is over. Compute it in a hook"
log = logging.getLogger(__name__)


class Latest(Record):
    """Holds the logged values and the metric states that a `member` had at the end of a `window`.

    A metric that is too large has None for its copy. The metrics that are `behind` lack the window's last batch.
    """

    member: int
    window: int
    values: metrics.EpochValues
    copies: dict[str, Copy | None]
    behind: set[str]


class Taken(NamedTuple):
    """Holds a backup that has yet to be packed for the report, and whose tensors are still on the device."""

    latest: Latest
    piece: Piece
    anew: bool

    def pack(self, epoch: int) -> MetricBackup:
        pieces = (_pack(self.piece),) if self.piece.items else ()
        return MetricBackup(epoch=epoch, latest=_pack(self.latest), pieces=pieces, anew=self.anew)


class _Lost(NamedTuple):
    """Holds a lost rank's last backup, with the metric states that are rebuilt from it."""

    latest: Latest
    states: dict[str, metrics.State | None]


class _Packer(pickle.Pickler):
    """Pickles dense tensors as NumPy arrays."""

    def reducer_override(self, value: object) -> tuple[Callable[..., Tensor], tuple[object, ...]]:
        """torch takes ten times as long over a small tensor, and pickles all of the storage behind a view."""
        if not isinstance(value, Tensor) or not is_dense(value):
            return NotImplemented  # type: ignore[no-any-return]
        if value.dtype == torch.bfloat16:
            return _as_bfloat16, (value.float(),)
        return torch.from_numpy, (value.numpy(force=True).copy(),)


def _as_bfloat16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16()


def _pack(record: Latest | Piece) -> bytes:
    _Packer(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(record)
    return buffer.getvalue()


class MetricBackups:
    """Takes this rank's backups during one fit, and reads those that lost ranks have left."""

    def __init__(self, loop: TrainLoop, cohort: CohortHandle) -> None:
        self._loop = loop
        self._cohort = cohort
        self._lives = MetricLives(self._roots, loop.callbacks.overrides)
        self._copier = Copier()
        self._first_window = math.inf
        self._counts: dict[str, tuple[int, int]] = {}
        self._trained: set[str] = set()
        self._behind: set[str] = set()
        self._lost: list[_Lost] = []
        self._warned: set[tuple[int, str, str]] = set()

    @classmethod
    def of_fit(cls, loop: TrainLoop, cohort: CohortHandle) -> "MetricBackups":
        """The running fit's instance. The first call makes it, and later calls get the same one."""
        if not isinstance(backups := metrics.HEIR.get(), cls):
            backups = cls(loop, cohort)
            loop.callbacks.overrides.callback(metrics.HEIR.reset, metrics.HEIR.set(backups))
            loop.callbacks.overrides.callback(backups._close)
        return backups

    def named_metrics(self) -> dict[str, Metric]:
        """The script's metrics, by names that are the same in every process of the script."""
        return self._lives.named()

    def begin_segment(self) -> None:
        """Count the metrics' updates anew, so that those of a validation since the last segment are not backed up."""
        self._counts = self._count_updates()

    def take(self, window: int, *, stepped: bool) -> Taken | None:
        """Take a backup at a window's end. Returns None if this rank has not `stepped`, or is the only rank.

        Call it for every window. The copies stay on the device, since the model's snapshot must not wait for them.
        """
        self._trained |= self._newly_updated()
        self._lives.window = window
        self._first_window = min(self._first_window, window)
        if not stepped or self._cohort.size == 1:
            return None
        anew = self._copier.begin()
        copies = {
            name: self._copier.copy(name, metric.metric_state, self._lives.of(metric).generation)
            for name, metric in self._lives.named().items()
            if name in self._trained and metric.update_count
        }
        values = metrics.epoch_values(self._loop.results, torch.clone)
        latest = Latest(self._cohort.member, window, values, copies, set(self._behind))
        return Taken(latest, self._copier.piece, anew)

    def note_late_updates(self) -> None:
        """Note the metrics that a batch's last hook has updated after the window was handed in."""
        late = self._newly_updated()
        self._behind |= late
        self._trained |= late

    def inherit(self, epoch: int) -> list[metrics.EpochValues]:
        """The values that lost ranks had logged in this epoch."""
        for metric in self._pooled_metrics():
            self.left_in(metric)  # This warns of what is lacking, even if the script computes it only much later.
        ranks = zip(self._cohort.link.backups, self._lost_ranks(), strict=True)
        logged = [lost.latest.values for backup, lost in ranks if backup.epoch == epoch and self._saw(lost)]
        return [apply_to_collection(values, Tensor, Tensor.cpu) for values in logged]

    def left_in(self, metric: Metric) -> dict[int, metrics.State]:
        """For each lost member, its state of this metric, unless the metric has been reset since."""
        states = {}
        for lost in filter(self._saw, self._lost_ranks()):
            latest = lost.latest
            life = self._lives.with_name(metric)
            if life.foreign or latest.window <= life.reset_at:
                continue
            if life.name in lost.states:
                if (state := lost.states[life.name]) is None:
                    self._warn(latest.member, metric, _TOO_LARGE)
                    continue
                states[latest.member] = state
                if life.name in latest.behind:
                    self._warn(latest.member, metric, _ONE_BEHIND)
            elif life.made_at < latest.window <= life.named_at:
                self._warn(latest.member, metric, _NOT_FOUND)
        return states

    def _close(self) -> None:
        """After the fit torchmetrics syncs in its own way, so rank 0 adds what is left to its own states."""
        for metric in self._pooled_metrics() if self._cohort.leads else ():
            for member, state in self.left_in(metric).items():
                if not metrics.add_state(metric, state):
                    self._warn(member, metric, _NOT_ADDED)
        self._cohort.link.backups.clear()

    def _pooled_metrics(self) -> list[Metric]:
        return list(filter(metrics.is_pooled, self._lives.named().values()))

    def _lost_ranks(self) -> list[_Lost]:
        for backup in self._cohort.link.backups[len(self._lost) :]:
            latest: Latest = pickle.loads(backup.latest)  # From an authenticated rank of the same run.
            pieces = [pickle.loads(piece) for piece in backup.pieces]
            self._lost.append(_Lost(latest, rebuild(latest.copies, pieces)))
        return self._lost

    def _saw(self, lost: _Lost) -> bool:
        """Whether this rank was in the fit at the lost rank's last report. If not, it may have missed a reset."""
        return lost.latest.window >= self._first_window

    def _count_updates(self) -> dict[str, tuple[int, int]]:
        named = self._lives.named()
        return {name: (self._lives.of(metric).generation, metric.update_count) for name, metric in named.items()}

    def _newly_updated(self) -> set[str]:
        before = self._counts
        self._counts = self._count_updates()
        changed = self._counts.items() - before.items()
        return {name for name, (_, updates) in changed if updates}

    def _roots(self) -> dict[str, object]:
        """The objects from which the search for metrics starts, by name.

        A callback is named by its class and not by its place, because some are on one rank only.
        """
        trainer = self._loop.trainer
        roots = {"": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
        earlier = Counter[str]()
        for callback in trainer.callbacks:
            kind = type(callback).__name__
            roots[f"{kind}[{earlier[kind]}]" if earlier[kind] else kind] = callback
            earlier[kind] += 1
        return roots

    def _warn(self, member: int, metric: Metric, what: str) -> None:
        name = f"{self._lives.of(metric).name or 'without a name'} ({type(metric).__name__})"
        if self._cohort.leads and (member, name, what) not in self._warned:
            self._warned.add((member, name, what))
            log.warning("flodl: the metric %s lacks %s.", name, what)
