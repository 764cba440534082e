"""Keeps a module's torchmetrics right while a batch runs in pieces.

They add samples up themselves, but know nothing of batches.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchmetrics import MeanMetric, Metric

from ....engine.overrides import Overrides


def is_plain_mean(metric: Metric) -> bool:
    """A subclass's own `update` may take anything."""
    return type(metric).update is MeanMetric.update


def copy_without_graph(metric: Metric) -> Metric:
    """A metric that serves as the loss holds its last result, graph and all, which `clone` refuses to copy."""
    held = tree_leaves([vars(each) for each in metric.modules()])
    in_graph = [each for each in held if isinstance(each, Tensor) and not each.is_leaf]
    return deepcopy(metric, {id(each): each.detach().clone() for each in in_graph})


class PieceMetrics:
    """Makes a module's metrics treat a batch's pieces as one batch, in a MeanMetric and in a step's logged value.

    `share` is the running piece's part of its batch.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.share = 1.0
        self.calls: dict[int, tuple[tuple[object, ...], dict[str, object]]] = {}
        self.twins: dict[int, Metric] = {}
        self.fed: dict[int, Metric] = {}

    @cached_property
    def metrics(self) -> list[Metric]:
        return [each for each in self.module.modules() if isinstance(each, Metric)]

    def begin_batch(self, overrides: Overrides) -> None:
        def called(metric: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], _: object) -> None:
            self.calls[id(metric)] = (args, kwargs)

        for metric in self.metrics:
            overrides.enter_context(metric.register_forward_hook(called, with_kwargs=True))
            if is_plain_mean(metric):
                overrides.patch(metric, "update", partial(self.update_mean, metric.update))

    def begin_piece(self, share: float) -> None:
        self.share = share
        self.calls = {}

    def update_mean(
        self, update: Callable[..., None], value: Tensor | float, weight: Tensor | float | None = None
    ) -> None:
        """One number, such as the loss, counts once for the batch."""
        is_one = weight is None and not getattr(value, "ndim", 0)
        update(value, self.share if is_one else 1.0 if weight is None else weight)

    @torch.no_grad()
    def logged_for_step(self, metric: Metric) -> None:
        """Repeat the metric's last call on a copy of it, which sees the pieces of this batch alone."""
        if (call := self.calls.pop(id(metric), None)) is None:
            return
        if id(metric) not in self.twins:
            self.twins[id(metric)] = copy_without_graph(metric)
        twin = self.twins[id(metric)]
        (args, kwargs) = call
        if id(metric) not in self.fed:
            self.fed[id(metric)] = metric
            twin.reset()
        (partial(self.update_mean, twin.update) if is_plain_mean(twin) else twin.update)(*args, **kwargs)

    def end_batch(self) -> None:
        """Put each copy's result where Lightning looks for a step's value: in what the metric's last call returned."""
        fed = self.fed
        self.fed = {}
        self.calls = {}
        for key, metric in fed.items():
            for each in self.twins[key].modules():
                vars(each)["_to_sync"] = False
            metric._forward_cache = self.twins[key].compute()
