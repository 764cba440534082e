"""Pools logged values and torchmetrics states over ranks that ran different batches."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import fields
from functools import partial
from itertools import zip_longest
from typing import Any, Protocol, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors

from ...core.protocol.messages import Struct
from ...engine.overrides import Overrides
from ...rank.cohort import LISTENER, Record, listening
from ...rank.group import portable
from . import types as pl
from .callers import LogSync
from .flavor import Flavor
from .other_trainers import another_is_running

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


def sync_metrics_with(overrides: Overrides, collect: Callable[[MetricPart], list[MetricPart]]) -> None:
    """Have torchmetrics trade a metric's whole state at once, along with the states that lost ranks left.

    Its own way takes a collective per tensor, and so needs lists of one length on all ranks, and all ranks alive.
    A script may make a metric anywhere, so this changes the class. Another Trainer's calls pass straight through.
    """

    def sync_dist(
        metric: Metric, dist_sync_fn: Callable[..., object] = gather_all_tensors, process_group: object = None
    ) -> None:
        if another_is_running():
            return stock_dist(metric, dist_sync_fn, process_group)
        if refuse := REFUSE_SYNC.get():
            refuse("a torchmetrics sync")
        if dist_sync_fn is not gather_all_tensors or (process_group or metric.process_group) is not None:
            return stock_dist(metric, dist_sync_fn, process_group)
        own = state_of(metric)
        ranks = collect(MetricPart(own and for_sending(metric, own), inherited_by(metric)))
        inherited = inherited_by(metric)  # A rank may have been lost in this very sync.
        for rank in ranks:  # One that has joined since a loss does not know of it.
            inherited |= rank.inherited
        states = [*(rank.own for rank in ranks), *(inherited[member] for member in sorted(inherited))]
        if None in states:
            return stock_dist(metric, dist_sync_fn, process_group)
        moved: list[State] = apply_to_collection(states, Tensor, lambda tensor: tensor.to(metric.device))
        for name, reduction in metric._reductions.items():
            parts = [each[name] for each in moved]
            if isinstance(parts[0], Tensor):
                joined: Tensor | list[Tensor] = torch.stack(cast(list[Tensor], parts))
            else:  # Interleaved by rank, as torchmetrics does it: a subclass may gather other lists to match.
                joined = [each for row in zip_longest(*parts) for each in row if each is not None]
                if len(lengths := [len(part) for part in parts]) * min(lengths) < len(joined):
                    LISTENER.set(partial(refuse_own_gather, metric, lengths))
            setattr(metric, name, reduction(joined) if callable(reduction) and len(joined) else joined)

    def sync(*args: Any, **kwargs: Any) -> None:
        with listening(None):
            stock_sync(*args, **kwargs)

    stock_dist = Metric._sync_dist
    stock_sync = Metric.sync
    overrides.patch(Metric, "_sync_dist", sync_dist)
    overrides.patch(Metric, "sync", sync)


def refuse_own_gather(metric: Metric, lengths: list[int], call: str) -> None:
    raise RuntimeError(
        f"{type(metric).__name__} syncs some of its state itself, by {call}, which needs as many updates on each rank, "
        f'and the ranks have made {lengths}. Use it in validation only, or use mode="cpu_sync" or "nccl_sync".'
    )


def step_values(trainer: pl.Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}


class ShowsAgreed(pl.LoggerConnector):
    """A mixin for the logger connector that shows the values which the ranks agreed on as `callback_metrics`."""

    agreed: dict[str, Tensor]

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self.agreed


def agreed_step_values(trainer: pl.Trainer, values: Mapping[str, float]) -> Overrides:
    """Show all ranks the same `callback_metrics`, so that a callback that monitors one takes the same branch."""
    connector = trainer._logger_connector
    overrides = Overrides()
    agreed = {name: torch.tensor(value, device=trainer.strategy.root_device) for name, value in values.items()}
    for name, value in agreed.items():
        connector._callback_metrics.setdefault(name, value)
    overrides.mix_in(connector, ShowsAgreed, agreed=agreed)
    return overrides
