"""Changes how torchmetrics trades states between ranks, which need not have run equally many batches."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from ....engine.overrides import Overrides
from ....rank.cohort import LISTENER, listening
from ...lightning.metrics import REFUSE_SYNC, MetricPart, State, for_sending, inherited_by, state_of
from ...lightning.other_trainers import another_is_running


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

    def sync(*args: object, **kwargs: object) -> None:
        with listening(None):
            stock_sync(*args, **kwargs)

    stock_dist = Metric._sync_dist
    stock_sync: Callable[..., None] = Metric.sync
    overrides.patch(Metric, "_sync_dist", sync_dist)
    overrides.patch(Metric, "sync", sync)


def refuse_own_gather(metric: Metric, lengths: list[int], call: str) -> None:
    raise RuntimeError(
        f"{type(metric).__name__} syncs some of its state itself, by {call}, which needs as many updates on each rank, "
        f'and the ranks have made {lengths}. Use it in validation only, or use mode="cpu_sync" or "nccl_sync".'
    )
