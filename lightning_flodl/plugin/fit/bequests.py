"""What a rank has logged in the epoch goes up with each report, so that it outlives the rank as its batches do."""

import io
import logging
import pickle
from collections.abc import Callable
from contextlib import ExitStack

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from ...core.protocol.messages import Bequest
from ...rank.cohort import Record
from ..lightning import metrics
from ..lightning.train_loop import TrainLoop

# It travels with every window.
MOST_BYTES = 2**20
log = logging.getLogger(__name__)


class Latest(Record):
    """`states` has each metric's tensors, and None for one that is too large."""

    values: metrics.EpochValues
    states: dict[str, metrics.State | None]


class Piece(Record):
    """For a metric's name and one of its lists: where the new items begin, and those."""

    items: dict[tuple[str, str], tuple[int, list[Tensor]]]


class _Packer(pickle.Pickler):
    def reducer_override(self, value: object) -> tuple[Callable[..., Tensor], tuple[object]]:
        """torch takes ten times as long over a small tensor."""
        if isinstance(value, Tensor) and value.dtype != torch.bfloat16 and not value.is_sparse:
            return torch.from_numpy, (value.numpy(force=True).copy(),)
        return NotImplemented  # type: ignore[no-any-return]


def _pack(record: Record) -> bytes:
    _Packer(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(record)
    return buffer.getvalue()


class Bequests:
    """One epoch's."""

    def __init__(self, loop: TrainLoop, epoch: int) -> None:
        self._results, self._epoch, module = loop.results, epoch, loop.trainer.lightning_module
        self._metrics = {name: each for name, each in module.named_modules() if isinstance(each, Metric)}
        self._updates: dict[str, int] = {}
        self._trained: set[str] = set()
        self._sent: dict[tuple[str, str], int] = {}

    def begin_segment(self) -> None:
        """A validation has updated its own metrics since the last one."""
        self._updates = {name: metric.update_count for name, metric in self._metrics.items()}

    def take(self) -> tuple[Latest, Piece] | None:
        """Copies that stay on the device, where a snapshot must not wait."""
        self._trained |= {name for name, count in self._updates.items() if self._metrics[name].update_count != count}
        latest, piece = Latest(metrics.epoch_values(self._results, torch.clone), {}), Piece({})
        for name in self._trained:
            state = metrics.state_of(self._metrics[name])
            tensors = {key: each for key, each in (state or {}).items() if isinstance(each, Tensor)}
            fits = state is not None and sum(each.nbytes for each in tensors.values()) <= MOST_BYTES
            latest.states[name] = {key: each.clone() for key, each in tensors.items()} if fits else None
            for key, items in (state or {}).items():
                if isinstance(items, list):
                    start = sent if (sent := self._sent.get((name, key), 0)) <= len(items) else 0
                    piece.items[name, key], self._sent[name, key] = (start, items[start:]), len(items)
        return (latest, piece) if latest.values.logged or latest.states else None

    def pack(self, latest: Latest, piece: Piece) -> Bequest:
        return Bequest(self._epoch, _pack(latest), (_pack(piece),) if piece.items else ())

    def inherit(self, bequests: list[Bequest], until: ExitStack) -> list[metrics.EpochValues]:
        """Returns the lost ranks' logged values. Their metrics' states join ours in each sync, `until` that closes."""
        values = []
        for bequest in (each for each in bequests if each.epoch == self._epoch):
            latest: Latest = pickle.loads(bequest.latest)
            values.append(apply_to_collection(latest.values, Tensor, Tensor.cpu))
            for piece in map(pickle.loads, bequest.pieces):
                for (name, key), (start, items) in piece.items.items():
                    if (state := latest.states[name]) is not None:
                        state[key] = [*state.get(key, [])[:start], *items]
            for name, state in latest.states.items():
                if state is None:
                    log.warning("flodl: this epoch's %s lacks the lost rank's batches: its state is too large.", name)
                    continue
                vars(self._metrics[name]).setdefault(metrics.INHERITED, []).append(state)
                until.callback(vars(self._metrics[name]).pop, metrics.INHERITED, None)
        return values
