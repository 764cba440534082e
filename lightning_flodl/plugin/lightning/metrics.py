"""Logged values and torchmetrics states, pooled over ranks that ran different batches."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from ...rank.cohort import Record
from ...rank.group import portable
from . import types as pl
from .callers import LogSync
from .flavor import Flavor
from .overrides import Overrides

State = dict[str, Tensor | list[Tensor]]


class Logged(Record):
    """One rank's running value for a key of `self.log`. `value` is None if the key holds a torchmetrics Metric."""

    meta: dict[str, Any]
    sync: bool
    value: Tensor | None
    weight: int


class EpochValues(Record):
    logged: dict[str, Logged]


def epoch_values(results: pl.Results | None) -> EpochValues:
    logged = {}
    for key, entry in () if results is None else results.valid_items():
        meta = entry.meta
        if meta.on_epoch and not meta.sync.rank_zero_only and meta.sync.group is None:
            options = {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
            options["reduce_fx"] = meta.reduce_fx.__name__
            weight = int(entry.cumulated_batch_size) if entry.is_tensor and meta.is_mean_reduction else 1
            logged[key] = Logged(options, meta.sync.should, portable(entry.value) if entry.is_tensor else None, weight)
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
        first, entry = parts[0], results.get(key)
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
        results[key], entry.has_reset, entry._update_count = entry, False, max(1, entry._update_count)


def sync_metrics_with(overrides: Overrides, collect: Callable[[State], list[State]]) -> None:
    """Have torchmetrics trade a metric's whole state at once.

    Its own way takes a collective per tensor, and so needs lists of one length on all ranks, and all ranks alive.
    """

    def sync(
        metric: Metric, dist_sync_fn: Callable[..., object] = gather_all_tensors, process_group: object = None
    ) -> None:
        if dist_sync_fn is not gather_all_tensors or (process_group or metric.process_group) is not None:
            stock(metric, dist_sync_fn, process_group)
            return
        state = {name: getattr(metric, name) for name in metric._reductions}
        for name, reduction in metric._reductions.items():
            if reduction is dim_zero_cat and isinstance(state[name], list) and state[name]:
                state[name] = [dim_zero_cat(state[name])]
        states = collect(apply_to_collection(state, Tensor, portable))
        states = apply_to_collection(states, Tensor, lambda tensor: tensor.to(metric.device))
        for name, reduction in metric._reductions.items():
            parts = [each[name] for each in states]
            joined = torch.stack(parts) if isinstance(parts[0], Tensor) else [x for part in parts for x in part]
            setattr(metric, name, reduction(joined) if callable(reduction) and len(joined) else joined)

    stock = Metric._sync_dist
    overrides.patch(Metric, "_sync_dist", sync)


def step_values(trainer: pl.Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}


class ShowsAgreed(pl.LoggerConnector):
    agreed: dict[str, Tensor]

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self.agreed


def agreed_step_values(trainer: pl.Trainer, values: Mapping[str, float]) -> Overrides:
    """Show all ranks the same `callback_metrics`, so that a callback that monitors one takes the same branch."""
    connector, overrides = trainer._logger_connector, Overrides()
    agreed = {name: torch.tensor(value, device=trainer.strategy.root_device) for name, value in values.items()}
    for name, value in agreed.items():
        connector._callback_metrics.setdefault(name, value)
    overrides.mix_in(connector, ShowsAgreed, agreed=agreed)
    return overrides
