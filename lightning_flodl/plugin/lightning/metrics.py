"""Pools logged values and torchmetrics states over ranks that ran different batches."""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import fields
from typing import Any, Protocol, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from ...core.protocol.messages import Struct
from ...rank.cohort import Record
from ...rank.group import portable
from . import types as pl
from .callers import LogSync
from .flavor import Flavor

State = dict[str, Tensor | list[Tensor]]


class Heir(Protocol):
    """Knows the metric states that lost ranks have left behind."""

    def left_in(self, metric: Metric) -> dict[int, State]:
        """For each lost member, its state of this metric."""


class MetricPart(Record):
    """What a rank sends when a metric syncs: its `own` state, and those that it has `inherited` from lost members."""

    own: State | None
    inherited: dict[int, State]


# In a fit, what knows the states of lost ranks.
HEIR: ContextVar[Heir | None] = ContextVar("heir", default=None)
# Set wherever no metric may sync, to a function that takes the call's name and raises the error.
REFUSE_SYNC: ContextVar[Callable[[str], None] | None] = ContextVar("refuse_sync", default=None)


class Logged(Struct):
    """One rank's running value for a key of `self.log`. `value` is None if the key holds a torchmetrics Metric."""

    meta: dict[str, Any]
    sync: bool
    value: Tensor | None
    weight: int


class EpochValues(Record):
    """One rank's running values for the keys that it logs with `on_epoch`."""

    logged: dict[str, Logged]


def epoch_values(results: pl.Results | None, copy: Callable[[Tensor], Tensor] = portable) -> EpochValues:
    logged = {}
    for key, entry in () if results is None else results.valid_items():
        meta = entry.meta
        if meta.on_epoch and not meta.sync.rank_zero_only and meta.sync.group is None:
            options = {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
            options["reduce_fx"] = meta.reduce_fx.__name__
            weight = int(entry.cumulated_batch_size) if entry.is_tensor and meta.is_mean_reduction else 1
            logged[key] = Logged(options, meta.sync.should, copy(entry.value) if entry.is_tensor else None, weight)
    return EpochValues(logged)


def pooled(parts: Sequence[Logged]) -> Tensor:
    values = torch.stack([part.value for part in parts if part.value is not None])
    reduction = parts[0].meta["reduce_fx"]
    if reduction == "mean":
        return values.sum(0) / sum(part.weight for part in parts)
    return values.sum(0) if reduction == "sum" else values.amax(0) if reduction == "max" else values.amin(0)


def settle(
    flavor: Flavor, trainer: pl.Trainer, results: pl.Results, ranks: Sequence[EpochValues], *, pool_means: bool
) -> None:
    """Give every rank every key with its epoch value, so that Lightning finds nothing left to synchronize.

    A key without `sync_dist` stays local, except on a rank that lacks it, or for a mean under `pool_means`.
    """
    module = flavor.get("trainer.connectors.logger_connector.result")
    for key in sorted({key for rank in ranks for key in rank.logged}):
        parts = [rank.logged[key] for rank in ranks if key in rank.logged]
        first = parts[0]
        entry = results.get(key)
        missing = entry is None or entry.has_reset
        if entry is None:
            meta = module._Metadata(**first.meta)
            meta.sync = module._Sync(_should=first.sync, fn=LogSync(trainer.strategy))
            entry = module._ResultMetric(meta, first.value is not None).to(trainer.strategy.root_device)
        if first.value is None:
            if missing:
                entry.value = trainer.lightning_module.get_submodule(first.meta["metric_attribute"])
            if missing and not entry.value.sync_on_compute:
                continue
            entry.value._computed = None
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
                entry._computed = entry.value.compute()
        elif missing or first.sync or (pool_means and first.meta["reduce_fx"] == "mean"):
            entry._computed = pooled(parts).to(trainer.strategy.root_device)
        results[key] = entry
        entry.has_reset = False
        entry._update_count = max(1, entry._update_count)


def depends_on_shard(results: pl.Results) -> bool:
    """Whether a logged value would change with the size of this rank's share, since it is not pooled."""
    metas = [entry.meta for _, entry in results.valid_items() if entry.is_tensor]
    apart = [meta.sync.rank_zero_only or meta.sync.group is not None for meta in metas]
    sums = [meta for meta in metas if not meta.is_mean_reduction]
    return any(apart) or any(meta.on_step if meta.sync.should else meta.on_epoch for meta in sums)


def is_pooled(value: object) -> bool:
    return isinstance(value, Metric) and value.sync_on_compute


def state_of(metric: Metric) -> State | None:
    """The metric's state, or None unless that is all tensors."""
    state = {name: getattr(metric, name) for name in metric._reductions}
    tensors = (each for value in state.values() for each in (value if isinstance(value, list) else [value]))
    return state if all(isinstance(each, Tensor) for each in tensors) else None


def add_state(metric: Metric, state: State) -> bool:
    """Add another rank's state to the metric's own, if a later sync then gives what it would have given with both."""
    exact = (dim_zero_sum, dim_zero_max, dim_zero_min)
    if not all(isinstance(state[name], list) or how in exact for name, how in metric._reductions.items()):
        return False
    for name, how in metric._reductions.items():
        own = getattr(metric, name)
        theirs = apply_to_collection(state[name], Tensor, lambda tensor: tensor.to(metric.device))
        if isinstance(own, list):
            setattr(metric, name, own + theirs)
        elif callable(how):
            setattr(metric, name, how(torch.stack([own, theirs])))
    metric._computed = None
    return True


def restore_states(metric: Metric, stored: Sequence[tuple[State, int]]) -> bool:
    """Give a metric the states that ranks had, each with its count of updates. Returns whether all could be added."""
    if not stored:
        return True
    for name, value in stored[0][0].items():
        setattr(metric, name, apply_to_collection(value, Tensor, lambda tensor: tensor.to(metric.device)))
    metric._update_count = sum(updates for _, updates in stored)
    metric._computed = None
    added = [add_state(metric, state) for state, _ in stored[1:]]
    return all(added)


def for_sending(metric: Metric, state: State) -> State:
    """The state on the CPU, and with one tensor in place of a list that the sync concatenates anyway."""
    joined = {
        name: [dim_zero_cat(value)]
        for name, value in state.items()
        if metric._reductions[name] is dim_zero_cat and isinstance(value, list) and value
    }
    return cast(State, apply_to_collection(state | joined, Tensor, portable))


def inherited_by(metric: Metric) -> dict[int, State]:
    states = heir.left_in(metric) if (heir := HEIR.get()) else {}
    return {member: for_sending(metric, state) for member, state in states.items()}


def step_values(trainer: pl.Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
